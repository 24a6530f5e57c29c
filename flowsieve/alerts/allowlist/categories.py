"""Finding the categories in an allow-list that a process cannot produce."""

from collections.abc import Collection

from flowsieve.flows.mapping import normalize_label
from flowsieve.records import FINDING_CATEGORIES

_MIN_TYPO_LENGTH = 4
"""Shorter names differ by one letter on purpose, as DoS and DDoS do."""


class CategoryChecker:
    """Knows the behavior categories and `attack_classes`, those of the model in use."""

    def __init__(self, attack_classes: Collection[str]) -> None:
        self.names = [*attack_classes, *FINDING_CATEGORIES]
        self._names_by_key = {normalize_label(name): name for name in self.names}

    def is_known(self, category: str) -> bool:
        """`category` is normalized, here and below."""
        return category in self._names_by_key

    def find_intended_name(self, category: str) -> str | None:
        """Return the name that the unknown `category` misspells. If None, it may be another model's class."""
        return next((name for key, name in self._names_by_key.items() if _is_typo(category, key)), None)


def _is_typo(text: str, name: str) -> bool:
    """Return whether one letter was added, omitted, replaced, or swapped with the next."""
    if len(name) < _MIN_TYPO_LENGTH or abs(len(text) - len(name)) > 1:
        return False
    index = next((index for index, pair in enumerate(zip(text, name, strict=False)) if pair[0] != pair[1]), None)
    if index is None:
        return True
    text, name = text[index:], name[index:]
    return name in (text[1:], name[0] + text, name[0] + text[1:], text[1::-1] + text[2:])
