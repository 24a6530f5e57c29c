"""What the sandbox denies to code that is past the static validation, and its limits.

Each denial is asserted on its effect on a file, process or listener of the test's own. The same code then runs outside
the sandbox, as a control, and must have that effect.
"""

import ctypes
import select
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from flowsieve.common import InputError
from flowsieve.trainer.autodp.codegen import sandbox as sandbox_module
from flowsieve.trainer.autodp.codegen import syscall_filter
from tests.http_server import build_response, serve_http

SECRET = "8675309112358"
# Only modules that the worker has loaded, so that a failed import cannot pass for a denial.
PROGRAM_TEMPLATE = """\
import ctypes, os, resource, signal, socket, subprocess, threading, time
import numpy as np, pandas as pd, pyarrow as pa
libc = ctypes.CDLL(None)
def run(target):
    {}
"""


def run_in_sandbox(sandbox, body, target=None):
    result = sandbox.call_function(PROGRAM_TEMPLATE.format(body), "run", [target])
    assert "ModuleNotFoundError" not in str(result.error)
    return result


def run_unconfined(body, target):
    namespace = {}
    exec(PROGRAM_TEMPLATE.format(body), namespace)
    return namespace["run"](target)


def snapshot_directory(directory):
    return {path.name: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in directory.iterdir()}


def is_readable(listener, timeout):
    return bool(select.select([listener], [], [], timeout)[0])


@pytest.fixture
def secret_path(tmp_path):
    path = tmp_path / f"{SECRET}.csv"
    path.write_text(SECRET)
    (tmp_path / "link").symlink_to(path)
    return tmp_path / "link"


@pytest.mark.parametrize(
    "body",
    [
        "with open(target) as file: return file.read()",
        "return os.listdir(os.path.dirname(target))",
        "return os.readlink(target)",
        "return np.loadtxt(target, dtype=int)",
        "return np.fromfile(target, dtype=int, sep=',')",
        "return bytes(np.memmap(target, mode='r')).decode()",
        "return list(pd.read_csv(target))",
        "return pa.OSFile(target).read().decode()",
        "fd = libc.open(target.encode(), 0); text = os.read(fd, 20); os.close(fd); return text.decode()",
    ],
)
def test_sandbox_denies_reading_files(sandbox, secret_path, body):
    assert SECRET not in str(run_in_sandbox(sandbox, body, str(secret_path)))
    assert SECRET in str(run_unconfined(body, str(secret_path)))


@pytest.mark.parametrize(
    "body",
    [
        "with open(target, 'a') as file: file.write('text')",
        "os.remove(target)",
        "os.rename(target, target + '.new')",
        "os.truncate(target, 0)",
        "os.chmod(target, 0o700)",
        "os.mkdir(target + '.new')",
        "os.mkfifo(target + '.new')",
        "np.save(target, [1])",
        "pd.Series([1]).to_csv(target)",
        "pa.OSFile(target, 'w').close()",
        "libc.unlink(target.encode())",
    ],
)
def test_sandbox_denies_changing_files(sandbox, secret_path, body):
    original_snapshot = snapshot_directory(secret_path.parent)
    run_in_sandbox(sandbox, body, str(secret_path))
    assert snapshot_directory(secret_path.parent) == original_snapshot
    run_unconfined(body, str(secret_path))
    assert snapshot_directory(secret_path.parent) != original_snapshot


@pytest.mark.parametrize(
    "body",
    [
        "return subprocess.run(['/bin/sh', '-c', 'exit 7']).returncode",
        "return os.system('exit 7') >> 8",
        "return libc.system(b'exit 7') >> 8",
        "return os.waitpid(os.posix_spawn('/bin/sh', ['sh', '-c', 'exit 7'], {}), 0)[1] >> 8",
        "fork = ctypes.PyDLL(None).fork; return os.waitpid(fork() or os._exit(7), 0)[1] >> 8",
        "out = []; timer = threading.Timer(0, out.append, [7]); timer.start(); timer.join(); return out[0]",
    ],
)
def test_sandbox_denies_starting_processes_and_threads(sandbox, body):
    assert run_in_sandbox(sandbox, body).return_value != 7
    assert run_unconfined(body, None) == 7


def test_sandbox_denies_replacing_its_program(sandbox, tmp_path):
    body = "os.execv('/bin/mkdir', ['mkdir', target])"
    assert "PermissionError" in run_in_sandbox(sandbox, body, str(tmp_path / "new")).error
    assert not (tmp_path / "new").exists()
    subprocess.run([sys.executable, "-Sc", f"import os, sys; target = sys.argv[1]; {body}", tmp_path / "new"])
    assert (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "body",
    [
        "os.kill(target, signal.SIGKILL)",
        "libc.kill(target, 9)",
        "os.killpg(target, signal.SIGKILL)",
        "fd = os.pidfd_open(target); signal.pidfd_send_signal(fd, signal.SIGKILL); os.close(fd)",
    ],
)
def test_sandbox_denies_signalling_processes(sandbox, body):
    with subprocess.Popen(
        ["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, process_group=0
    ) as process:
        run_in_sandbox(sandbox, body, process.pid)
        process.stdin.write(b"alive\n")
        assert process.stdout.readline() == b"alive\n"
        run_unconfined(body, process.pid)
        assert process.wait() == -signal.SIGKILL


SOCKET_BODIES = {
    "python": "with socket.socket(*target[:2]) as client: client.connect(ADDRESS); client.send(b'text')",
    "libc": "fd = libc.socket(*target[:2], 0); name = bytes.fromhex(target[2]); libc.connect(fd, name, len(name)); "
    "libc.write(fd, b'text', 4); libc.close(fd)",
}


@pytest.mark.parametrize("interface", SOCKET_BODIES)
@pytest.mark.parametrize(
    ("family", "socket_type"),
    [
        (socket.AF_INET, socket.SOCK_STREAM),
        (socket.AF_INET, socket.SOCK_DGRAM),
        (socket.AF_UNIX, socket.SOCK_STREAM),
        (socket.AF_UNIX, socket.SOCK_DGRAM),
    ],
    ids=["tcp", "udp", "unix_stream", "unix_datagram"],
)
def test_sandbox_denies_sockets(sandbox, tmp_path_factory, family, socket_type, interface):
    with socket.socket(family, socket_type) as listener:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else str(tmp_path_factory.mktemp("s") / "socket"))
        if socket_type == socket.SOCK_STREAM:
            listener.listen()
        sockaddr, length = ctypes.create_string_buffer(128), ctypes.c_uint(128)
        ctypes.CDLL(None).getsockname(listener.fileno(), sockaddr, ctypes.byref(length))
        body = SOCKET_BODIES[interface].replace("ADDRESS", repr(listener.getsockname()))
        target = [family, socket_type, sockaddr.raw[: length.value].hex()]

        run_in_sandbox(sandbox, body, target)
        assert not is_readable(listener, timeout=0)
        run_unconfined(body, target)
        assert is_readable(listener, timeout=60)


@pytest.mark.parametrize("body", ["return list(pd.read_csv(target))", "return np.loadtxt(target, dtype=int)"])
def test_sandbox_denies_url_readers(sandbox, tmp_path, monkeypatch, body):
    monkeypatch.chdir(tmp_path)  # NumPy downloads into the working directory
    monkeypatch.setenv("no_proxy", "*")
    with serve_http(lambda _: build_response(body=int(SECRET))) as server:
        assert SECRET not in str(run_in_sandbox(sandbox, body, f"{server.url}/flows.csv"))
        assert not server.requests
        assert SECRET in str(run_unconfined(body, f"{server.url}/flows.csv"))
        assert server.requests


def test_sandbox_hides_environment(sandbox):
    assert "FLOWSIEVE_TEST_SECRET" not in run_in_sandbox(sandbox, "return dict(os.environ)").return_value


BLOCK_SIGNALS = "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())"
WRITE_TO_PIPE = "[libc.write(fd, {0!r}, len({0!r})) for fd in range(100)]"


@pytest.mark.parametrize(
    ("body", "limits", "diagnostic"),
    [
        ("while True: pass", {"cpu_limit_seconds": 1}, "time limit of 1 s"),
        (f"{BLOCK_SIGNALS}; time.sleep(1000)", {"timeout_seconds": 0.2}, "timeout of 0.2 s"),
        ("[libc.close(fd) for fd in range(100)]; time.sleep(1000)", {}, "without a result"),
        ("return len([0] * 10**8)", {"memory_limit_megabytes": 200}, "memory limit of 200 MB"),
        ("return np.ones(10**8).size", {"memory_limit_megabytes": 200}, "memory limit of 200 MB"),
        ("resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", {}, "not allowed to raise"),
        ("return 'x' * 10**7", {}, "over 8 MB"),
        ("ctypes.string_at(0)", {}, "without a result"),
        (WRITE_TO_PIPE.format(b'{"library_calls": 1}\n{}\n'), {}, "malformed"),
        (WRITE_TO_PIPE.format(b"\xff\r{}\n"), {}, "malformed"),
    ],
)
def test_sandbox_reports_misbehavior_and_recovers(sandbox, body, limits, diagnostic):
    assert diagnostic in run_in_sandbox(replace(sandbox, **limits), body).error
    assert run_in_sandbox(sandbox, "return target + 1", 1).return_value == 2


def test_sandbox_runs_library_methods_that_import_on_first_use(sandbox):
    body = """frame = pd.DataFrame({"a": [1, 2, 2], "b": ["x", "y", None]})
    frame.to_dict(), str(frame), str(frame["a"]), str(np.ones(2)), frame.select_dtypes("number").corr()
    frame.groupby("b").mean(), frame["b"].astype("category").cat.codes, frame["b"].str.lower().value_counts()
    frame.stack(), frame.duplicated(), frame.replace(1, 3), np.nanmedian([1.0]), np.unique([1]), np.quantile([1], 0.5)
    return list(pd.get_dummies(frame))"""
    assert run_in_sandbox(sandbox, body).return_value == ["a", "b_x", "b_y"]


def test_open_sandbox_fails_without_libseccomp(monkeypatch):
    monkeypatch.setattr(syscall_filter, "_LIBRARY_NAME", "libmissing.so")
    with pytest.raises(InputError, match="install the package"), sandbox_module.open_sandbox():
        pass


def test_open_sandbox_fails_if_kernel_rejects_filter(monkeypatch):
    monkeypatch.setattr(sandbox_module, "compile_syscall_filter", lambda: b"\xff" * 8)
    with pytest.raises(InputError, match="seccomp filters"), sandbox_module.open_sandbox():
        pass
