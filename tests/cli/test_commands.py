import json
import os
import re
import socket
import subprocess
import sys
from importlib.metadata import version

import polars as pl
import pytest

from tests.support import FLOWSIEVE_COMMAND, capture_cli, read_records, run_cli


@pytest.fixture
def closed_address():
    """A loopback address that is bound by the test and not listening."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


def get_error_line(*arguments, run_command=capture_cli, **options):
    """Run a command that must exit with 2, and return its only line of output."""
    process = run_command(*arguments, expected_exit_code=2, **options)
    assert process.stdout == ""
    (line,) = [line for line in process.stderr.splitlines() if not line.startswith("Metrics at")]
    return line


def test_help_imports_no_heavy_library():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *FLOWSIEVE_COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "detect" in process.stdout
    assert not re.search(r"\| +(numpy|polars|pydantic|confluent_kafka|httpx)$", process.stderr, re.MULTILINE)


def test_bad_input_prints_one_error_line(bundle, simulated, tmp_path, closed_address):
    assert "absent.csv" in get_error_line("score", bundle, tmp_path / "absent.csv")
    assert "not a model bundle" in get_error_line("score", tmp_path, simulated / "test.csv")
    assert "0.01 means 1%" in get_error_line("score", bundle, simulated / "test.csv", "--false-alarms", "5")
    unreachable = ["--bootstrap", closed_address, "--connect-timeout", "0.5"]
    process_error_line = get_error_line("detect", bundle, *unreachable, run_command=run_cli)
    assert f"Cannot reach Kafka at {closed_address}" in process_error_line
    assert f"Cannot reach Kafka at {closed_address}" in get_error_line("replay", simulated / "test.csv", *unreachable)
    assert "no.such" in get_error_line("replay", simulated / "test.csv", *unreachable, "-X", "no.such=1")


def test_score_handles_closed_pipe_and_full_disk(bundle, simulated):
    command = [*FLOWSIEVE_COMMAND, "score", bundle, simulated / "test.csv", "--all"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    if sys.platform == "linux":
        with open("/dev/full", "w") as full:  # noqa: PTH123
            result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
        assert (result.returncode, result.stderr) == (1, "Error: [Errno 28] No space left on device\n")


def test_option_precedence_is_file_then_environment_then_argument(broker, simulated, tmp_path):
    config_path = tmp_path / "flowsieve.toml"
    config_path.write_text(
        f'bootstrap = "{broker.bootstrap}"\nprefix = "a"\nuntil-idle = 3\n[replay]\nprefix = "{broker.prefix}"\n'
    )
    replay = ["replay", simulated / "test.csv", "--config", config_path]
    environment = {"FLOWSIEVE_PREFIX": f"{broker.prefix}-env"}
    capture_cli(*replay)
    assert len(read_records(broker, "flows")) == 2000
    assert f"{broker.prefix}-env.flows" in capture_cli(*replay, env=environment).stderr
    process = capture_cli(*replay, "--prefix", f"{broker.prefix}-arg", env=environment)
    assert f"{broker.prefix}-arg.flows" in process.stderr


def test_config_file_is_validated_and_passes_kafka_properties(simulated, tmp_path, closed_address):
    config_path = tmp_path / "flowsieve.toml"
    replay = ["replay", simulated / "test.csv", "--bootstrap", closed_address, "--config", config_path]
    config_path.write_text("[replay]\nrat = 5\n")
    assert "unknown settings: rat" in get_error_line(*replay)
    config_path.write_text('[kafka]\nsecurity.protocol = "from_file"\n')
    assert "from_file" in get_error_line(*replay)
    assert "from_variable" in get_error_line(*replay, env={"FLOWSIEVE_KAFKA_SECURITY_PROTOCOL": "from_variable"})


def test_inspect_works_without_a_numba_cache_directory(simulated, tmp_path):
    pl.read_csv(simulated / "test.csv").write_parquet(tmp_path / "test.parquet")  # the CSV kernels are slow to compile
    cache_variables = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": "/dev/null/kernels",
    }
    process = run_cli("inspect", tmp_path / "test.parquet", "--json", env=os.environ | cache_variables)
    assert json.loads(process.stdout)["rows"] == 2000
    assert process.stderr.count("NUMBA_CACHE_DIR") == 1


def test_version_option_prints_package_version():
    assert run_cli("--version").stdout == f"flowsieve {version('flowsieve')}\n"
