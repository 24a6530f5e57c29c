"""Fixtures for the real parts that tests share: the data, a broker, a small LLM and a trained bundle."""

import logging
import os
import time
import uuid
from pathlib import Path

import polars as pl
import pytest
from hypothesis import HealthCheck, settings

import flowsieve
from flowsieve.demo import simulate_flows
from flowsieve.kafka import Broker, run_embedded_broker
from flowsieve.store import open_store
from tests.network_namespace import create_veth_pair
from tests.store.postgres import create_postgres_database, empty_postgres_database
from tests.support import require_env_path

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ["TZ"] = "UTC"  # some formats are read in the machine's zone
time.tzset()
logging.getLogger("flowsieve.common.jit").setLevel(
    logging.WARNING
)  # the first test to use a kernel would log its notice

SLOWEST_DIRECTORIES = ("demo", "deploy", "detector", "faults")


def pytest_collection_modifyitems(items):
    """Start with the slowest tests, so that no parallel process is left running one of them alone at the end."""
    items.sort(key=lambda item: item.path.parent.name not in SLOWEST_DIRECTORIES)


@pytest.fixture(scope="session")
def data():
    """The directory of public data sets."""
    return require_env_path("FLOWSIEVE_DATA", "the directory of public data sets")


@pytest.fixture(scope="session")
def gguf():
    """SmolLM2-135M-Instruct as a GGUF file."""
    return require_env_path("FLOWSIEVE_TEST_GGUF", "a small GGUF model (scripts/test-model makes one)")


@pytest.fixture(scope="session")
def llama_server_program():
    return require_env_path("FLOWSIEVE_TEST_LLAMA_SERVER", "the llama-server program")


@pytest.fixture(scope="session")
def bootstrap():
    """Apache Kafka where `make test` could start it, and the embedded broker otherwise."""
    if address := os.environ.get("FLOWSIEVE_TEST_KAFKA"):
        yield address
        return
    with run_embedded_broker() as address:
        yield address


@pytest.fixture(scope="session")
def apache_kafka():
    """For a test that the embedded broker cannot serve."""
    require_env_path("FLOWSIEVE_TEST_KAFKA", "the address of Apache Kafka (scripts/kafka start)")


@pytest.fixture
def prefix():
    """A topic prefix that no other test uses."""
    return f"test-{uuid.uuid4().hex[:10]}"


@pytest.fixture
def broker(bootstrap, prefix):
    return Broker(bootstrap, prefix)


@pytest.fixture
def kafka(bootstrap, prefix):
    """The command-line options for `broker`."""
    return ["--bootstrap", bootstrap, "--prefix", prefix]


@pytest.fixture(scope="session")
def postgres_server_url():
    """The superuser's URL of a PostgreSQL server."""
    require_env_path("FLOWSIEVE_TEST_POSTGRES", "the URL of a PostgreSQL superuser (scripts/postgres start)")
    return os.environ["FLOWSIEVE_TEST_POSTGRES"]


@pytest.fixture
def postgres_url(postgres_server_url):
    """The URL of an empty PostgreSQL database."""
    with create_postgres_database(postgres_server_url) as url:
        yield url


@pytest.fixture(scope="session")
def shared_postgres_url(postgres_server_url):
    """A database that `store_location` empties for each test, which is much faster than creating one."""
    with create_postgres_database(postgres_server_url) as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def store_location(request, tmp_path):
    """The value of --store for a store that does not exist yet, in each database."""
    if request.param == "sqlite":
        return str(tmp_path / "incidents.db")
    url = request.getfixturevalue("shared_postgres_url")
    empty_postgres_database(url)
    return url


@pytest.fixture
def store(store_location):
    """An empty store at `store_location`."""
    with open_store(store_location, create=True) as opened_store:
        yield opened_store


@pytest.fixture(scope="session")
def simulated(tmp_path_factory) -> Path:
    """A directory with train.csv and test.csv of simulated traffic."""
    directory = tmp_path_factory.mktemp("simulated")
    simulate_flows(6000, seed=1).write_csv(directory / "train.csv")
    simulate_flows(2000, seed=2).write_csv(directory / "test.csv")
    return directory


@pytest.fixture(scope="session")
def bundle(simulated) -> Path:
    """A bundle trained on the simulated train.csv. Copy it before changing it."""
    flowsieve.train(simulated / "train.csv", out=simulated / "model", trials=0)
    return simulated / "model"


@pytest.fixture(scope="session")
def probe_model(tmp_path_factory):
    """A portable model for which any flow with fewer than two packets in reply is an attack."""
    directory = tmp_path_factory.mktemp("portable")
    labelled_flows = simulate_flows(3000, seed=1).with_columns(label=(pl.col("dpkts") < 2).cast(int)).drop("attack_cat")
    flowsieve.train(labelled_flows, out=directory / "model", features="flow", trials=0)
    return directory / "model"


@pytest.fixture
def veth_pair():
    """Two linked network namespaces, for a live capture."""
    with create_veth_pair() as pair:
        yield pair
