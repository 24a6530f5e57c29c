"""Making untrusted text inert in chat services, Markdown, HTML and e-mail headers.

Services disagree on how to escape a character, and several cannot escape at all or create links from plain text. So
the characters that have a meaning in any of them are replaced, and domain names are defanged as `example[.]com`.
"""

import ipaddress
import re
import unicodedata

ELLIPSIS = "…"

_REPLACEMENTS = str.maketrans(
    {
        "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
        ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
        "*": "\N{ASTERISK OPERATOR}",
        "~": "\N{TILDE OPERATOR}",
        "|": "\N{BROKEN BAR}",
        "\\": "\N{SET MINUS}",
        "#": "\N{MUSIC SHARP SIGN}",
        "$": "\N{FULLWIDTH DOLLAR SIGN}",
        "@": "(at)",
        "`": "'",
        "\N{IDEOGRAPHIC FULL STOP}": ".",  # it separates labels too (RFC 3490, section 3.1)
        **dict.fromkeys("[{", "("),
        **dict.fromkeys("]}", ")"),
    }
)
_CONTEXTUAL_REPLACEMENTS = (
    (re.compile(r"(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"), "\N{FULLWIDTH LOW LINE}"),  # emphasis, but not `src_bytes`
    (re.compile(r"&(?=\w+;)"), "\N{FULLWIDTH AMPERSAND}"),  # a character reference
    (re.compile(r"=(?=\?)"), "= "),  # an encoded word in an e-mail header (RFC 2047)
    (re.compile(r"(?<![\w:/])/"), "\N{DIVISION SLASH}"),  # a bot command, or a link without a scheme
)
_ENCLOSING_PUNCTUATION = "()'\",;."
_NUMERIC_LITERAL = re.compile(r"[0-9.]+(:[0-9]+)*(/[0-9]+)?")
"""A number, a time, or an IPv4 address with an optional port or prefix length."""
_IPV6_CHARACTERS = re.compile(r"[0-9a-fA-F:.]+(/[0-9]+)?")
_LINK_PATTERN = re.compile(r"\.[^\W\d]|www\.|\.\d+[/:?]", re.IGNORECASE)
"""Part of a domain name, or of an IPv4 address that is followed by a path."""
_INNER_DOT = re.compile(r"\.(?=[\w-])")
_INNER_COLON = re.compile(r":(?=[\w/+-])")
"""The colon of a URL scheme or of an emoji's name."""


def sanitize_text(text: str, max_length: int) -> str:
    """Return the first `max_length` characters of `text` as one line without markup, mentions or links.

    The caller must start the line with text of its own, because `-` and `1.` start a list only there.
    """
    normalized_text = unicodedata.normalize("NFKC", text[: max_length + 1])
    if len(text) > max_length or len(normalized_text) > max_length:
        normalized_text = normalized_text[:max_length] + ELLIPSIS
    words = ("".join(map(_replace_unprintable, word)) for word in normalized_text.split())
    return " ".join(_sanitize_word(word.translate(_REPLACEMENTS)) for word in words)


def _replace_unprintable(character: str) -> str:
    return character if character.isprintable() else "\N{REPLACEMENT CHARACTER}"


def _sanitize_word(word: str) -> str:
    if _is_literal(word.strip(_ENCLOSING_PUNCTUATION)):
        return word
    if _LINK_PATTERN.search(word):
        word = _INNER_DOT.sub("[.]", word)
    for pattern, replacement in _CONTEXTUAL_REPLACEMENTS:
        word = pattern.sub(replacement, word)
    return _INNER_COLON.sub("[:]", word)


def _is_literal(word: str) -> bool:
    """Return whether `word` is a number, a time, an address or a network, which an analyst may want to copy."""
    if _NUMERIC_LITERAL.fullmatch(word):
        return True
    if not _IPV6_CHARACTERS.fullmatch(word):
        return False
    try:
        ipaddress.IPv6Network(word.removesuffix(":") if not word.endswith("::") else word, strict=False)
    except ValueError:
        return False
    return True
