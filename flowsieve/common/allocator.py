"""Tuning the C allocator for a process that allocates and frees the same large buffers for every batch."""

_MMAP_THRESHOLD_BYTES = 30 << 20
"""Just below 32 MiB, the highest value to which glibc adapts the threshold on 64-bit systems."""


def raise_malloc_thresholds() -> None:
    """Make glibc reuse the memory of one batch for the next, instead of returning it to the kernel.

    glibc serves blocks above its mmap threshold with fresh pages, and trims free heap above its trim threshold. Both
    start at 128 KiB, so every batch would pay for its page faults again. When a block above the mmap threshold is
    freed, glibc raises that threshold to the block's size and the trim threshold to twice the size (see
    M_MMAP_THRESHOLD in mallopt(3)). This function frees one such block, whose pages are never touched.

    Unlike a call of `mallopt`, this respects thresholds that are set in the environment, and is harmless with any other
    allocator.
    """
    block = bytes(_MMAP_THRESHOLD_BYTES)
    del block
