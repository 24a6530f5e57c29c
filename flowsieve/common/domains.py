"""Domain names as users and feeds write them, converted to the form in which they appear in traffic."""

import re
from collections.abc import Iterator

import idna

MAX_DOMAIN_LENGTH = 253
DOMAIN_PATTERN = r"(?:[a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z][a-z0-9-]{1,62}"
"""A lower-case ASCII name. Its last label starts with a letter, which no IPv4 address does."""
MISTYPED_ADDRESS_PATTERN = r"\d+\.\d+\.\d+\.[^.]*"
"""Text such as `10.0.0.xx`, which is more likely an address than a name."""
_WILDCARD_PATTERN = r"^\*?\."

_MAX_INPUT_LENGTH = 4 * MAX_DOMAIN_LENGTH


def parse_domain(text: str) -> str | None:
    """Return `text` in lower case and Punycode, without a leading `*.` or `.` and without a trailing dot.

    Returns None unless `text` is a domain name. A single label needs the leading `*.` or `.`, as in `*.internal`,
    because any word would otherwise be a name.
    """
    try:
        ascii_text = text.lower() if text.isascii() else _encode_idna(text[:_MAX_INPUT_LENGTH])
    except UnicodeError:
        return None
    ascii_text = ascii_text.removesuffix(".")
    domain = re.sub(_WILDCARD_PATTERN, "", ascii_text)
    is_valid = (
        "." in ascii_text
        and len(domain) <= MAX_DOMAIN_LENGTH
        and re.fullmatch(DOMAIN_PATTERN, domain)
        and not re.fullmatch(MISTYPED_ADDRESS_PATTERN, domain)
    )
    return domain if is_valid else None


def iterate_domain_suffixes(name: str) -> Iterator[str]:
    """Yield `name` and then each of its parent domains: `a.example.com`, `example.com`, `com`."""
    while name:
        yield name
        name = name.partition(".")[2]


def _encode_idna(text: str) -> str:
    """Apply the UTS 46 mapping that browsers use. `idna.encode` would also refuse wildcards, underscores and emoji."""
    labels = idna.uts46_remap(text, std3_rules=False).split(".")
    return ".".join(label if label.isascii() else f"xn--{label.encode('punycode').decode()}" for label in labels)
