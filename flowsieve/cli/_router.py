"""The LLM options that `route`, `calibrate` and `reproduce flows-to-words` share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

if TYPE_CHECKING:
    from flowsieve.router import EnsembleConfig

LlmSpec = Annotated[str | None, Option(metavar="SPEC", help="auto, a GGUF file, hf:OWNER/REPO/FILE or a URL.")]
PromptsFile = Annotated[Path | None, Option(metavar="FILE", help="An edited copy of prompts.toml.")]
FlagsFile = Annotated[Path | None, Option(metavar="FILE", help="An edited copy of flags.toml.")]
Feedback = Annotated[
    str | None,
    Option(metavar="FILE|URL", help="A feedback file or an incident store, whose marked flows join the precedents."),
]
LlmTimeout = Annotated[float, Option(metavar="SECONDS", min=0.001, max=86_400, help="The timeout of one LLM call.")]
LlmThreads = Annotated[
    int | None, Option(metavar="N", min=1, max=512, help="Inference threads for a GGUF file. [default: half the cores]")
]
LlmSlots = Annotated[
    int | None,
    Option(metavar="N", min=1, max=256, help="Concurrent calls to a server. [default: as reported, or adaptive]"),
]


@dataclass(frozen=True, kw_only=True)
class EnsembleOptions:
    """An option group for `route` and `calibrate`, which must prompt the LLM identically."""

    llm: LlmSpec = None
    mode: Annotated[
        Literal["precedents", "few-shot", "instruction", "zero-shot"], Option(help="The prompting strategy.")
    ] = "precedents"
    probability: Annotated[
        Literal["logits", "written"], Option(help="Read the verdict tokens' logits, or let the LLM write a number.")
    ] = "logits"
    prompts: PromptsFile = None
    flags: FlagsFile = None
    llm_timeout: LlmTimeout = 60
    llm_threads: LlmThreads = None
    llm_slots: LlmSlots = None

    def open_config(self, with_notes: bool = False) -> AbstractContextManager["EnsembleConfig"]:
        """Call `open_ensemble_config` with these options. `with_notes` makes the LLM add a note to each verdict."""
        return open_ensemble_config(
            self.llm,
            self.llm_timeout,
            self.llm_threads,
            self.prompts,
            self.flags,
            slot_count=self.llm_slots,
            mode=self.mode,
            probability_source=self.probability,
            with_notes=with_notes,
        )


@contextmanager
def open_ensemble_config(
    llm_spec: str | None,
    timeout: float,
    threads: int | None = None,
    prompts: Path | None = None,
    flags: Path | None = None,
    slot_count: int | None = None,
    **llm_options: Any,
) -> Iterator["EnsembleConfig"]:
    """Yield the ensemble's configuration, and close its LLM afterwards.

    Args:
        llm_spec: The value of --llm, or None for no LLM.
        timeout: Maximum seconds per LLM call.
        threads: The number of inference threads for a GGUF file.
        prompts: A replacement for prompts.toml.
        flags: A replacement for flags.toml.
        slot_count: The maximum number of concurrent calls to a server.
        llm_options: Other fields of `LlmOptions`.
    """
    from flowsieve.llm import CONTEXT_TOKENS, open_llm
    from flowsieve.router import EnsembleConfig, FlowTextRules, LlmOptions, PromptTemplates

    options = LlmOptions(templates=PromptTemplates.load(prompts), **llm_options)
    text_rules = FlowTextRules.load(flags)
    if not llm_spec:
        yield EnsembleConfig(None, options, text_rules)
        return
    with open_llm(
        llm_spec, timeout=timeout, context_tokens=CONTEXT_TOKENS, thread_count=threads, slot_count=slot_count
    ) as llm:
        yield EnsembleConfig(llm, options, text_rules)
