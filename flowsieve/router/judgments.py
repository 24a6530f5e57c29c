"""The router's output records: the judgments of a flow, and a revised alert where its verdict changed.

A revision depends on what a record says, and not on how often the flow was delivered. A record that is repeated after
a crash therefore never outranks one that knows more.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

import msgspec
import numpy as np

from flowsieve.alerts import AlertBatch, Column, FlowOrigins, build_alert_batch
from flowsieve.kafka import FlowMetadata
from flowsieve.llm import LlmError
from flowsieve.model import predict_attack_classes
from flowsieve.records import DEFAULT_SENSOR, Judgment, JudgmentPrecedent, to_timestamp
from flowsieve.router.backlog_entries import BacklogEntry
from flowsieve.router.cases import Precedent
from flowsieve.router.classifier import LlmPrediction
from flowsieve.router.pending import PendingFlow
from flowsieve.router.precedents import MAJORITY_SHARE
from flowsieve.router.prompts import format_verdict

_DECIMALS = 4
_DISTANCE_DECIMALS = 5
_UNANSWERED_REVISION = 1
_ANSWERED_REVISION = 2


def build_judgment(pending: PendingFlow, now: float) -> Judgment:
    """Return the judgment for the current `llm_outcome` of `pending`. `now` is in seconds since the epoch."""
    message = pending.flow.message
    case = pending.case
    decision = pending.decide_verdict()
    verdict = format_verdict(decision.is_attack) if decision else message.verdict
    judgment = Judgment(
        id=message.id,
        verdict=verdict,
        decided_by=decision.decider if decision else "tree",
        advisory=decision is None,
        revised=verdict != message.verdict,
        model=message.model,
        sensor=message.sensor,
        replay=message.replay,
        tree_verdict=message.verdict,
        score=message.score,
        threshold=message.threshold,
        flags=case.description.flags,
        text=case.description.text,
        context=case.context,
        vote_verdict=format_verdict(case.vote > MAJORITY_SHARE),
        vote=round(case.vote, _DECIMALS),
        precedents=tuple(map(_build_precedent_record, case.precedents)),
        asked=not isinstance(pending.llm_outcome, str),
        pending=pending.is_deferred,
        seconds=_compute_latency(pending.arrival_time, now),
    )
    if pending.entry:
        _set_late_fields(judgment, pending, pending.entry.decode_judgment())
    _set_llm_fields(judgment, pending)
    return judgment


def build_unreadable_judgment(entry: BacklogEntry, now: float) -> Judgment:
    """Return the last judgment for an `entry` whose flow lacks an input of the current model."""
    return msgspec.structs.replace(
        entry.decode_judgment(),
        revision=_UNANSWERED_REVISION,
        asked=False,
        pending=False,
        why_not="model_changed",
        llm=None,
        failure=None,
        seconds=_compute_latency(entry.arrival_time, now),
    )


def select_alert_revision(pending: PendingFlow, judgment: Judgment) -> int | None:
    """Return the revision of the alert that `judgment` requires, or None if it keeps the flow's current verdict."""
    message = pending.flow.message
    if not pending.entry:
        return message.revision + 1 if judgment.revised else None
    first_judgment = pending.entry.decode_judgment()
    return None if judgment.verdict == first_judgment.verdict else message.revision + first_judgment.revised + 1


def build_revised_alerts(
    pending_flows: Sequence[PendingFlow], judgments: Sequence[Judgment], revisions: Sequence[int]
) -> AlertBatch:
    """Return the next revision of each flow's alert, with the verdict of its judgment and the trees' score.

    Args:
        pending_flows: At least one flow. All have the same ensemble and reader.
        judgments: The judgment of each flow.
        revisions: From `select_alert_revision`.
    """
    model = pending_flows[0].ensemble.model
    messages = [pending.flow.message for pending in pending_flows]
    # Parsing these few records again is cheaper than keeping every batch's frame while its flows wait.
    flows = pending_flows[0].reader.read_lines(b"\n".join(bytes(message.record) for message in messages)).table
    assessment = model.assess_flows(flows, explain=True)
    is_attack = np.array([judgment.verdict == "attack" for judgment in judgments])
    attack_classes = predict_attack_classes(assessment.probabilities, model.benign_index)
    assessment = replace(
        assessment, is_attack=is_attack, class_indices=np.where(is_attack, attack_classes, model.benign_index)
    )
    rows = np.arange(len(messages))
    headers = [FlowMetadata(message.sensor, message.replay) for message in messages]
    fields = {
        "id": Column([message.id for message in messages]),
        "revision": Column(revisions),
        "source_flows": Column([message.source_flows for message in messages]),
        "decided_by": Column([judgment.decided_by for judgment in judgments]),
        **FlowOrigins.resolve(flows, headers, rows, DEFAULT_SENSOR).build_alert_fields(rows),
    }
    # The detector may have read a local time in another zone than this process does.
    flows = replace(flows, integers=flows.integers.copy())
    for row, message in enumerate(messages):
        if isinstance(message.time, datetime):
            flows.integers[flows.layout.integer_indices["@time"], row] = to_timestamp(message.time)
    return build_alert_batch(model, flows, assessment, rows, fields)


def _build_precedent_record(precedent: Precedent) -> JudgmentPrecedent:
    return JudgmentPrecedent(
        label=precedent.label,
        attack_share=round(precedent.attack_share, _DECIMALS),
        copies=precedent.duplicate_count,
        distance=round(precedent.distance, _DISTANCE_DECIMALS),
        feedback=precedent.is_feedback,
        text=precedent.description.text,
    )


def _compute_latency(arrival_time: float, now: float) -> float:
    return round(max(0, now - arrival_time), _DECIMALS)  # a deferred flow may have arrived on another machine


def _set_late_fields(judgment: Judgment, pending: PendingFlow, first_judgment: Judgment) -> None:
    """Set the revision, and keep the verdict of `first_judgment` unless the LLM's answer is among the deciders."""
    is_answered = isinstance(pending.llm_outcome, LlmPrediction)
    judgment.revision = _ANSWERED_REVISION if is_answered else _UNANSWERED_REVISION
    if not judgment.decided_by.endswith("+llm"):
        judgment.verdict = first_judgment.verdict
        judgment.decided_by = first_judgment.decided_by
        judgment.advisory = first_judgment.advisory
        judgment.revised = first_judgment.revised


def _set_llm_fields(judgment: Judgment, pending: PendingFlow) -> None:
    outcome = pending.llm_outcome
    if isinstance(outcome, str):
        judgment.why_not = outcome
        return
    classifier = pending.classifier
    judgment.llm = classifier.llm.name
    if isinstance(outcome, LlmError):
        judgment.failure = outcome.cause
        return
    judgment.llm_verdict = format_verdict(outcome.probability > classifier.get_threshold(pending.case))
    judgment.llm_probability = outcome.probability
    judgment.llm_seconds = round(outcome.seconds, _DECIMALS)
    judgment.cached = outcome.is_cached
    judgment.answer_from = pending.answer_from
    if outcome.note:
        judgment.note = outcome.note.format_text(classifier.options.templates.note, pending.case, judgment.verdict)
    if outcome.note_error:
        judgment.note_failure = outcome.note_error.cause
