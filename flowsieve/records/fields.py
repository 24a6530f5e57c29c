"""Field types that several records share. Their constraints are checked when a record is decoded."""

from typing import Annotated, Literal

from msgspec import Meta

DEFAULT_SENSOR = "default"
"""The sensor name of a flow for which neither the flow nor `--sensor` gives one."""
MAX_TEXT_LENGTH = 1000

Text = Annotated[str, Meta(max_length=MAX_TEXT_LENGTH)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Verdict = Literal["attack", "benign"]
