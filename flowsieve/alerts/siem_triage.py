"""The fields that ECS, OCSF and EVE add for an incident's `triage`."""

from typing import Any

from flowsieve.records import TriageSummary


def add_triage_fields(document: dict[str, Any], triage: TriageSummary, output_format: str) -> None:
    """Add `triage` to `document` as strings, under keys that name the LLM as their source.

    The fields that a SIEM treats as the detection itself, such as `message`, never contain the LLM's text.
    """
    texts = {
        "llm_what_happened": triage.what_happened,
        "llm_benign_explanation": triage.benign_explanation,
        "llm_next_steps": "\n".join(triage.next_steps),
        "llm_model": triage.llm,
        "llm_severity": triage.severity,
    }
    if output_format == "ecs":
        document["labels"] = document.get("labels", {}) | texts
    elif output_format == "ocsf":
        document["unmapped"] = texts
    else:
        document["alert"]["metadata"] |= {f"flowsieve_{key}": (text,) for key, text in texts.items()}
