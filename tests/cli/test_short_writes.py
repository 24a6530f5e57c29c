"""A file size limit gives a short write and then an error, as a full disk does."""

import os
import resource
import subprocess

import pytest

from tests.alerts.samples import make_alert, write_json_lines
from tests.support import FLOWSIEVE_COMMAND

SIZE_LIMIT = 2000


def run_with_size_limit(arguments, output_path, unbuffered="1", size_limit=SIZE_LIMIT):
    with output_path.open("wb") as output:
        return subprocess.run(
            [*FLOWSIEVE_COMMAND, *map(str, arguments)],
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
            timeout=300,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit)),
        )


def assert_write_error(process):
    assert process.returncode == 1, process.stderr
    assert "File too large" in process.stderr and "Traceback" not in process.stderr


@pytest.fixture
def alerts_path(tmp_path):
    return write_json_lines(
        tmp_path / "alerts", [make_alert(index, src_ip=f"203.0.113.{index}") for index in range(60)]
    )


@pytest.mark.parametrize("command", ["incidents", "lookup", "simulate"])
def test_short_write_to_stdout_exits_with_1(command, alerts_path, tmp_path):
    arguments = {"incidents": [alerts_path], "lookup": ["--alerts", alerts_path], "simulate": ["--flows", 100]}
    assert_write_error(run_with_size_limit([command, *arguments[command]], tmp_path / "output"))
    assert (tmp_path / "output").stat().st_size == SIZE_LIMIT


def test_short_write_of_alerts_exits_with_1(bundle, simulated, tmp_path):
    size_limit = 400_000  # above numba's cache files, and below the alerts
    arguments = ["score", bundle, simulated / "test.csv", "--all"]
    assert_write_error(run_with_size_limit(arguments, tmp_path / "output", size_limit=size_limit))
    assert (tmp_path / "output").stat().st_size == size_limit


def test_short_write_below_buffer_size_exits_with_1(tmp_path):
    assert_write_error(run_with_size_limit(["simulate", "--flows", 20], tmp_path / "output", unbuffered=""))


def test_traffic_leaves_no_partial_file(tmp_path):
    (tmp_path / "data").mkdir()
    arguments = ["traffic", tmp_path / "data", "--out", tmp_path / "traffic"]
    assert_write_error(run_with_size_limit(arguments, tmp_path / "output"))
    assert not list((tmp_path / "traffic").iterdir())
