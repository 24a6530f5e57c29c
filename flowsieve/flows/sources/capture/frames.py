"""Blocks of captured frames, which files and interfaces both produce."""

from typing import NamedTuple

import numpy as np

FRAME_DTYPE = np.dtype(
    [
        ("offset", np.int64),
        ("captured_length", np.int64),
        ("original_length", np.int64),  # before any snap length
        ("link_type", np.int64),  # a LINKTYPE_ value of pcap
        ("timestamp_us", np.int64),
    ]
)


class FrameBlock(NamedTuple):
    """Consecutive frames. Each one is `data[offset : offset + captured_length]`."""

    data: np.ndarray
    """Contiguous uint8."""
    frames: np.ndarray
    """A FRAME_DTYPE record per frame, in order of arrival."""
