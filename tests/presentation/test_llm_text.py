"""The wording that marks an LLM's text."""

import pytest
from msgspec.structs import replace

from flowsieve.presentation import build_llm_summary_text, format_incident_note, format_note_label
from flowsieve.records import Timestamp
from tests.store.support import add_llm_summary, make_incident

INCIDENT = add_llm_summary(replace(make_incident(), alerts=3, last_seen=Timestamp(60_000_000)))


@pytest.mark.parametrize(
    ("changes", "expected_sentence"),
    [
        ({"revision": 9, "status": "closed"}, ""),
        ({"severity": "critical", "alerts": 4}, "This summary predates the escalation from high to critical."),
        ({"severity": "low"}, "This summary predates the downgrade from high to low."),
        ({"last_seen": Timestamp(90_000_000)}, "This summary predates the evidence after 1970-01-01 00:01:00 UTC."),
        ({"alerts": 5}, "This summary covers 3 of the 5 findings."),
        ({"alerts": 2, "evidence": None}, "This summary predates the withdrawal of 1 alert."),
    ],
)
def test_notice_names_the_model_and_what_has_changed_since(changes, expected_sentence):
    notice = build_llm_summary_text(replace(INCIDENT, **changes)).format_notice()
    assert notice.startswith("LLM summary. Advice from tiny-llm.")
    assert notice.partition("check the evidence.")[2].strip() == expected_sentence


def test_note_is_labelled_as_a_dissent_if_its_verdict_is_not_the_final_one():
    verdict_pairs = [("attack", "benign"), ("benign", "benign"), (None, "attack")]
    assert ["Dissenting" in format_note_label(*verdicts) for verdicts in verdict_pairs] == [True, False, False]
    noted_incident = replace(INCIDENT, note="Looks benign.", note_verdict="benign")
    assert format_incident_note(noted_incident) == "Dissenting LLM note (unverified): Looks benign."
