from .service import ReplayService as ReplayService
from .service import ReplaySettings as ReplaySettings
