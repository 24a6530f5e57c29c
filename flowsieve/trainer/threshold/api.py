"""The steps of a reset: score the traffic, fit the thresholds, check them, and publish the bundle."""

import math
import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from flowsieve.common import FlowsieveError, InputError, format_count
from flowsieve.model import Bundle, DecisionThresholds, Model, check_destination
from flowsieve.records import Incident, Severity
from flowsieve.trainer.exclusion import ExclusionFilter, load_exclusion_rules
from flowsieve.trainer.report import Table, format_percent, format_table
from flowsieve.trainer.settings import TrainingSettings
from flowsieve.trainer.threshold.bundle_update import TrainingScores, add_report_notice, replace_thresholds
from flowsieve.trainer.threshold.traffic import TrafficScores, score_traffic

MIN_FLOW_COUNT = 1000

_MIN_ALLOWED_ALERTS = 10
"""The traffic must have enough flows for the budget to allow this many alerts."""
_MIN_SPAN_HOURS = 23
_MIN_RETAINED_DETECTION = 0.5
"""A warning is given if the detection rate falls below this fraction of the previous one."""
_CALIBRATION_FILE = "calibration.json"

_PathArgument = str | os.PathLike[str]


@dataclass(frozen=True)
class ThresholdResult:
    """The result of `reset_threshold`. Its string form is `summary`."""

    output_directory: Path
    model: Model
    previous_threshold: float
    flow_count: int
    """The number of flows that were scored and not excluded."""
    previous_alert_rate: float
    alert_rate: float
    """The fraction of those flows above the new threshold. The margin keeps it below the budget."""
    summary: str

    @property
    def threshold(self) -> float:
        return self.model.operating_point.threshold

    def __str__(self) -> str:
        return self.summary


def reset_threshold(
    model: _PathArgument,
    traffic: Any,
    out: _PathArgument | None = None,
    *,
    false_alarms: float | None = None,
    exclude: Any = None,
    exclude_incidents: _PathArgument | Incident | Iterable[_PathArgument | Incident] | None = None,
    exclude_severity: Severity = "medium",
    mapping: _PathArgument | None = None,
    timezone: str | None = None,
    tunnel_endpoint: Any = None,
) -> ThresholdResult:
    """Set a model's thresholds from traffic that is assumed to be normal, and publish its bundle.

    The other arguments are those of `flowsieve.train`.

    Args:
        model: The bundle's directory.
        traffic: A path, a list of paths, or a pandas or polars frame. It should be later than the training data.
        out: The directory of the new bundle. By default, the bundle in `model` is replaced.
        false_alarms: The budget as a fraction. By default, the model's is kept.

    Raises:
        InputError: An argument is invalid, there is too little traffic, or no threshold meets the budget.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model must be the directory of a bundle, not a {type(model).__name__}")
    previous_model = Model.load(model)
    settings = TrainingSettings.from_options(
        false_alarms=previous_model.budget if false_alarms is None else false_alarms,
        exclude=exclude,
        exclude_incidents=exclude_incidents,
        exclude_severity=exclude_severity,
        mapping=mapping,
        timezone=timezone,
        tunnel_endpoint=tunnel_endpoint,
    )
    budget = settings.false_alarms
    output_directory = Path(model if out is None else out)
    replaces_model = check_destination(output_directory) == Path(model).resolve()
    training_scores = TrainingScores.from_bundle(previous_model.bundle)
    scores, exclusion_summary = _score_selected_flows(previous_model, traffic, settings)

    thresholds = training_scores.add_training_estimates(DecisionThresholds.fit_with_margin(scores.scores, budget))
    _check_can_alert(thresholds, scores)
    metadata = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "flows": scores.flow_count,
        "previous_model": previous_model.id,
        "previous_threshold": previous_model.operating_point.threshold,
    }
    bundle = replace_thresholds(previous_model.bundle, thresholds, metadata)
    bundle = add_report_notice(bundle, _build_report_notice(bundle, metadata))
    new_model = Model(bundle)
    if replaces_model and Bundle.read(model).id != previous_model.id:
        raise FlowsieveError(f"The bundle in {model} was replaced while the traffic was scored; run the command again")
    bundle.publish(output_directory)

    models = previous_model, new_model
    alert_rates = [float(each.operating_point.is_attack(scores.scores).mean()) for each in models]
    detection_rates = [training_scores.estimate_detection_rate(each.operating_point.threshold) for each in models]
    span = "" if scores.span_hours is None else f" over {scores.span_hours:,.1f} hours"
    paragraphs = [
        exclusion_summary,
        f"Set the threshold from {scores.flow_count:,} flows{span}, with a margin for later traffic.",
        format_table(_build_change_table(models, alert_rates, detection_rates)),
        "\n".join([*_list_warnings(scores, detection_rates), *_list_effects(Path(model), output_directory)]),
        f"Wrote {output_directory}. A detector that runs from that directory reloads it.",
    ]
    return ThresholdResult(
        output_directory=output_directory,
        model=new_model,
        previous_threshold=previous_model.operating_point.threshold,
        flow_count=scores.flow_count,
        previous_alert_rate=alert_rates[0],
        alert_rate=alert_rates[1],
        summary="\n\n".join(filter(None, paragraphs)),
    )


def _score_selected_flows(model: Model, traffic: Any, settings: TrainingSettings) -> tuple[TrafficScores, str | None]:
    """Return the scores of the flows that `settings` do not exclude, and a summary of any exclusion."""
    budget = settings.false_alarms
    min_flow_count = max(MIN_FLOW_COUNT, math.ceil(round(_MIN_ALLOWED_ALERTS / budget, 6)) if budget else 0)
    purpose = f"a threshold for a budget of {100 * budget:g}%"
    rules = load_exclusion_rules(settings)
    exclusion = ExclusionFilter(rules, purpose, min_flow_count) if rules else None
    scores = score_traffic(model, traffic, settings.read_options, exclusion)
    if scores.flow_count < min_flow_count:
        raise InputError(
            f"The traffic has {format_count(scores.flow_count, 'flow')}, and {purpose} needs at least "
            f"{min_flow_count:,}, preferably a day or more. The model is unchanged"
        )
    return scores, exclusion.format_summary() if exclusion else None


def _check_can_alert(thresholds: DecisionThresholds, scores: TrafficScores) -> None:
    if thresholds.get_operating_point().threshold >= 1:
        raise InputError(
            f"{format_percent((scores.scores >= 1).mean(), 2)} of the traffic has the highest possible score, so "
            f"within a budget of {100 * thresholds.budget:g}% the model would never alert. It is unchanged. Exclude "
            "any attacks, raise --false-alarms, or train on this network's traffic with `flowsieve train --baseline`"
        )


def _build_change_table(
    models: Iterable[Model], alert_rates: Iterable[float], detection_rates: list[float | None]
) -> Table:
    models = list(models)
    rows = [
        ["Model", *(model.id for model in models)],
        ["Budget", *(f"{100 * model.budget:g}%" for model in models)],
        ["Threshold", *(f"{model.operating_point.threshold:.7g}" for model in models)],
        ["Alerts on this traffic", *(format_percent(rate, 2) for rate in alert_rates)],
    ]
    if None not in detection_rates:
        rows.append(["Training attacks detected", *map(format_percent, detection_rates)])
    return Table(["", "Before", "After"], rows)


def _list_warnings(scores: TrafficScores, detection_rates: list[float | None]) -> list[str]:
    warnings = [
        "Every flow was taken to be normal: attacks in this traffic raise the threshold, and the model then misses "
        "similar ones. --exclude and --exclude-incidents leave them out."
    ]
    if scores.labelled_attack_count:
        warnings.append(
            f"Warning: that includes {format_count(scores.labelled_attack_count, 'flow')} with an attack label."
        )
    if scores.span_hours is None:
        warnings.append("The flows have no times, so their order in the input was used.")
    elif scores.span_hours < _MIN_SPAN_HOURS:
        warnings.append("Warning: the traffic covers less than a day, so other hours may exceed the budget.")
    previous_rate, rate = detection_rates
    if previous_rate and rate is not None and rate < _MIN_RETAINED_DETECTION * previous_rate:
        warnings.append(
            f"Warning: the model now detects {format_percent(rate)} of its training attacks. Either this traffic has "
            "attacks, or the model does not suit it and needs training on this network's traffic."
        )
    return warnings


def _list_effects(model_directory: Path, output_directory: Path) -> list[str]:
    effects = [
        "The other budgets' thresholds and the borderline band are reset too. Misfit verdicts start anew under the new "
        "model id. The trees, the drift baseline and feedback marks are unchanged."
    ]
    if any((directory / _CALIBRATION_FILE).exists() for directory in (model_directory, output_directory)):
        command = shlex.join(["flowsieve", "calibrate", str(output_directory)])
        effects.append(f"The calibration no longer applies, so judgments are advisory until you run `{command}`.")
    return effects


def _build_report_notice(bundle: Bundle, metadata: dict[str, Any]) -> list[str]:
    thresholds = bundle.manifest.decision
    return [
        f"The threshold was reset at {metadata['time']} from {metadata['flows']:,} unlabelled flows, which makes this "
        f"model {bundle.id}. A score over {thresholds.get_operating_point().threshold:.7g} is now an attack, for a "
        f"budget of {100 * thresholds.budget:g}%.",
        "The report below is of the training run. Its thresholds, and every figure at a threshold, no longer apply; "
        "`flowsieve evaluate` measures the present ones.",
    ]
