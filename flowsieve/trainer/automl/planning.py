"""Policy generation, the first stage of Algorithm 1. The source is a file, an LLM or the deterministic default."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from flowsieve.common import InputError
from flowsieve.flows.mapping import redact_identifiers
from flowsieve.llm import LlmError
from flowsieve.trainer.automl.policy import (
    BALANCING_METHODS,
    FORMAT_VERSION,
    SEARCH_BOUNDS,
    Policy,
    build_default_policy,
    build_policy_schema,
    get_control_bounds,
    validate_policy,
)
from flowsieve.trainer.balancing import compute_imbalance_ratio
from flowsieve.trainer.clock import TrainingClock
from flowsieve.trainer.rows import TrainingRows
from flowsieve.trainer.settings import TrainingSettings
from flowsieve.trainer.training_llm import open_training_llm

log = logging.getLogger(__name__)

POLICY_FILE = "policy.json"

_POLICY_KEYS = frozenset(field.name for field in fields(Policy))
_MAX_POLICY_BYTES = 1 << 20
_LLM_TIMEOUT_SECONDS = 300.0
_LLM_TIME_FRACTION = 0.3
_MAX_REPLY_TOKENS = 600


@dataclass(frozen=True)
class PolicyRecord:
    """A validated policy and its provenance. The field names are keys of POLICY_FILE."""

    policy: Policy
    origin: str
    """A sentence that names the policy's source."""
    corrections: Sequence[str] = ()
    prompt: str | None = None
    reply: str | None = None
    is_applied: bool | None = None
    """Whether the trained model comes from a search within `policy`. None before training."""

    def to_json(self) -> str:
        """Return the content of POLICY_FILE."""
        origin = redact_identifiers(self.origin)  # an LLM's error message names its server
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self), "origin": origin}, indent=2)


def resolve_policy(rows: TrainingRows, settings: TrainingSettings, clock: TrainingClock) -> PolicyRecord:
    """Return the policy for `rows` from `settings.policy`, from `settings.llm`, or else the default.

    The LLM gets a fraction of the time that remains on `clock`. Corrections are logged.
    """
    feature_count = len(rows.features)
    if settings.policy:
        policy, corrections = validate_policy(_read_policy_file(settings.policy), feature_count)
        record = PolicyRecord(policy, f"The policy came from the file {settings.policy.name}.", corrections)
    elif settings.llm:
        record = _request_policy(settings.llm, rows, settings.seed, clock)
    else:
        record = PolicyRecord(build_default_policy(feature_count), "No LLM was given, so the deterministic policy ran.")
    for correction in record.corrections:
        log.warning("Policy: %s", correction)
    return record


def _build_dataset_profile(rows: TrainingRows) -> dict[str, Any]:
    """Return the paper's dataset profile, which is all that the LLM receives: no value, column name or class name."""
    class_counts = rows.class_counts
    attack_counts = [int(count) for index, count in enumerate(class_counts) if index != rows.benign_index]
    return {
        "rows": len(rows),
        "features": len(rows.features),
        "numeric_features": len(rows.features) - rows.categorical_feature_count,
        "categorical_features": rows.categorical_feature_count,
        "benign_rows": int(class_counts[rows.benign_index]),
        "rows_of_each_attack_class": sorted(attack_counts, reverse=True),
        "largest_class_over_smallest": round(compute_imbalance_ratio(class_counts), 1),
    }


def _build_prompt(rows: TrainingRows) -> str:
    """Return the prompt. It gives each default, because a small model otherwise copies the lower bounds."""
    default_policy = build_default_policy(len(rows.features))
    return "\n".join(
        [
            "Plan a short search for a LightGBM network intrusion detector. Aim for a high weighted F1 on unseen "
            "traffic, without losing the rare classes. Answer with one JSON object.",
            f"\nThe training data: {json.dumps(_build_dataset_profile(rows))}",
            f'\n"balancing" (default {default_policy.balancing}) is one of:',
            *(f"- {name}: {description}" for name, description in BALANCING_METHODS.items()),
            "\nThen a number for each of:",
            *(
                f"- {name} (default {getattr(default_policy, name)}, allowed {bounds.low} to {bounds.high}): "
                f"{bounds.description}"
                for name, bounds in get_control_bounds(len(rows.features)).items()
            ),
            '\nThen "ranges", with the [lowest, highest] value to search for each of:',
            *(
                f"- {name} (within {bounds.low} to {bounds.high}): {bounds.description}"
                for name, bounds in SEARCH_BOUNDS.items()
            ),
        ]
    )


def _request_policy(llm_spec: str, rows: TrainingRows, seed: int, clock: TrainingClock) -> PolicyRecord:
    """Return the LLM's validated policy, or the default policy if the request fails or the reply is not a policy."""
    feature_count = len(rows.features)
    prompt = _build_prompt(rows)

    def build_fallback_record(cause: str, reply_text: str) -> PolicyRecord:
        origin = f"The LLM gave no usable policy ({cause}), so the deterministic policy ran."
        return PolicyRecord(build_default_policy(feature_count), origin, prompt=prompt, reply=reply_text)

    log.info("Asking the LLM for a policy")
    try:
        with open_training_llm(llm_spec, clock, _LLM_TIME_FRACTION, _LLM_TIMEOUT_SECONDS) as llm:
            messages = [{"role": "user", "content": prompt}]
            reply = llm.generate_reply(messages, build_policy_schema(feature_count), _MAX_REPLY_TOKENS, seed)
    except LlmError as error:
        return build_fallback_record(str(error), error.text)
    if not isinstance(reply.value, dict) or _POLICY_KEYS.isdisjoint(reply.value):
        return build_fallback_record("its reply names no setting", reply.text)
    policy, corrections = validate_policy(reply.value, feature_count)
    origin = f"The LLM {llm.name} proposed the policy in {reply.seconds:.1f} s. Corrections needed: {len(corrections)}."
    return PolicyRecord(policy, origin, corrections, prompt, reply.text)


def _read_policy_file(path: Path) -> dict[str, Any]:
    """Return the unvalidated policy at `path`, which holds either a `PolicyRecord` or a bare policy as JSON."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_POLICY_BYTES + 1)
        if len(content) > _MAX_POLICY_BYTES:
            raise InputError(f"The policy file {path} exceeds the limit of 1 MB")
        document = json.loads(content)
    except OSError as error:
        raise InputError(f"Cannot read the policy file {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"The policy file {path} is not JSON: {error}") from error
    if isinstance(document, dict) and document.pop("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(
            f"The policy file {path} does not have format_version {FORMAT_VERSION}; correct the file, "
            "or upgrade flowsieve"
        )
    proposal = document.get("policy", document) if isinstance(document, dict) else None
    if not isinstance(proposal, dict) or _POLICY_KEYS.isdisjoint(proposal):
        raise InputError(f"{path} holds no policy; `flowsieve train --plan-only` prints a template")
    return proposal
