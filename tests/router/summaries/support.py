"""Incidents and a scripted LLM for the tests of summaries."""

import json
import threading

from flowsieve.alerts import decode_record, parse_home_networks
from flowsieve.incidents import AggregationLimits, AggregationStatistics, aggregate_records
from flowsieve.llm import Llm, build_gbnf_grammar
from flowsieve.llm.base import Completion
from flowsieve.router.summaries.catalog import load_catalog
from flowsieve.router.summaries.evidence import IncidentEvidence
from flowsieve.router.summaries.mentions import find_mentions
from flowsieve.router.summaries.question import SummaryQuestion
from flowsieve.router.summaries.quoting import MaskingQuoter
from flowsieve.router.summaries.validation import find_unsupported_claims
from tests.alerts.samples import make_finding
from tests.llm.mock_server import build_first_value

SOURCE_IP = "10.0.0.15"
TARGET_IP = "203.0.113.9"
TARGET_NAME = "sync.vendor.example"


class ChoosingLlm(Llm):
    """Takes the first choice of every field, unless `overrides` has the field.

    Attributes:
        errors: The next calls raise these, in order.
        unblocked: While this event is clear, calls block.
        prompts: The messages of each call so far.
    """

    name = fingerprint = "chooser"

    def __init__(self, slot_count=1, is_remote=False, **overrides):
        self.slot_count = slot_count
        self.is_remote = is_remote
        self.overrides = overrides
        self.errors = []
        self.unblocked = threading.Event()
        self.unblocked.set()
        self.prompts = []
        self.schemas = []

    def _generate_completion(self, messages, schema, max_tokens, temperature, seed):
        self.prompts.append(messages)
        self.schemas.append(schema)
        self.unblocked.wait()
        if self.errors:
            raise self.errors.pop(0)
        return Completion(json.dumps(build_first_value(schema) | self.overrides), True, 1, 1)

    def _compute_logits(self, messages, choices, reply_prefix):
        raise NotImplementedError

    def close(self):
        self.unblocked.set()


def aggregate_findings(records, home_networks=None):
    """Return the incidents of `records`, which are findings or alerts, decoded or as JSON objects."""
    records = [decode_record(json.dumps(record)) if isinstance(record, dict) else record for record in records]
    networks = parse_home_networks(home_networks)
    return list(aggregate_records(records, AggregationLimits(), networks, None, AggregationStatistics()))


def make_beacon_finding(finding_id=1, **fields):
    measurements = {"count": 1479, "interval_seconds": 60.0, "jitter_share": 0.12, "size_bytes": 720}
    measurements |= {"failed_share": 0.0, "local_hosts": 1}
    defaults = {"src_ip": SOURCE_IP, "dst_ip": TARGET_IP, "names": [TARGET_NAME], "measurements": measurements}
    return make_finding(finding_id, **(defaults | fields))


def make_beacon_incident(**fields):
    (incident,) = aggregate_findings([make_beacon_finding(**fields)])
    return incident


def build_evidence(incident):
    return IncidentEvidence(incident, load_catalog().services_by_port)


def join_summary(summary):
    return " ".join([summary.what_happened, summary.benign_explanation, *summary.next_steps])


def check_every_choice(incident, is_specific=True):
    """Assert that no answer about `incident` states anything else, and that a masked prompt has no address or name.

    With `is_specific`, the catalog must also have an opening for its kind. Returns the text of all answers.
    """
    question = SummaryQuestion(build_evidence(incident), [], load_catalog(), MaskingQuoter())
    assert list(find_mentions(question.build_messages()[-1]["content"])) == []
    assert build_gbnf_grammar(question.build_schema())
    choices = {field: labels for field, labels in question.choices.items() if labels}
    answers = [
        {field: labels[index % len(labels)] for field, labels in choices.items()}
        for index in range(max(map(len, choices.values())))
    ]
    text = "\n".join(join_summary(question.compose_summary(answer)) for answer in answers)
    assert find_unsupported_claims(text, incident) == []
    assert not (is_specific and text.startswith("The detectors reported")), incident.evidence[0]
    return text
