"""The child process that runs a GGUF model.

It reads one JSON request per line from standard input and writes one response per line. The first request holds the
arguments of `InferenceEngine`; each later one names a `method` of it and its `arguments`.
"""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import jinja2
import llama_cpp
import numpy as np
from llama_cpp.llama_chat_format import CHATML_CHAT_TEMPLATE, Jinja2ChatFormatter

from flowsieve.llm.base import ChatMessage, Completion, ControlTokenCheck, LlmError, find_first_tokens
from flowsieve.llm.grammar_sampler import GrammarSampler
from flowsieve.llm.prompt_cache import PromptCache
from flowsieve.llm.reasoning import PROBE_MESSAGES, PROBE_TOKENS, TEMPLATE_SWITCHES, detect_prompt_format
from flowsieve.llm.repetition import ends_in_loop
from flowsieve.llm.vocabulary import Vocabulary

_NICE_INCREMENT = 10
_LOOP_CHECK_TOKENS = 16
"""Free text is checked for a loop at this interval. A grammar bounds the reply itself."""


class InferenceEngine:
    """A loaded model, with the key-value caches of recent prompts."""

    def __init__(self, path: str, context_tokens: int, thread_count: int) -> None:
        self._llama = llama_cpp.Llama(
            path,
            n_ctx=context_tokens,
            n_threads=thread_count,
            n_threads_batch=thread_count,
            n_gpu_layers=-1,
            verbose=False,
        )
        self._vocabulary = Vocabulary(self._llama)
        self._control_token_check = ControlTokenCheck(self._vocabulary.tokenize_text)
        self.prompt_cache = PromptCache(self._llama)
        self.context_tokens = min(context_tokens, llama_cpp.llama_model_n_ctx_train(self._llama.model))
        self._template = Jinja2ChatFormatter(
            self._llama.metadata.get("tokenizer.chat_template", CHATML_CHAT_TEMPLATE),
            eos_token=self._vocabulary.decode_tokens([self._llama.token_eos()]),
            bos_token=self._vocabulary.decode_tokens([self._llama.token_bos()]),
        )
        self.prompt_format = detect_prompt_format(
            lambda variables: self._render_template(PROBE_MESSAGES, variables), self._continue_prompt
        )

    def generate_completion(
        self, messages: list[ChatMessage], grammar: str | None, max_tokens: int, temperature: float, seed: int
    ) -> Completion:
        """Implement `Llm.generate`, with the schema already converted to a GBNF `grammar`."""
        prompt = self._build_prompt(messages, "")
        if grammar is None:
            return self._sample_tokens(prompt, None, max_tokens, temperature, seed)
        with closing(GrammarSampler(self._vocabulary, grammar)) as sampler:
            return self._sample_tokens(prompt, sampler, max_tokens, temperature, seed)

    def compute_logits(self, messages: list[ChatMessage], choices: list[str], reply_prefix: str) -> list[float]:
        """Return the logit of each choice's first token after `messages` and `reply_prefix`."""
        choice_tokens = find_first_tokens(reply_prefix, choices, self._vocabulary.tokenize_text)
        return self.prompt_cache.evaluate_tokens(self._build_prompt(messages, reply_prefix))[choice_tokens].tolist()

    def _continue_prompt(self, prompt: str) -> str:
        return self._sample_tokens(self._encode_prompt(prompt), None, PROBE_TOKENS, temperature=0, seed=0).text

    def _sample_tokens(
        self, prompt: list[int], sampler: GrammarSampler | None, max_tokens: int, temperature: float, seed: int
    ) -> Completion:
        rng = np.random.default_rng(seed)
        token_limit = min(max_tokens, self.context_tokens - len(prompt))
        tokens: list[int] = []
        while len(tokens) < token_limit:
            next_tokens = sampler.find_forced_tokens() if sampler else []
            if not next_tokens:
                logits = self.prompt_cache.evaluate_tokens(prompt + tokens)
                if temperature > 0:  # Gumbel-max: the best allowed token after noise is a sample of the allowed tokens
                    logits = logits / temperature + rng.gumbel(size=len(logits))
                next_tokens = [sampler.select_token(logits) if sampler else int(logits.argmax())]
            next_tokens = next_tokens[: token_limit - len(tokens)]
            tokens += next_tokens
            if llama_cpp.llama_vocab_is_eog(self._vocabulary.handle, tokens[-1]):
                return Completion(self._vocabulary.decode_tokens(tokens[:-1]), True, len(prompt), len(tokens) - 1)
            if sampler:
                sampler.accept_tokens(next_tokens)
            elif len(tokens) % _LOOP_CHECK_TOKENS == 0 and ends_in_loop(self._vocabulary.decode_tokens(tokens)):
                break
        return Completion(self._vocabulary.decode_tokens(tokens), False, len(prompt), len(tokens))

    def _build_prompt(self, messages: list[ChatMessage], reply_prefix: str) -> list[int]:
        self._control_token_check.reject_control_tokens(messages)
        text = self._render_template(messages, TEMPLATE_SWITCHES)
        return self._encode_prompt(text + self.prompt_format.suffix + reply_prefix)

    def _render_template(self, messages: Any, variables: Mapping[str, Any]) -> str:
        try:
            return self._template(messages=messages, **variables).prompt
        except (ValueError, jinja2.TemplateError) as error:
            match messages:
                case [{"role": "system", "content": instructions}, {"role": "user", "content": question}, *later]:
                    # Some templates, such as Gemma 2's, have no system role.
                    first_message = {"role": "user", "content": f"{instructions}\n\n{question}"}
                    return self._render_template([first_message, *later], variables)
            raise LlmError("refused", f"the model's chat template: {error}") from error

    def _encode_prompt(self, text: str) -> list[int]:
        tokens = self._vocabulary.tokenize_text(text, parse_control_tokens=True)
        bos_token = self._llama.token_bos()
        if llama_cpp.llama_vocab_get_add_bos(self._vocabulary.handle) and tokens[0] != bos_token:
            tokens.insert(0, bos_token)
        if len(tokens) >= self.context_tokens:
            detail = f"the prompt has {len(tokens)} tokens and the context {self.context_tokens}"
            raise LlmError("context_full", detail)
        return tokens


def main() -> None:
    os.nice(_NICE_INCREMENT)  # before any thread starts, so that all of them yield to a detector on this machine
    response_file = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # output of native code must not be read as a response
    engine = InferenceEngine(**json.loads(sys.stdin.readline()))
    print(json.dumps({"result": [engine.prompt_format, engine.context_tokens]}), file=response_file, flush=True)
    for line in sys.stdin:  # reaches end of file when the parent exits, for any reason
        request = json.loads(line)
        try:
            response = {"result": getattr(engine, request["method"])(*request["arguments"])}
        except LlmError as error:
            response = {"cause": error.cause, "detail": error.detail}
        print(json.dumps(response), file=response_file, flush=True)


if __name__ == "__main__":
    main()
