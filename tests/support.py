"""Helpers that several test directories use."""

import gc
import io
import json
import logging
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
from confluent_kafka import Producer
from typer.testing import CliRunner

from flowsieve.cli import create_app
from flowsieve.common import COMPILATION_NOTICE, FlowsieveError
from flowsieve.demo import simulate_flows
from flowsieve.kafka import read_topic
from flowsieve.kafka.consumer import ConsumerLoop

FLOWSIEVE_COMMAND = [sys.executable, "-m", "flowsieve"]
_POLL_INTERVAL = 0.05


class FakeClock:
    """A clock that only the test advances. Pass it wherever a `Clock` is taken."""

    def __init__(self, now=1000.0):
        self.now = now

    def __call__(self):
        return self.now

    def advance_time(self, seconds):
        self.now += seconds


def require_env_path(variable, description):
    """Return the path in the environment variable `variable`. If that is unset, skip the test, or fail it in CI."""
    if path := os.environ.get(variable):
        return Path(path)
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"set {variable} to {description}")


def run_cli(*arguments, expected_exit_code=0, **options):
    """Run the command line, assert its exit code and that it prints no traceback, and return the finished process."""
    command = [*FLOWSIEVE_COMMAND, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert process.returncode == expected_exit_code, process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    process.stderr = process.stderr.replace(f"{COMPILATION_NOTICE}\n", "")  # it depends on the tests that ran earlier
    return process


def capture_cli(*arguments, expected_exit_code=0, input=None, cwd=None, env=None):
    """Like `run_cli`, but in this process, which saves the seconds that a new one takes to import the package.

    `env` is added to the environment. Only the main thread may call this, and no other may print meanwhile.
    """
    logger = logging.getLogger("flowsieve")
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ))
        stack.enter_context(chdir(cwd or Path.cwd()))
        stack.callback(gc.unfreeze)
        for signal_number in signal.SIGINT, signal.SIGTERM:
            stack.callback(signal.signal, signal_number, signal.getsignal(signal_number))
        log_stream = io.StringIO()
        handler = logging.StreamHandler(log_stream)
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        result = CliRunner().invoke(create_app(), list(map(str, arguments)), input, env, prog_name="flowsieve")
    exit_code, stderr = result.exit_code, log_stream.getvalue() + result.stderr
    if isinstance(result.exception, FlowsieveError):
        exit_code, stderr = result.exception.exit_code, f"{stderr}Error: {result.exception}\n"
    elif result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    assert exit_code == expected_exit_code, stderr
    return subprocess.CompletedProcess(arguments, exit_code, result.stdout, stderr)


def call_cli(*arguments):
    """Run the command line in this process. Unlike in `run_cli`, a FlowsieveError is raised and not printed."""
    create_app()(list(map(str, arguments)), standalone_mode=False)


def wait_until_matches(get_actual, predicate, expected_description, timeout=60):
    """Poll `get_actual` until `predicate` accepts its value, and return that value.

    After `timeout` seconds, fail with `expected_description` and the last actual value.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not predicate(actual := get_actual()):
        if time.monotonic() >= deadline:
            raise AssertionError(f"timed out after {timeout:g} s: expected {expected_description}, actual {actual!r}")
        time.sleep(_POLL_INTERVAL)
    return actual


def wait_until_equal(get_actual, expected, timeout=60):
    """Poll for up to `timeout` seconds until `get_actual()` equals `expected`."""
    __tracebackhide__ = True
    return wait_until_matches(get_actual, lambda actual: actual == expected, repr(expected), timeout)


def wait_until_at_least(get_actual, minimum, timeout=60):
    """Poll for up to `timeout` seconds until `get_actual()` is at least `minimum`, and return it."""
    __tracebackhide__ = True
    return wait_until_matches(get_actual, lambda actual: actual >= minimum, f"at least {minimum!r}", timeout)


def wait_until_contains(get_actual, item, timeout=60):
    """Poll for up to `timeout` seconds until `get_actual()` contains `item`, and return it."""
    __tracebackhide__ = True
    return wait_until_matches(get_actual, lambda actual: item in actual, f"a value that contains {item!r}", timeout)


def wait_until(get_actual, timeout=60):
    """Poll for up to `timeout` seconds until `get_actual()` is truthy, and return it.

    For a comparison use one of the functions above, whose failure shows the compared values.
    """
    __tracebackhide__ = True
    return wait_until_matches(get_actual, bool, "a truthy value", timeout)


def read_records(broker, topic):
    """Return every JSON message that `topic` currently holds."""
    return [json.loads(message.value()) for batch in read_topic(broker, topic) for message in batch]


def simulate_slow_flows(flow_count, seed):
    """Return simulated flows that start one second apart, so that a few of them span many context windows."""
    return simulate_flows(flow_count, seed).with_columns(stime=pl.col("stime").first().floor() + pl.int_range(pl.len()))


def produce_messages(broker, topic, values, headers=None, **options):
    """Send `values` to `topic` in order, with a plain producer, as a user's own program would."""
    broker.ensure_topics([topic])
    # A new partition can refuse its first request. The retry would then follow any later request that was in flight.
    producer = broker.create_client(Producer, {"max.in.flight": 1})
    for value in values:
        producer.produce(broker.get_topic_name(topic), value, headers=headers, **options)
    assert producer.flush(30) == 0


@contextmanager
def run_service(service, broker, **loop_options):
    """Run the consumer loop of `service` in a thread, and yield its future once the loop is ready."""
    loop = ConsumerLoop(service, broker, **loop_options)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(loop.run)
        try:
            wait_until(lambda: loop.ready.is_set() or future.done())
            yield future
        finally:
            loop.stop()
        future.result()
