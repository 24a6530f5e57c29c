"""An LLM whose calls end when the training clock expires, at its deadline or on Ctrl-C."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

from flowsieve.llm import ChatMessage, JsonSchema, Llm, LlmError, Reply, open_llm
from flowsieve.trainer.clock import TrainingClock

_MIN_TIMEOUT_SECONDS = 0.1
_POLL_INTERVAL_SECONDS = 0.05


class TrainingLlm:
    """Limits the calls to `llm` by `clock`. On a CPU, one call can take minutes."""

    def __init__(self, llm: Llm, clock: TrainingClock) -> None:
        self.name = llm.name
        self._llm = llm
        self._clock = clock
        self._has_timed_out = False

    @property
    def is_available(self) -> bool:
        """False once the clock has expired or a call has timed out, after which further calls would only add delay."""
        return not (self._clock.is_expired or self._has_timed_out)

    def generate_reply(
        self,
        messages: Sequence[ChatMessage],
        schema: JsonSchema | None,
        max_tokens: int,
        seed: int,
        temperature: float = 0.0,
    ) -> Reply:
        """Call `Llm.generate`. If the clock expires first, close the LLM and raise LlmError."""
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(
                self._llm.generate, messages, schema, max_tokens=max_tokens, temperature=temperature, seed=seed
            )
            try:
                while not wait([future], _POLL_INTERVAL_SECONDS).done:
                    if self._clock.interrupt_event.is_set():
                        raise LlmError("timeout", "no answer before Ctrl-C")
                    if self._clock.is_expired:
                        raise LlmError("timeout", "no answer within the LLM's share of --time-budget")
                return future.result()
            except LlmError as error:
                self._has_timed_out |= error.cause == "timeout"
                raise
            finally:
                if not future.done():
                    self._llm.close()


@contextmanager
def open_training_llm(
    spec: str, clock: TrainingClock, time_fraction: float, timeout_seconds: float
) -> Iterator[TrainingLlm]:
    """Open the LLM that `spec` names.

    Args:
        time_fraction: The fraction of the time that remains on `clock` that all calls together may take.
        timeout_seconds: The limit for each call.
    """
    clock = clock.allocate_fraction(time_fraction)
    timeout_seconds = max(min(timeout_seconds, clock.remaining_seconds), _MIN_TIMEOUT_SECONDS)
    with open_llm(spec, timeout=timeout_seconds) as llm:
        yield TrainingLlm(llm, clock)
