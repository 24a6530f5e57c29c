"""Recognizing a reply that has degenerated into a loop, which a small model continues until its token limit."""

_MIN_LOOP_LENGTH = 400
_MIN_REPEAT_COUNT = 3
_MAX_PERIOD = 1000


def ends_in_loop(text: str) -> bool:
    """Return whether at least the last _MIN_LOOP_LENGTH characters of `text` are copies of one passage."""
    for period in range(1, _MAX_PERIOD + 1):
        length = max(_MIN_REPEAT_COUNT * period, _MIN_LOOP_LENGTH)
        if length > len(text):
            break
        if text.endswith(text[-length:-period]):
            return True
    return False
