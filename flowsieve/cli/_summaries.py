"""The options of incident summaries, which `analyze` and `route` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from flowsieve.common import InputError

if TYPE_CHECKING:
    from flowsieve.llm import Llm
    from flowsieve.router.summaries import IncidentSummarizer


@dataclass(frozen=True, kw_only=True)
class SummaryOptions:
    """An option group for a command that also has --llm."""

    site_notes: Annotated[
        Path | None, Option(metavar="FILE", help="Notes on your network for the LLM's summaries, one on each line.")
    ] = None
    llm_send_addresses: Annotated[
        bool,
        Option("--llm-send-addresses", help="Send an LLM on another machine addresses and names, not placeholders."),
    ] = False

    def check_llm(self, llm_spec: str | None) -> None:
        """Raise InputError if there are site notes, but `llm_spec`, the value of --llm, names no LLM to read them."""
        if self.site_notes and not llm_spec:
            raise InputError("--site-notes are read by an LLM; name one with --llm")

    def create_summarizer(self, llm: "Llm") -> "IncidentSummarizer":
        """Return the summarizer that asks `llm`, or raise InputError if the site notes cannot be read."""
        from flowsieve.router.summaries import IncidentSummarizer

        return IncidentSummarizer(llm, self.site_notes, send_addresses=self.llm_send_addresses)
