from .attacks import PlantedBehavior as PlantedBehavior
from .day import OfficeDay as OfficeDay
from .day import OfficeSimulation as OfficeSimulation
from .day import is_simulated_indicator_list as is_simulated_indicator_list
from .day import simulate_office_day as simulate_office_day
from .live import LiveOffice as LiveOffice
