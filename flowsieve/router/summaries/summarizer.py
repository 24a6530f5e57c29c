"""Asking an LLM for the summary of one incident."""

from pathlib import Path

from flowsieve.llm import CONTEXT_TOKENS, Llm, LlmError
from flowsieve.records import Incident, TriageSummary
from flowsieve.router.summaries.catalog import load_catalog
from flowsieve.router.summaries.evidence import IncidentEvidence
from flowsieve.router.summaries.question import SummaryQuestion
from flowsieve.router.summaries.quoting import MaskingQuoter, PromptQuoter
from flowsieve.router.summaries.site_notes import SiteNotes
from flowsieve.router.summaries.validation import find_unsupported_claims

_MAX_REPLY_TOKENS = 256


class IncidentSummarizer:
    """Writes summaries from the statements that an LLM selects. It is thread-safe.

    Args:
        llm: The model, which the caller closes.
        site_notes: The notes, or the path of their file.
        send_addresses: Whether a server on another machine receives addresses and names, instead of placeholders.

    Raises:
        InputError: The site notes cannot be read.
    """

    def __init__(self, llm: Llm, site_notes: SiteNotes | Path | None = None, *, send_addresses: bool = False) -> None:
        self.llm = llm
        self._site_notes = SiteNotes(site_notes) if isinstance(site_notes, Path) else site_notes
        self._quoter_type = MaskingQuoter if llm.is_remote and not send_addresses else PromptQuoter
        self._max_note_bytes = min(llm.context_tokens or CONTEXT_TOKENS, CONTEXT_TOKENS) // 4
        self._catalog = load_catalog()

    def summarize_incident(self, incident: Incident) -> TriageSummary:
        """Return the summary of `incident`, from one call of the LLM.

        Raises:
            LlmError: The call failed; or, with the cause `invalid`, the answer was rejected.
        """
        evidence = IncidentEvidence(incident, self._catalog.services_by_port)
        notes = self._site_notes.select_notes(evidence, self._max_note_bytes) if self._site_notes else []
        question = SummaryQuestion(evidence, notes, self._catalog, self._quoter_type())
        reply = self.llm.generate(question.build_messages(), question.build_schema(), max_tokens=_MAX_REPLY_TOKENS)
        summary = question.compose_summary(reply.value)
        text = "\n".join([summary.what_happened, summary.benign_explanation, *summary.next_steps])
        if claims := find_unsupported_claims(text, incident, (note.text for note in notes)):
            raise LlmError("invalid", f"the summary states {claims[0]!r}, which is not in the incident's evidence")
        return TriageSummary(
            **summary._asdict(),
            llm=self.llm.name,
            severity=incident.severity,
            alerts=incident.alerts,
            last_seen=incident.last_seen,
        )
