"""The LLM as a classifier: the attack probability of a case and, optionally, a note for the analyst."""

import hashlib
import json
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Literal

from cachetools import LRUCache

from flowsieve.common import FlowsieveError
from flowsieve.llm import JsonSchema, Llm, LlmError, call_concurrently, read_call_clock
from flowsieve.router.cases import Case, CaseBuilder
from flowsieve.router.notes import Note, generate_note
from flowsieve.router.prompts import MAX_REPLY_TOKENS, PromptBuilder, PromptMode, PromptTemplates

DEFAULT_THRESHOLD = 0.5
_CACHE_SIZE = 20_000
_FINGERPRINT_LENGTH = 16

_VERDICTS = ("attack", "benign")
_REPLY_PREFIX = '{"prediction":"'
REPLY_SCHEMA: JsonSchema = {
    "type": "object",
    "properties": {
        "prediction": {"type": "string", "enum": _VERDICTS},
        "p_attack": {"type": "number", "minimum": 0, "maximum": 1},
    },
}

ProbabilitySource = Literal["logits", "written"]
"""The logits of the two verdict tokens, or the number that the model generates, as in the paper."""


@dataclass(frozen=True)
class LlmOptions:
    """How the LLM is prompted, and how its reply is read."""

    mode: PromptMode = "precedents"
    probability_source: ProbabilitySource = "logits"
    with_notes: bool = False
    templates: PromptTemplates = field(default_factory=PromptTemplates.load)


@dataclass(frozen=True)
class LlmPrediction:
    """The LLM's result for one case."""

    probability: float
    seconds: float = 0
    """The duration of the calls, without their wait for a slot; 0 for a cached prediction."""
    generated_verdict: str | None = None
    """The verdict in the model's JSON, if the probability source is `written`."""
    note: Note | None = None
    note_error: LlmError | None = None
    is_cached: bool = False


class LlmClassifier:
    """Classifies cases with `llm`, and caches the predictions by question.

    All methods are thread-safe. Threads that ask the same question at once share one call.

    Attributes:
        threshold: The probability above which the LLM's verdict is attack. A note explains that verdict.
        context_threshold: The same for a prompt that includes the source's context.
    """

    def __init__(self, llm: Llm, options: LlmOptions, case_builder: CaseBuilder) -> None:
        self.llm = llm
        self.options = options
        self.prompt_builder = PromptBuilder(options.templates, options.mode, case_builder)
        self.threshold = self.context_threshold = DEFAULT_THRESHOLD
        self._case_builder = case_builder
        self._cache: LRUCache[str, LlmPrediction] = LRUCache(_CACHE_SIZE)
        self._pending_predictions: dict[str, Future[LlmPrediction]] = {}
        self._cache_lock = threading.Lock()  # guards both mappings

    @property
    def fingerprint(self) -> str:
        """A hash of everything that can change a probability. Calibrations store it."""
        components = [
            self.llm.fingerprint,
            self.options.mode,
            self.options.probability_source,
            self.options.templates.model_dump_json(exclude={"note"}),
            self._case_builder.renderer.rules.model_dump_json(),
        ]
        return hashlib.sha256(json.dumps(components).encode()).hexdigest()[:_FINGERPRINT_LENGTH]

    def get_threshold(self, case: Case) -> float:
        """Return the probability above which the LLM's own verdict on `case` is attack."""
        return self.context_threshold if case.is_context_in_prompt else self.threshold

    def run_startup_check(self) -> None:
        """Raise FlowsieveError unless the backend enforces the grammar and supports the probability source."""
        (case,) = self._case_builder.build_cases(self._case_builder.precedent_index.table.head(1))
        question = self.prompt_builder.build_question(case)
        try:
            self._predict_by_generation(question)
            if self.options.probability_source == "logits":
                self._predict_from_logits(question)
        except LlmError as error:
            advice = "; try --probability written" if "probabilities" in error.detail else ""
            raise FlowsieveError(f"{self.llm.name} failed the startup check: {error.detail}{advice}") from error

    def classify_case(self, case: Case) -> LlmPrediction:
        """Return the prediction for `case`, from the cache if possible.

        Raises:
            LlmError: The call for the verdict failed. A failed call for the note only sets `note_error`.
        """
        question = self.prompt_builder.build_question(case)
        own_future: Future[LlmPrediction] = Future()
        with self._cache_lock:
            if cached_prediction := self._cache.get(question):
                return cached_prediction
            future = self._pending_predictions.setdefault(question, own_future)
        if future is not own_future:
            return future.result()
        try:
            prediction = self._request_prediction(question, case)
        except BaseException as error:
            future.set_exception(error)
            raise
        else:
            cached_prediction = replace(prediction, seconds=0, is_cached=True)
            if not prediction.note_error:
                with self._cache_lock:
                    self._cache[question] = cached_prediction
            future.set_result(cached_prediction)
            return prediction
        finally:
            with self._cache_lock:
                del self._pending_predictions[question]

    def classify_cases(self, cases: Mapping[int, Case], progress_label: str) -> Iterator[tuple[int, LlmPrediction]]:
        """Yield `(key, prediction)` for each of `cases` as it completes, skipping failed calls.

        The calls fill the LLM's slots. They start in the order of their questions, which maximizes the prompt prefix
        that the backend can reuse. On a terminal, a progress bar shows `progress_label`.

        Raises:
            FlowsieveError: Several consecutive calls failed.
        """
        from rich.console import Console  # the service does not need it
        from rich.progress import track

        keys = sorted(cases, key=lambda key: self.prompt_builder.build_question(cases[key]))
        results = call_concurrently(self.llm, lambda key: self.classify_case(cases[key]), keys)
        console = Console(stderr=True)
        for key, prediction in track(
            results, progress_label, len(keys), console=console, transient=True, disable=not console.is_terminal
        ):
            if prediction is not None:
                yield key, prediction

    def _request_prediction(self, question: str, case: Case) -> LlmPrediction:
        start_time = read_call_clock()
        if self.options.probability_source == "logits":
            prediction = self._predict_from_logits(question)
        else:
            prediction = self._predict_by_generation(question)
        if self.options.with_notes:
            prediction = self._add_note(prediction, case)
        return replace(prediction, seconds=read_call_clock() - start_time)

    def _predict_from_logits(self, question: str) -> LlmPrediction:
        messages = self.prompt_builder.build_messages(question)
        attack_probability, _ = self.llm.score_choices(messages, _VERDICTS, _REPLY_PREFIX)
        return LlmPrediction(float(attack_probability))

    def _predict_by_generation(self, question: str) -> LlmPrediction:
        messages = self.prompt_builder.build_messages(question)
        reply = self.llm.generate(messages, REPLY_SCHEMA, max_tokens=MAX_REPLY_TOKENS)
        match reply.value:
            case {"prediction": "attack" | "benign" as verdict, "p_attack": int() | float() as probability}:
                if 0 <= probability <= 1:
                    return LlmPrediction(float(probability), generated_verdict=verdict)
        raise LlmError("invalid", "the reply does not match the grammar", reply.text)

    def _add_note(self, prediction: LlmPrediction, case: Case) -> LlmPrediction:
        is_attack = prediction.probability > self.get_threshold(case)
        try:
            note = generate_note(self.llm, self.options.templates.note, self._case_builder, case, is_attack)
        except LlmError as error:
            return replace(prediction, note_error=error)
        return replace(prediction, note=note)
