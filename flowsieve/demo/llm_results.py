"""The end of a demo with an LLM: waiting for its answers, within a time limit, and printing them."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from flowsieve.analysis import TableOutput
from flowsieve.common import Clock, Throttle, format_count, format_duration
from flowsieve.records import Incident, JudgmentView
from flowsieve.router.summaries import IncidentSummarizer, SummaryScheduler

log = logging.getLogger(__name__)

_LOG_INTERVAL = 10


class LlmWaitLimits(NamedTuple):
    """Maximum seconds to wait for the LLM after the replay: in total, and without any answer."""

    total_timeout: float
    idle_timeout: float


class FlowOpinions:
    """The current judgment of each borderline flow. A late answer has the same id and a higher revision."""

    def __init__(self) -> None:
        self._judgments: dict[str, JudgmentView] = {}
        self.pending_count = 0

    def add_judgment(self, judgment: JudgmentView) -> None:
        """Keep `judgment` unless a higher revision of it has arrived."""
        previous = self._judgments.get(judgment.id)
        if previous is None or judgment.revision > previous.revision:
            self._judgments[judgment.id] = judgment
            self.pending_count += judgment.pending - (previous is not None and previous.pending)

    def format_counts(self) -> str:
        """Return how many flows have an opinion of the LLM, and how those compare with the model's verdicts."""
        answered = [judgment for judgment in self._judgments.values() if judgment.llm_verdict]
        text = (
            f"The LLM gave its opinion on {len(answered):,} of {format_count(len(self._judgments), 'borderline flow')}"
        )
        if not answered:
            return f"{text}."
        agreeing_count = sum(judgment.llm_verdict == judgment.tree_verdict for judgment in answered)
        return (
            f"{text}, and agrees with the model on {agreeing_count:,}.\n"
            "It changes no verdict until `flowsieve calibrate` has shown a gain."
        )


def print_llm_results(
    summarizer: IncidentSummarizer,
    incidents: Sequence[Incident],
    opinions: FlowOpinions,
    poll_judgments: Callable[[], None],
    limits: LlmWaitLimits,
    clock: Clock = time.monotonic,
) -> None:
    """Print the summaries of `incidents` as they arrive, and then the counts. Ctrl-C ends the wait early.

    Args:
        opinions: The flows, some of which wait for the router's LLM.
        poll_judgments: Waits briefly for new judgments, and adds them to `opinions`.
        limits: They apply to the summaries and the opinions together.
    """
    output = TableOutput(min_severity=None)
    summary_count = 0
    with SummaryScheduler(summarizer) as scheduler, suppress(KeyboardInterrupt):
        incident_count = sum(map(scheduler.submit_incident, incidents))
        log.info("Waiting at most %s for the LLM; Ctrl-C ends the wait", format_duration(limits.total_timeout))
        log_throttle = Throttle(_LOG_INTERVAL, clock)
        start_time = progress_time = clock()
        while any(counts := (opinions.pending_count, len(scheduler))):
            if log_throttle.try_acquire():
                log.info("%s and %s to go", format_count(counts[0], "flow"), format_count(counts[1], "incident"))
            if clock() - start_time >= limits.total_timeout:
                log.warning("The LLM did not finish in time; --llm-wait sets the limit")
                break
            if clock() - progress_time > limits.idle_timeout:
                log.warning("The LLM has stopped answering")
                break
            poll_judgments()
            for outcome in scheduler.collect_outcomes():
                if outcome.summary:
                    output.print_summary(msgspec.structs.replace(outcome.incident, triage=outcome.summary))
                    summary_count += 1
            if counts != (opinions.pending_count, len(scheduler)):
                progress_time = clock()
    print(f"\nThe LLM summarized {summary_count:,} of {format_count(incident_count, 'incident')}.")
    print(opinions.format_counts())
