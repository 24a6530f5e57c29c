import pytest

from flowsieve.trainer.autodp.codegen.sandbox import open_sandbox


@pytest.fixture(scope="session")
def sandbox():
    """One worker for all tests. It starts while FLOWSIEVE_TEST_SECRET is set, which it must not inherit."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("FLOWSIEVE_TEST_SECRET", "secret")
        with open_sandbox() as running_sandbox:
            monkeypatch.undo()
            yield running_sandbox
