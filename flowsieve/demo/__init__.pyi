from .feed import TrafficFeed as TrafficFeed
from .office import OfficeDay as OfficeDay
from .office import PlantedBehavior as PlantedBehavior
from .office import simulate_office_day as simulate_office_day
from .runner import run_demo as run_demo
from .simulator import simulate_flows as simulate_flows
from .traffic import export_traffic as export_traffic
