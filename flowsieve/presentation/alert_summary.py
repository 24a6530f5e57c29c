"""Alerts and judgments for a terminal.

Both are JSON objects as their producer wrote them. Only the fields of `AlertView` and `JudgmentView` have been
validated, so any other field may be absent or of any type.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from flowsieve.presentation.flow_table import format_endpoint
from flowsieve.presentation.formatting import format_number
from flowsieve.presentation.llm_text import format_note_label
from flowsieve.presentation.text_table import MISSING_VALUE, format_table, format_time_cell
from flowsieve.presentation.text_writer import BOLD, DIM, TextWriter
from flowsieve.records import AlertView

JsonObject = Mapping[str, Any]

_HEADERS = ("TIME (UTC)", "SOURCE", "DESTINATION", "PROTO", "SCORE", "ALERT")


def format_alert_table(alerts: Sequence[JsonObject]) -> list[str]:
    """Return a header line and one line for each of `alerts`."""
    return format_table(_HEADERS, map(_build_row, alerts))


def write_alert_summary(writer: TextWriter, alert: JsonObject) -> None:
    """Write the facts of `alert`, its reasons, its judgment and the features of its flow."""
    view = _convert_to_view(alert)
    time, source, destination, protocol, score, _ = _build_row(alert)
    writer.write_row(f"{view.category} alert  {view.id}", style=BOLD)
    writer.write_row()
    is_withdrawn = view.verdict == "benign" and view.revision
    fields = {
        "Verdict": f"{view.verdict}, so the alert is withdrawn" if is_withdrawn else view.verdict,
        "Score": f"{score} (borderline)" if view.borderline else score,
        "Time (UTC)": time,
        "Source": source,
        "Destination": destination,
        "Protocol": protocol,
        "Sensor": f"{view.sensor} (replay)" if view.replay else view.sensor,
        "Model": view.model or "",
        "Warning": "the model does not fit this network" if view.model_misfit else "",
    }
    writer.write_fields({label: text for label, text in fields.items() if text != MISSING_VALUE})
    if reasons := alert.get("reasons"):
        writer.write_heading("Reasons")
        rows = ([_format_value(reason.get(key)) for key in ("feature", "value", "contribution")] for reason in reasons)
        writer.write_table(format_table(("FEATURE", "VALUE", "CONTRIBUTION"), rows))
    if judgment := alert.get("judgment"):
        writer.write_heading("Second opinion")
        write_judgment(writer, judgment)
    if isinstance(flow := alert.get("flow"), dict) and flow:
        writer.write_heading("Flow")
        writer.write_item(", ".join(f"{name}={_format_value(value)}" for name, value in flow.items()))


def write_judgment(writer: TextWriter, judgment: JsonObject) -> None:
    """Write the verdicts in `judgment`, and the LLM's note."""
    opinions = []
    if verdict := judgment.get("llm_verdict"):
        opinions.append(f"LLM: {verdict}{_format_share(judgment.get('llm_probability'), 'probability of attack')}")
    elif judgment.get("pending"):
        opinions.append("LLM: pending")
    if verdict := judgment.get("vote_verdict"):
        opinions.append(f"precedents: {verdict}{_format_share(judgment.get('vote'), 'attacks')}")
    if verdict := judgment.get("verdict"):
        opinions.append(f"final verdict: {verdict}{', from the model alone' if judgment.get('advisory') else ''}")
    writer.write_row("; ".join(opinions) or "no verdict", [("  - ", "")])
    if note := judgment.get("note"):
        label = format_note_label(judgment.get("llm_verdict"), judgment.get("verdict") or judgment.get("tree_verdict"))
        writer.write_row(f"{label}: {note}", [("    ", "")])
    writer.write_row(f"on alert {judgment['id']}", [("    ", "")], DIM)


def _convert_to_view(alert: JsonObject) -> AlertView:
    return msgspec.convert(alert, AlertView, strict=False)


def _build_row(alert: JsonObject) -> tuple[str, ...]:
    view = _convert_to_view(alert)
    return (
        format_time_cell(view.get_timestamp(fallback=0) or None),
        format_endpoint(view.src_ip, alert.get("src_port")),
        format_endpoint(view.dst_ip, view.dst_port),
        view.proto or MISSING_VALUE,
        f"{view.score:.3f}",
        view.id,
    )


def _format_value(value: object) -> str:
    if value is None:
        return MISSING_VALUE
    return format_number(value).replace(",", "") if isinstance(value, float) else str(value)


def _format_share(share: object, noun: str) -> str:
    return f" ({share:.0%} {noun})" if isinstance(share, int | float) and 0 <= share <= 1 else ""
