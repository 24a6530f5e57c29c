"""A streaming network intrusion detector.

`analyze` finds incidents in logs, `train` creates a model bundle, `reset_threshold` adapts one, and `load` opens one.
"""

import os
from importlib import import_module
from typing import Any

from flowsieve.common import FlowsieveError, InputError, require_extra

__all__ = ["FlowsieveError", "InputError", "Model", "analyze", "load", "reset_threshold", "train"]

# ONNX Runtime otherwise stores a device id and uploads usage events. Several libraries import it, so this comes first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that the command line starts quickly and scoring needs no training library.
# No submodule may have one of these names: importing it would replace the attribute.
_PACKAGE_BY_NAME = {
    "Model": "flowsieve.model",
    "analyze": "flowsieve.analysis",
    "load": "flowsieve.model",
    "reset_threshold": "flowsieve.trainer.threshold",
    "train": "flowsieve.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _PACKAGE_BY_NAME:
        raise AttributeError(f"module 'flowsieve' has no attribute {name!r}")
    if name == "train":
        require_extra("train", "Training")
    return getattr(import_module(_PACKAGE_BY_NAME[name]), name)
