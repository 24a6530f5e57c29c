from .feedback import Mark as Mark
from .feedback import build_mark_frame as build_mark_frame
from .feedback import read_marked_flows as read_marked_flows
from .feedback import read_marks as read_marks
from .lookup import describe as describe
from .lookup import find as find
from .lookup import listing as listing
