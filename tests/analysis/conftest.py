import pytest

from tests.analysis.samples import make_beacon, make_browsing, make_scan, write_log


@pytest.fixture(scope="session")
def conn_log(tmp_path_factory):
    """Four simulated hours with a scan and a beacon."""
    return write_log(tmp_path_factory.mktemp("logs") / "conn.log", make_browsing() + make_beacon() + make_scan(600))
