"""The errors that flowsieve raises deliberately. Each message states the cause, the location and the remedy."""

from importlib.util import find_spec

_MODULES_BY_EXTRA = {
    "train": ("lightgbm", "sklearn", "optuna", "skl2onnx"),
    "console": (
        "sqlalchemy",
        "alembic",
        "psycopg",
        "fastapi",
        "uvicorn",
        "itsdangerous",
        "python_multipart",
        "apprise",
    ),
    "llm": ("llama_cpp",),
    "pcap": ("nfstream",),
    "grafana": ("grafana_foundation_sdk",),
    "compare": ("xgboost", "catboost"),
}


class FlowsieveError(Exception):
    """An external resource failed, such as a broker or a disk. The command line exits with `exit_code`."""

    exit_code = 1


class InputError(FlowsieveError):
    """A file, bundle or setting that the user supplied is invalid."""

    exit_code = 2


def has_extra(extra: str) -> bool:
    """Return whether the optional dependencies of `extra`, a name in pyproject.toml, are installed."""
    return all(find_spec(module) for module in _MODULES_BY_EXTRA[extra])


def require_extra(extra: str, purpose: str) -> None:
    """Raise an InputError with the install command unless the optional dependencies are installed.

    Args:
        extra: The name of an extra in pyproject.toml.
        purpose: What needs it, as the subject of the message, such as "Training".
    """
    if not has_extra(extra):
        raise InputError(
            f'{purpose} needs the "{extra}" extra: in the flowsieve checkout, run pip install ".[{extra}]"'
        )
