"""Reading a file of JSON lines as blocks of whole lines, in valid UTF-8 and with Unix line endings."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from flowsieve.common import InputError
from flowsieve.flows import MAX_LINE_BYTES
from flowsieve.flows.sources import READ_ERRORS, ChainedReader, Source, open_decompressed

_BYTE_ORDER_MARK = "\ufeff"
_LEADING_BYTE_ORDER_MARKS = re.compile(f"^{_BYTE_ORDER_MARK}+", re.MULTILINE)
_BLOCK_LENGTH = MAX_LINE_BYTES // 2
"""The number of characters that are read at once. Their records fit in the CPU's cache."""
_NEWLINE, _OPEN_BRACE, _CLOSE_BRACE = b"\n{}"


def read_line_blocks(source: Source) -> Iterator[bytes]:
    """Yield the blocks of `source`, with each line truncated to MAX_LINE_BYTES characters, or raise InputError."""
    try:
        with source.open_file() as file:
            yield from _read_file_blocks(open_decompressed(file))
    except READ_ERRORS as error:
        raise InputError(f"Cannot read {source}: {getattr(error, 'strerror', None) or error}") from None


def split_lines(block: bytes) -> list[bytes]:
    """Return the lines of `block`, with their newlines."""
    return io.BytesIO(block).readlines()


def find_lines(block: bytes, substrings: Iterable[bytes]) -> list[bytes]:
    """Return those of `split_lines(block)` in which one of the non-empty `substrings` starts."""
    spans = set()
    for substring in substrings:
        end = 0
        while (offset := block.find(substring, end)) >= 0:
            end = block.find(b"\n", offset) + 1 or len(block)
            spans.add((block.rfind(b"\n", 0, offset) + 1, end))
    return [block[start:end] for start, end in sorted(spans)]


def count_object_lines(block: bytes) -> int | None:
    """Return the number of lines in `block` if each starts with `{` and ends with `}` and a newline, or else None.

    No JSON value can span two such lines.
    """
    if not block.startswith(b"{") or not block.endswith(b"\n"):
        return None
    data = np.frombuffer(block, np.uint8)
    newlines = (data == _NEWLINE).nonzero()[0]
    has_braces = (data[newlines - 1] == _CLOSE_BRACE).all() and (data[newlines[:-1] + 1] == _OPEN_BRACE).all()
    return len(newlines) if has_braces else None


def _read_file_blocks(file: Any) -> Iterator[bytes]:
    """Yield the blocks of the binary `file`. They need no conversion while they are ASCII without carriage returns."""
    encoding = json.detect_encoding(file.peek(4))
    while encoding == "utf-8":
        if not (block := file.read(_BLOCK_LENGTH)):
            return
        if partial_length := len(block) - block.rfind(b"\n") - 1:
            block += file.readline(MAX_LINE_BYTES - partial_length)
        if not block.endswith(b"\n") or not block.isascii() or b"\r" in block:
            file = io.BufferedReader(ChainedReader(block, file))
            break
        yield block
    yield from _convert_text_blocks(io.TextIOWrapper(file, encoding, errors="replace"))


def _convert_text_blocks(text_file: io.TextIOWrapper) -> Iterator[bytes]:
    while block := text_file.read(_BLOCK_LENGTH):
        if partial_length := len(block) - block.rfind("\n") - 1:
            block += (line_end := text_file.readline(MAX_LINE_BYTES - partial_length))
            while line_end and not line_end.endswith("\n"):
                line_end = text_file.readline(MAX_LINE_BYTES)
        if _BYTE_ORDER_MARK in block:  # each of several concatenated files may start with one
            block = _LEADING_BYTE_ORDER_MARKS.sub("", block)
        yield block.encode()
