"""The fields that ECS, OCSF and EVE add for a finding, or for an incident from findings."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from flowsieve.alerts.addresses import pack_address
from flowsieve.alerts.evidence import EVIDENCE_FIELDS
from flowsieve.records import Evidence, Technique

BEHAVIOR_RULESET = "behavior"
"""Distinguishes a behavior category from a model's attack class of the same name."""

_ATTACK_URL = "https://attack.mitre.org"
_OCSF_BEHAVIORAL_ANALYTIC = 2
_NON_WORD_CHARACTERS = re.compile(r"\W+")


class BehaviorDetails(NamedTuple):
    """`technique` is None and `evidence` is empty after all findings of an incident were withdrawn."""

    technique: Technique | None
    evidence: Sequence[Evidence]
    """Strongest first."""
    related_addresses: Sequence[str]
    destination_names: Sequence[str]
    """The names of the event's destination address."""


class _AttackEntry(NamedTuple):
    id: str
    name: str | None
    url: str


def add_ecs_fields(document: dict[str, Any], details: BehaviorDetails) -> None:
    """Add `threat`, `related`, the destination's domain, and the strongest finding's measurements as `labels`."""
    document["rule"]["ruleset"] = BEHAVIOR_RULESET
    if details.technique:
        tactic, technique, *subtechniques = (
            {key: (value,) for key, value in zip(("id", "name", "reference"), entry, strict=True) if value}
            for entry in _list_attack_entries(details.technique)
        )
        subtechnique_field = {"subtechnique": subtechniques[0]} if subtechniques else {}
        document["threat"] = {
            "framework": "MITRE ATT&CK",
            "tactic": tactic,
            "technique": technique | subtechnique_field,
        }
    if details.evidence:
        document["labels"] = _format_measurements(details.evidence[0])
    if details.destination_names:
        document.setdefault("destination", {})["domain"] = details.destination_names[0]
    related = {
        "ip": list(dict.fromkeys(filter(pack_address, details.related_addresses))),
        "hosts": list(dict.fromkeys(name for entry in details.evidence for name in entry.get("names", ()))),
    }
    if any(related.values()):
        document["related"] = {key: values for key, values in related.items() if values}


def add_ocsf_fields(document: dict[str, Any], details: BehaviorDetails) -> None:
    """Add `finding_info.attacks`, and an entry of `evidences` for each finding after the one with the endpoints."""
    finding_info = document["finding_info"]
    finding_info["analytic"] |= {"type_id": _OCSF_BEHAVIORAL_ANALYTIC, "uid": BEHAVIOR_RULESET}
    if details.technique:
        entries = zip(("tactic", "technique", "sub_technique"), _list_attack_entries(details.technique), strict=False)
        attack = {
            field_name: {key: value for key, value in zip(("uid", "name", "src_url"), entry, strict=True) if value}
            for field_name, entry in entries
        }
        finding_info["attacks"] = (attack,)
    (connection,) = document["evidences"]
    if details.destination_names:
        connection.setdefault("dst_endpoint", {})["domain"] = details.destination_names[0]
    findings = ({"uid": entry["id"], "name": entry["kind"], "data": entry} for entry in details.evidence)
    document["evidences"] = (connection, *findings)


def add_eve_fields(document: dict[str, Any], details: BehaviorDetails) -> None:
    """Add to `alert.metadata` the keys that Suricata rule sets use for ATT&CK, and the strongest measurements."""
    metadata = document["alert"]["metadata"]
    if technique := details.technique:
        metadata |= {
            "mitre_tactic_id": (technique.tactic_id,),
            "mitre_tactic_name": (_replace_separators(technique.tactic),),
            "mitre_technique_id": (technique.id,),
            "mitre_technique_name": (_replace_separators(technique.name),),
        }
    if details.evidence:
        metadata |= {f"flowsieve_{key}": (text,) for key, text in _format_measurements(details.evidence[0]).items()}
        metadata["flowsieve_summary"] = (details.evidence[0]["summary"],)
    if details.destination_names:
        metadata["flowsieve_names"] = details.destination_names


def _list_attack_entries(technique: Technique) -> list[_AttackEntry]:
    """Return the tactic, the technique and, for an id such as T1071.004, the sub-technique.

    The parent of a sub-technique has a name only if `technique.name` has ATT&CK's form `Parent: Sub-technique`.
    """
    tactic = _AttackEntry(technique.tactic_id, technique.tactic, f"{_ATTACK_URL}/tactics/{technique.tactic_id}/")
    parent_id, _, number = technique.id.partition(".")
    parent_url = f"{_ATTACK_URL}/techniques/{parent_id}/"
    if not number:
        return [tactic, _AttackEntry(parent_id, technique.name, parent_url)]
    parent_name, _, name = technique.name.rpartition(": ")
    parent = _AttackEntry(parent_id, parent_name or None, parent_url)
    return [tactic, parent, _AttackEntry(technique.id, name, f"{parent_url}{number}/")]


def _format_measurements(entry: Evidence) -> dict[str, str]:
    """Return the kind, the flow count and the measurements of `entry` as text, which both formats require."""
    return {
        _replace_separators(key): str(value)
        for key, value in entry.items()
        if key in ("kind", "flows") or key not in EVIDENCE_FIELDS
    }


def _replace_separators(text: str) -> str:
    return _NON_WORD_CHARACTERS.sub("_", text)
