import pytest

from flowsieve.llm.repetition import ends_in_loop

PREAMBLE = "def transform(train):\n"
BLOCK = "".join(f"    column_{index} = train.iloc[:, {index}]\n" for index in range(20))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(PREAMBLE + "    train = train.copy()\n" * 20 + "    tra", True, id="one line"),
        pytest.param(PREAMBLE + BLOCK * 3, True, id="a block"),
        pytest.param(PREAMBLE + BLOCK * 2, False, id="a block twice"),
        pytest.param(PREAMBLE + "    train = train.copy()\n" * 5, False, id="a few equal lines"),
        pytest.param(PREAMBLE + BLOCK * 3 + "    return train\n", False, id="a loop that ended"),
        pytest.param("", False, id="no text"),
    ],
)
def test_ends_in_loop(text, expected):
    assert ends_in_loop(text) == expected
