import pytest

from flowsieve.llm.template_cache import TemplateCache
from tests.support import FakeClock

CONTENTS = ["one", "three", "seventeen", " padded ", "a\nb", "", "two"]


@pytest.mark.parametrize(
    ("format_content", "expected_render_count"),
    [(str.strip, 4), (str.upper, 7), (lambda content: f"{len(content)}:{content}", 7)],
)
def test_cache_returns_what_the_template_renders(format_content, expected_render_count):
    rendered_messages = []

    def render_template(messages):
        return "".join(f"<{message['role']}>{format_content(message['content'])}</>" for message in messages)

    clock = FakeClock()
    cache = TemplateCache(lambda messages: rendered_messages.append(messages) or render_template(messages), clock)
    for example in "1", "2":
        rendered_messages.clear()
        for content in CONTENTS:
            messages = [{"role": "assistant", "content": example}, {"role": "user", "content": content}]
            assert cache.render_prompt(messages) == render_template(messages)
        assert len(rendered_messages) == expected_render_count
    clock.advance_time(61)
    cache.render_prompt(messages)
    assert len(rendered_messages) == expected_render_count + 1
