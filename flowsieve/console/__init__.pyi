from .app import create_app as create_app
from .server import ConsoleServer as ConsoleServer
from .settings import ConsoleSettings as ConsoleSettings
from .settings import parse_listen_address as parse_listen_address
from .settings import read_secret as read_secret
