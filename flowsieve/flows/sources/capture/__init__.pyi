from .capture_file import parse_capture as parse_capture
from .capture_file import read_first_timestamp as read_first_timestamp
from .capture_meter import CaptureMeter as CaptureMeter
from .capture_meter import MeterSettings as MeterSettings
from .frames import FRAME_DTYPE as FRAME_DTYPE
from .frames import FrameBlock as FrameBlock
from .pcap import CAPTURE_MAGICS as CAPTURE_MAGICS
from .pcap import create_splitter as create_splitter
