from .push import push_dashboards as push_dashboards
from .render import render_dashboards as render_dashboards
from .settings import DEFAULT_DATA_SOURCE_UID as DEFAULT_DATA_SOURCE_UID
from .settings import DEFAULT_STORE_SOURCE_UID as DEFAULT_STORE_SOURCE_UID
from .settings import NO_STORE_SOURCE as NO_STORE_SOURCE
from .settings import DashboardSettings as DashboardSettings
