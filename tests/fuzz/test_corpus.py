import pytest

from tests.fuzz.corpus import list_inputs
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize(
    ("check_input", "data"),
    [
        pytest.param(check_input, data, id=f"{name}: {description}")
        for name, check_input in TARGETS.items()
        for description, data in list_inputs(name)
    ],
)
def test_fuzz_target_holds_for_corpus(check_input, data):
    check_input(data)
