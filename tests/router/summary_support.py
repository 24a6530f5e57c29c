"""The router's summary service, with a summarizer that needs no LLM."""

from contextlib import contextmanager

from flowsieve.common import Monitor
from flowsieve.records import TriageSummary
from flowsieve.router.summaries import SummaryScheduler, SummaryService


class StubLlm:
    slot_count = concurrency_limit = 1


class RecordingSummarizer:
    """Records `(id, revision)` for each call. While `error` is set, a call raises it."""

    llm = StubLlm()

    def __init__(self, error=None):
        self.error = error
        self.calls = []

    def summarize_incident(self, incident):
        self.calls.append((incident.id, incident.revision))
        if error := self.error:
            raise error
        return make_triage(incident.severity)


def make_triage(severity):
    return TriageSummary(what_happened="A beacon.", benign_explanation="", next_steps=(), llm="stub", severity=severity)


@contextmanager
def create_summary_service(summarizer, monitor=None, **options):
    with SummaryScheduler(summarizer) as scheduler:
        yield SummaryService(scheduler, monitor or Monitor("router"), **options)
