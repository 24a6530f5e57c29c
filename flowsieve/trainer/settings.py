"""The settings of a training run, and their validation."""

import os
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, InstanceOf, ValidationError, field_validator

from flowsieve.common import ImmutableModel, InputError
from flowsieve.flows import ReadOptions, load_timezone
from flowsieve.flows.sources import parse_tunnel_endpoints
from flowsieve.model import check_budget
from flowsieve.records import Incident, Severity

_METHODS_BY_OPTION = {
    "llm": ("automl", "autodp"),
    "trials": ("automl",),
    "policy": ("automl",),
    "plan_only": ("automl",),
    "storage": ("automl",),
    "descriptions": ("autodp",),
    "codegen": ("autodp",),
    "classifier": ("issa",),
    "epochs": ("issa",),
}
_OPTIONS_EXCLUDED_BY_BASELINE = ("method", "task", *_METHODS_BY_OPTION)
_OPTIONS_REQUIRING_LLM = ("descriptions", "codegen")
_TEXT_CONVERTIBLE_TYPES = (str, os.PathLike, IPv4Address, IPv6Address, IPv4Network, IPv6Network)


class TrainingSettings(ImmutableModel):
    """Each field is a keyword argument of `flowsieve.train` and an option of `flowsieve train`."""

    method: Literal["automl", "autodp", "issa", "all"] = "automl"
    test: Path | None = None
    """A labelled file that is scored once, after the model is final."""
    features: Literal["all", "flow"] = "all"
    destination_port: bool = False
    label: str | None = None
    benign: str | None = None
    mapping: Path | None = None
    timezone: str | None = None
    tunnel_endpoint: tuple[str, ...] | None = None
    llm: str | None = None
    false_alarms: float = 0.01
    """The fraction of benign flows that the threshold may flag."""
    time_budget: float | None = Field(default=None, gt=0)
    """Seconds for the entire run."""
    max_rows: int | None = Field(default=None, ge=1000)
    """None is as many as fit in the memory budget of `inputs.compute_row_limit`."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    trials: int | None = Field(default=None, ge=0)
    """0 fits the default model with no search. None leaves the count to the policy, or to the time budget."""
    policy: Path | None = None
    plan_only: bool = False
    storage: str | None = None
    task: Literal["multiclass", "binary"] = "multiclass"
    descriptions: Path | None = None
    codegen: bool = False
    classifier: Literal["forest", "extra-trees", "tree", "boosting", "best"] = "forest"
    epochs: int | None = Field(default=None, ge=1, le=10_000)
    baseline: bool = False
    feedback: str | None = Field(default=None, min_length=1, repr=False)
    """A feedback file, or the file or URL of an incident store."""
    exclude: tuple[str, ...] | None = None
    """Addresses and CIDR ranges whose flows are left out of the training data."""
    exclude_incidents: tuple[str | InstanceOf[Incident], ...] | None = Field(default=None, repr=False)
    """Incidents, files of them or incident stores, whose traffic is left out of the training data."""
    exclude_severity: Severity = "medium"
    """The lowest severity of the `exclude_incidents` that count."""

    @field_validator("feedback", mode="before")
    @classmethod
    def _convert_to_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("exclude", "exclude_incidents", "tunnel_endpoint", mode="before")
    @classmethod
    def _convert_to_sequence(cls, value: Any) -> Any:
        """Accept one item in place of a list, and paths and `ipaddress` objects in place of text."""
        if value is None:
            return None
        is_single_item = isinstance(value, _TEXT_CONVERTIBLE_TYPES) or not isinstance(value, Iterable)
        items = [value] if is_single_item else value
        return [str(item) if isinstance(item, _TEXT_CONVERTIBLE_TYPES) else item for item in items]

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Return validated settings. Raises InputError, naming the option, if `options` are invalid or conflict."""
        try:
            settings = cls(**options)
        except ValidationError as error:
            first_error = error.errors()[0]
            raise InputError(f"{_format_option(str(first_error['loc'][0]))}: {first_error['msg']}") from None
        check_budget(settings.false_alarms)
        if settings.timezone:
            load_timezone(settings.timezone)
        settings._reject_unused_options()
        return settings

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(
            self.label, self.benign, self.mapping, self.timezone, parse_tunnel_endpoints(self.tunnel_endpoint)
        )

    def _reject_unused_options(self) -> None:
        """Raise InputError for an option that would have no effect, so that the mistake shows before a long run."""
        for name in self.model_dump(exclude_defaults=True, exclude={"exclude_incidents"}):
            option = _format_option(name)
            if self.baseline and name in _OPTIONS_EXCLUDED_BY_BASELINE:
                raise InputError(f"{option} cannot be combined with --baseline")
            if name in _METHODS_BY_OPTION and self.method not in (*_METHODS_BY_OPTION[name], "all"):
                raise InputError(f"{option} is for --method {' or '.join(_METHODS_BY_OPTION[name])}")
            if name in _OPTIONS_REQUIRING_LLM and not self.llm:
                raise InputError(f"{option} needs --llm")
            if name == "exclude_severity" and self.exclude_incidents is None:
                raise InputError(f"{option} needs --exclude-incidents")
        if self.method == "automl" and self.llm and self.policy:
            raise InputError("Give --llm or --policy, not both: each is a source of the policy")
        if self.method == "automl" and self.trials == 0 and (self.llm or self.policy or self.storage):
            raise InputError("--trials 0 fits the default model, which takes no --llm, --policy or --storage")


def _format_option(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"
