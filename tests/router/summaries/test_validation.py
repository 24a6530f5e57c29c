import pytest
from msgspec.structs import replace

from flowsieve.records import TriageSummary
from flowsieve.router.summaries.validation import find_unsupported_claims
from tests.router.summaries.support import make_beacon_incident

INCIDENT = make_beacon_incident(top_targets=[{"ip": "2001:db8::7", "flows": 60}])


def test_facts_of_the_record_are_accepted_in_any_spelling():
    text = (
        "10.0.0.15 contacted 203.0.113.9 (SYNC.vendor.example) and 2001:DB8:0::7 on 443/tcp 1,479 times (1479), every"
        " 60 s with 12% jitter and 720 bytes, from 2023-11-14 22:13:20 UTC. Check port 443."
    )
    assert find_unsupported_claims(text, INCIDENT) == []


@pytest.mark.parametrize(
    "claim",
    [
        *("10.0.0.1", "10.0.0.150", "110.0.0.15", "10.0.0.999", "10.0.0.0/24", "2001:db8::8"),
        *("evil.example", "vendor.example", "x.sync.vendor.example", "payload.exe"),
        *("1,480", "147", "444/tcp", "443/udp", "13%", "720 kB", "1,479 bytes", "60 min", "720 s", "12", "0.8"),
        *("twelve", "Hundreds", "2023-11-14 22:13:21"),
    ],
)
def test_invented_claim_is_reported(claim):
    assert find_unsupported_claims(f"10.0.0.15 did this: {claim}.", INCIDENT) == [claim]


def test_site_notes_are_evidence_and_an_earlier_summary_is_not():
    text = "10.9.9.9 has 64 cores"
    earlier = TriageSummary(what_happened=text, benign_explanation="", next_steps=(), llm="m", severity="high")
    assert find_unsupported_claims(text, INCIDENT, [text]) == []
    assert find_unsupported_claims(text, replace(INCIDENT, triage=earlier, note=text)) == ["10.9.9.9", "64"]
