from .discovery import FollowTarget as FollowTarget
from .discovery import resolve_target_path as resolve_target_path
from .follower import LogFollower as LogFollower
from .positions import create_position as create_position
from .positions import decode_position as decode_position
from .positions import encode_position as encode_position
