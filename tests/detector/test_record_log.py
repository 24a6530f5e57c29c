import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.common import ByteStrings
from flowsieve.detector.record_log import CompressedStrings


@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.randoms(use_true_random=False))
def test_compressed_strings_keep_every_index_that_is_not_discarded(block_sizes, rng):
    strings = CompressedStrings()
    first_index = end_index = 0
    for block_size in block_sizes:
        strings.append_block(ByteStrings.from_list([b"%d" % (end_index + row) for row in range(block_size)]))
        end_index += block_size
        indices = rng.choices(range(first_index, end_index), k=3)
        assert strings.take_strings(np.array(indices)).to_list() == [b"%d" % index for index in indices]
        first_index = rng.randint(first_index, end_index)
        strings.discard_before(first_index)
