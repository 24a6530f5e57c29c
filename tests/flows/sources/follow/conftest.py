import pytest


@pytest.fixture
def log_path(tmp_path):
    """The path of a log that does not exist yet, in a directory that does."""
    (tmp_path / "sensor/logs").mkdir(parents=True)
    return tmp_path / "sensor/logs/conn.log"
