"""Rendering a message as text, Markdown or HTML, within a length limit."""

import html
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from flowsieve.incidents.sinks.notifications.messages import Message
from flowsieve.incidents.sinks.notifications.sanitizing import ELLIPSIS

_LINK_LABEL = "Open in the console"
_LINE_SEPARATORS = {"text": "\n", "markdown": "\n\n", "html": "<br>\n"}
"""Markdown joins lines that only one line break separates."""
_IPV4_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b")


def render_body(message: Message, body_format: str, is_short_enough: Callable[[str], bool]) -> str:
    """Return the body of `message` in `body_format`, which is `text`, `markdown` or `html`.

    If `is_short_enough` refuses the body, the message's compact form is used, and words are removed from its end. The
    link or the command is removed only if it is too long by itself.
    """
    words = re.findall(r"\s?\S+", "\n".join(message.lines))

    def render_words(removed_count: int, footer: Sequence[str]) -> str:
        text = "".join(words[: len(words) - removed_count]) + (f" {ELLIPSIS}" if removed_count else "")
        lines = [render_line(line.strip(), body_format) for line in text.split("\n")]
        return _LINE_SEPARATORS[body_format].join([*lines, *footer])

    footer = _render_footer(message, body_format)
    if is_short_enough(full_body := render_words(0, footer)):
        return full_body
    if message.compact_lines:
        compact_message = replace(message, lines=message.compact_lines, compact_lines=())
        return render_body(compact_message, body_format, is_short_enough)
    if not is_short_enough(render_words(len(words), footer)):
        footer = []
    removed_count = bisect_left(range(len(words)), True, key=lambda count: is_short_enough(render_words(count, footer)))
    return render_words(removed_count, footer)


def render_line(sanitized_text: str, body_format: str) -> str:
    """Return `sanitized_text` in `body_format`. In HTML an IPv4 address is code, since Telegram would link it."""
    if body_format != "html":
        return sanitized_text
    return _IPV4_ADDRESS.sub(r"<code>\g<0></code>", html.escape(sanitized_text, quote=False))


def _render_footer(message: Message, body_format: str) -> list[str]:
    if message.link:
        templates = {"text": "{}", "markdown": f"[{_LINK_LABEL}]({{}})", "html": f'<a href="{{}}">{_LINK_LABEL}</a>'}
        value = message.link
    elif message.command:
        templates = {"text": "Details: {}", "markdown": "Details: `{}`", "html": "Details: <code>{}</code>"}
        value = message.command
    else:
        return []
    return [templates[body_format].format(html.escape(value) if body_format == "html" else value)]
