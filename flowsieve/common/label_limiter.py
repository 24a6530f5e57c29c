"""A bound on the cardinality of a metric label whose values come from traffic."""

OVERFLOW_LABEL = "other"
_MAX_LABEL_LENGTH = 100


class LabelLimiter:
    """Admits the first `max_values` distinct values of one label."""

    def __init__(self, max_values: int) -> None:
        self._max_values = max_values
        self._admitted_values: set[str] = set()

    def limit_value(self, value: str) -> str:
        """Return `value` truncated to 100 characters, or `OVERFLOW_LABEL` if it is new and the limit is reached."""
        value = value[:_MAX_LABEL_LENGTH]
        if len(self._admitted_values) < self._max_values:
            self._admitted_values.add(value)
        return value if value in self._admitted_values else OVERFLOW_LABEL
