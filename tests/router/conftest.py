import shutil
import uuid

import pytest

from flowsieve.flows.dataset import read_dataset
from flowsieve.kafka import Broker
from flowsieve.router import EnsembleConfig, VerdictEnsemble
from tests.router.driver import get_kafka_options, get_values
from tests.router.scripted_llm import ScriptedLlm
from tests.support import read_records, run_cli


@pytest.fixture
def scripted_llm():
    with ScriptedLlm() as llm:
        yield llm


@pytest.fixture
def model_directory(bundle, tmp_path):
    """A copy of `bundle` that a test may calibrate."""
    return shutil.copytree(bundle, tmp_path / "model")


@pytest.fixture(scope="session")
def ensemble(bundle):
    """The uncalibrated ensemble of `bundle`, without an LLM."""
    return VerdictEnsemble.load_uncalibrated(bundle, EnsembleConfig())


@pytest.fixture(scope="session")
def unseen_flows(simulated):
    """Labelled flows that `bundle` was not trained on."""
    return read_dataset([simulated / "test.csv"]).frame


@pytest.fixture(scope="session")
def detector_broker(bundle, simulated, bootstrap):
    """A broker whose topics hold the detector's output for the simulated test file."""
    broker = Broker(bootstrap, f"test-{uuid.uuid4().hex[:10]}")
    run_cli("replay", simulated / "test.csv", *get_kafka_options(broker))
    run_cli("detect", bundle, *get_kafka_options(broker), "--until-idle", 0)
    return broker


@pytest.fixture(scope="session")
def messages(detector_broker):
    """The borderline messages."""
    records = read_records(detector_broker, "borderline")
    assert set(get_values(records, "verdict")) == {"attack", "benign"} and len(records) > 12
    return records


@pytest.fixture
def benign_messages(messages):
    return [message for message in messages if message["verdict"] == "benign"]


@pytest.fixture
def attack_messages(messages):
    return [message for message in messages if message["verdict"] == "attack"]
