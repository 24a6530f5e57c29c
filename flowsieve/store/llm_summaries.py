"""Keeping an incident's LLM summary when its stored record is replaced, or merged with another."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from flowsieve.records import SEVERITIES, Incident, TriageSummary
from flowsieve.store.keys import list_incident_addresses, list_incident_names

_ADDRESS_OR_NAME_CHARACTERS = r"[\w-]"


def select_revision(stored: Incident, new: Incident, is_newer: bool) -> Incident | None:
    """Return `new` if `is_newer` and otherwise `stored`, with the summary of either; or None if nothing changes."""
    sources = (new, stored) if is_newer else (stored, new)
    incident = attach_llm_summary(sources[0], sources)
    return None if incident is stored else incident


def attach_llm_summary(incident: Incident, sources: Sequence[Incident]) -> Incident:
    """Return `incident` with the summary of one of `sources`, or with none if no summary still applies.

    Args:
        incident: The result of merging `sources`.
        sources: Records with its id, the newest first. The first one's summary is selected, unless another was written
            for a severity that is closer to that of `incident`, as when an earlier log has the strongest evidence.
    """
    level = SEVERITIES.index(incident.severity)
    summaries = [source.triage for source in sources if source.triage and not _has_lost_evidence(source, incident)]
    summary = max(summaries, key=lambda candidate: min(candidate.level, level), default=None)
    return incident if summary is incident.triage else replace(incident, triage=summary)


def _has_lost_evidence(source: Incident, incident: Incident) -> bool:
    """Return whether `incident` lacks evidence of `source` that its summary cites.

    A peer also leaves the top lists when others overtake it. That is no loss, so only a withdrawal counts.
    """
    if not incident.alerts:
        return True
    if not _has_withdrawal(source, incident):
        return False
    assert source.triage
    return any(_is_cited(term, source.triage) for term in _list_terms(source) - _list_terms(incident))


def _has_withdrawal(source: Incident, incident: Incident) -> bool:
    if incident.alerts < source.alerts:
        return True
    if incident.evidence is None or len(incident.evidence) < incident.alerts:
        return False
    return not {entry["id"] for entry in source.evidence or ()} <= {entry["id"] for entry in incident.evidence}


def _list_terms(incident: Incident) -> set[str]:
    return {*list_incident_addresses(incident), *list_incident_names(incident)}


def _is_cited(term: str, summary: TriageSummary) -> bool:
    text = " ".join([summary.what_happened, summary.benign_explanation, *summary.next_steps])
    pattern = f"(?<!{_ADDRESS_OR_NAME_CHARACTERS}){re.escape(term)}(?!{_ADDRESS_OR_NAME_CHARACTERS})"
    return re.search(pattern, text, re.IGNORECASE) is not None
