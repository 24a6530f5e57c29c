import pytest

from tests.support import wait_until_equal


def test_wait_until_equal_reports_expected_and_actual():
    with pytest.raises(AssertionError, match=r"expected \[1, 2\], actual \[1\]"):
        wait_until_equal(lambda: [1], [1, 2], timeout=0)
