import polars as pl
import pytest


@pytest.fixture(scope="session")
def flows(simulated):
    """The simulated test flows as a sensor would send them, without labels."""
    return pl.read_csv(simulated / "test.csv", infer_schema_length=None).drop("attack_cat", "label")
