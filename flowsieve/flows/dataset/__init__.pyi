from .identifiers import remove_identifiers as remove_identifiers
from .loader import extract_frames as extract_frames
from .loader import read_dataset as read_dataset
from .sampling import FlowSampler as FlowSampler
from .summary import summarize_files as summarize_files
