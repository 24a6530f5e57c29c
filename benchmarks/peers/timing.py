"""The timing method that all scoring engines share."""

import time

import numpy as np

BATCH_SIZES = (1, 4, 16, 100, 1000, 8192)
ROUND_COUNT = 15
MIN_ROUND_SECONDS = 0.1
FLOWS_PER_CLOCK_READ = 100
"""Small batches are repeated up to this many flows between clock reads, so that reading the clock adds little."""


def measure_microseconds_per_flow(predict, matrix, batch_size):
    """Return the CPU time per flow of `predict`, as the median of ROUND_COUNT rounds.

    Successive calls take successive slices of `batch_size` rows of `matrix`.
    """
    batch_count = len(matrix) // batch_size
    batches = np.array_split(matrix[: batch_count * batch_size], batch_count)
    predict(batches[0])
    round_microseconds = []
    call_count = 0
    for _ in range(ROUND_COUNT):
        flow_count = 0
        start_time = time.process_time()
        while (elapsed_seconds := time.process_time() - start_time) < MIN_ROUND_SECONDS:
            for _ in range(max(1, FLOWS_PER_CLOCK_READ // batch_size)):
                flow_count += len(predict(batches[call_count % len(batches)]))
                call_count += 1
        round_microseconds.append(elapsed_seconds / flow_count * 1e6)
    return float(np.median(round_microseconds))
