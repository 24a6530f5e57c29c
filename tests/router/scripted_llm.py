"""A test double for the LLM."""

import json
import threading

from flowsieve.llm import Llm, LlmError
from flowsieve.llm.base import Completion
from tests.llm.mock_server import build_first_value


class ScriptedLlm(Llm):
    """Does what a real model cannot be made to do on demand: block, fail, or know the label.

    Attributes:
        generated_text: The reply to every `generate` call, or None for the first value that its schema allows.
        get_attack_logit: Maps the last message of a `score_choices` call to the logit of "attack"; "benign" has 0.
        failure_cause: If set, `score_choices` fails with this cause.
        unblocked: While this event is clear, `score_choices` blocks.
        scored_prompts: The last message of each `score_choices` call so far.
    """

    name = fingerprint = "scripted"

    def __init__(self):
        self.generated_text = '{"prediction":"attack","p_attack":0.9}'
        self.get_attack_logit = lambda prompt: 2.0
        self.failure_cause = None
        self.unblocked = threading.Event()
        self.unblocked.set()
        self.scored_prompts = []

    def _generate_completion(self, messages, schema, max_tokens, temperature, seed):
        text = self.generated_text or json.dumps(build_first_value(schema))
        return Completion(text, is_finished=True, prompt_tokens=1, completion_tokens=1)

    def _compute_logits(self, messages, choices, reply_prefix):
        prompt = messages[-1]["content"]
        self.scored_prompts.append(prompt)
        self.unblocked.wait()
        if self.failure_cause:
            raise LlmError(self.failure_cause, "scripted failure")
        return [self.get_attack_logit(prompt), 0]

    def close(self):
        self.unblocked.set()
