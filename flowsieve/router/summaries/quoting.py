"""How addresses, names and other text from outside appear in a summary and in a prompt."""

import json
from collections import Counter

from flowsieve.alerts import Interval
from flowsieve.common import iterate_domain_suffixes
from flowsieve.router.summaries.mentions import MentionKind, find_mentions, replace_mentions

_MAX_PROMPT_NAME_LENGTH = 80
"""Longer than any label with its parent domain is likely to be, and a third of the longest name."""


class Quoter:
    """Writes values for an analyst: addresses and names as they are."""

    def quote_address(self, address: str) -> str:
        return address

    def quote_name(self, name: str) -> str:
        return name

    def quote_text(self, text: str) -> str:
        return f'"{text}"'


class PromptQuoter(Quoter):
    """Writes values for an LLM: names and text as JSON strings, and of a long name only its last labels."""

    def quote_name(self, name: str) -> str:
        suffixes = iterate_domain_suffixes(name)
        return json.dumps(next((suffix for suffix in suffixes if len(suffix) <= _MAX_PROMPT_NAME_LENGTH), ""))

    def quote_text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)


class MaskingQuoter(PromptQuoter):
    """Writes values for an LLM on another machine: each address, network and name as a placeholder like `ADDRESS_1`.

    Use one instance for one prompt. Within it, the spellings of one value have the same placeholder.
    """

    def __init__(self) -> None:
        self._placeholders: dict[Interval | str, str] = {}
        self._counts_by_kind: Counter[MentionKind] = Counter()

    def quote_address(self, address: str) -> str:
        mention = next(find_mentions(address), None)
        return self._assign_placeholder("address", mention.value if mention else address)

    def quote_name(self, name: str) -> str:
        return self._assign_placeholder("name", name.lower())

    def quote_text(self, text: str) -> str:
        masked_text = replace_mentions(text, lambda mention: self._assign_placeholder(mention.kind, mention.value))
        return super().quote_text(masked_text)

    def _assign_placeholder(self, kind: MentionKind, value: Interval | str) -> str:
        if value not in self._placeholders:
            self._counts_by_kind[kind] += 1
            self._placeholders[value] = f"{kind.upper()}_{self._counts_by_kind[kind]}"
        return self._placeholders[value]
