from .hosts import HostRanker as HostRanker
from .hosts import Involvement as Involvement
from .hosts import compute_risk as compute_risk
from .hosts import get_alert_ranking_key as get_alert_ranking_key
from .hosts import list_involvements as list_involvements
from .hosts import rank_hosts as rank_hosts
from .hosts import sort_incidents as sort_incidents
