"""The verdict on whether a model fits a network, which the detector adds to alerts and `incidents` reads back.

`detector/fit_assessor.py` reaches the verdict, because only the detector sees the hosts that never alert.
"""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Self

import msgspec
from msgspec import Struct

from flowsieve.alerts.event_times import compute_timestamps
from flowsieve.records import AlertView

BUDGET_FACTOR = 2
"""A host is over budget above this multiple of the budget. By Markov's inequality, a model whose mean alert rate over
the hosts is within the budget has at most half of them above twice the budget."""
VERDICT_TTL = 24 * 3600
"""Seconds for which a misfit verdict applies after it was last confirmed."""
MAX_VERDICTS = 1000
"""The most scopes for which a consumer of alerts stores a verdict."""
RECOVERED_SUFFIX = "+"
"""Follows the scope of an alert that the detector raised after it retracted a misfit verdict."""
MISFIT_GAUGE = "model_misfit", "1 while a model in use does not fit the traffic of some sensor."
"""The name and help text of the gauge that the detector and the incident service both export."""


class FitVerdict(Struct, frozen=True, gc=False, tag=True):
    """The assessment of one scope: a model, at a budget, on the live or the replayed traffic of a sensor."""

    model: str | None
    budget: float | None
    sensor: str
    replay: bool
    is_misfit: bool
    hosts_over_budget: int
    hosts_assessed: int

    @classmethod
    def from_alert(cls, alert: AlertView) -> Self:
        """Return the verdict that `alert` carries."""
        return cls(
            model=alert.model,
            budget=alert.budget,
            sensor=alert.sensor,
            replay=bool(alert.replay),
            is_misfit=bool(alert.model_misfit),
            hosts_over_budget=alert.hosts_over_budget or 0,
            hosts_assessed=alert.hosts_assessed or 0,
        )

    @property
    def scope(self) -> str:
        return compute_scope(self.model, self.budget, self.sensor, self.replay)

    def format_reason(self) -> str:
        """Return the text of an incident's `misfit` field."""
        budget = "" if self.budget is None else f" of {100 * self.budget:g}%"
        return (
            f"the model does not fit this network: {self.hosts_over_budget:,} of {self.hosts_assessed:,} hosts"
            f" alert at over {BUDGET_FACTOR} times the false-alarm budget{budget}"
        )

    def format_warning(self) -> str:
        """Return the warning for the operator, including the remedy."""
        traffic = "replayed traffic of sensor" if self.replay else "sensor"
        return (
            f"Warning: {self.format_reason()} (model {self.model!r}, {traffic} {self.sensor!r})."
            " Its incidents stay below medium and block no address. With a day or more of this network's normal"
            " traffic, reset the threshold (flowsieve threshold MODEL FLOWS) or train a model on it"
            " (flowsieve train FLOWS --baseline --out MODEL)"
        )


def record_verdict(verdicts: dict[str, FitVerdict], verdict: FitVerdict) -> None:
    """Update `verdicts`, by scope. A retraction keeps the misfit's host counts, and is ignored without a misfit."""
    if verdict.is_misfit:
        verdicts[verdict.scope] = verdict
    elif previous_verdict := verdicts.get(verdict.scope):
        verdicts[verdict.scope] = msgspec.structs.replace(previous_verdict, is_misfit=False)


@lru_cache(maxsize=4096)
def compute_scope(model: str | None, budget: float | None, sensor: str, replay: bool) -> str:
    """Return the identifier of an assessment, as 16 hexadecimal digits."""
    return hashlib.blake2b(msgspec.json.encode((model, budget, sensor, replay)), digest_size=8).hexdigest()


def select_verdict_alerts(alerts: Iterable[AlertView]) -> list[AlertView]:
    """Return the latest alert with each verdict in each scope, in time order, and at most MAX_VERDICTS of them."""
    verdict_alerts = [alert for alert in alerts if alert.model_misfit is not None]
    if not verdict_alerts:
        return []
    order = compute_timestamps(verdict_alerts).argsort(kind="stable").tolist()
    latest_ranks = {
        (alert.model, alert.budget, alert.sensor, alert.replay, alert.model_misfit): rank
        for rank, alert in enumerate(map(verdict_alerts.__getitem__, order))
    }
    return [verdict_alerts[order[rank]] for rank in sorted(latest_ranks.values())[-MAX_VERDICTS:]]
