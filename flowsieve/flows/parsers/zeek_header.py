"""The `#` directives of a Zeek log, as Zeek writes them and as editors, terminals and labelling tools leave them."""

import re
from dataclasses import dataclass, field

from flowsieve.common import InputError

DEFAULT_MARKERS = {"unset_field": "-", "empty_field": "(empty)", "set_separator": ","}

_HEADER_START = re.compile(rb"^[ \t]*#(?:separator[ \t]+(?:\\\w+|\S)?[ \t]*$|fields(?:\t| +ts\b))", re.MULTILINE)
_HEADER_SEARCH_BYTES = 1 << 14
_DIRECTIVE = re.compile(r"#(separator|set_separator|empty_field|unset_field|path|fields|types)(?:\W(.*))?", re.DOTALL)
_CONTAINER_TYPES = ("set[", "vector[", "table[")


def has_zeek_header(head: bytes) -> bool:
    """Return whether a `#separator` or `#fields` line is near the start of `head`."""
    return b"#" in head[:_HEADER_SEARCH_BYTES] and bool(_HEADER_START.search(head, 0, _HEADER_SEARCH_BYTES))


def unescape_zeek(text: str) -> str:
    """Decode hexadecimal escapes and doubled backslashes."""
    return re.sub(r"\\(?:x([0-9a-fA-F]{2})|\\)", lambda match: chr(int(match[1], 16)) if match[1] else "\\", text)


@dataclass
class ZeekHeader:
    """The directives that apply to the next row."""

    delimiter: str = "\t"
    markers: dict[str, str] = field(default_factory=DEFAULT_MARKERS.copy)
    log_name: str = ""
    """The value of `#path`."""
    fields_line: str = ""
    _types_line: str = ""

    def apply_directive(self, line: str, line_number: int) -> bool:
        """Update the header from `line`; return whether that is a directive which matters, rather than a comment."""
        if not (match := _DIRECTIVE.fullmatch(line)):
            return False
        name, value = match[1], (match[2] or "").strip(" \t")
        if name == "separator":
            self.delimiter = _parse_separator(value, line_number)
            self.markers = DEFAULT_MARKERS.copy()
            self.log_name = self._types_line = ""
        elif name == "path":
            self.log_name = value
        elif name == "fields":
            self.fields_line = line
        elif name == "types":
            self._types_line = line
        else:
            self.markers[name] = unescape_zeek(value) or (" " if name == "set_separator" else "")
        return True

    def list_names(self, row: str = "") -> list[str]:
        """Return the column names. `row` is the log's first.

        One space separates `tunnel_parents label` if `row` has that many cells, but never a name such as `attack type`.
        """
        names = self._split_line(self.fields_line, min_spaces=2)[1:]
        words = self._split_line(self.fields_line, min_spaces=1)[1:]
        are_joined = all("_" in name.partition(" ")[0] for name in names if " " in name)
        if self.delimiter not in self.fields_line or (are_joined and len(self._split_line(row, 1)) == len(words)):
            return words
        return names

    def list_container_indices(self) -> list[int]:
        """Return the indices of the columns that hold sets or vectors."""
        types = self._split_line(self._types_line, min_spaces=1)[1:]
        return [index for index, type_name in enumerate(types) if type_name.startswith(_CONTAINER_TYPES)]

    def encode_columns(self) -> bytes:
        """Return the lines that name the columns. Fingerprints cover them."""
        return f"#separator \\x{ord(self.delimiter):02x}\n{self.fields_line}".encode()

    def encode(self) -> bytes:
        """Return the lines from which `apply_directive` restores this header. The last is `#fields`."""
        separator_line, fields_line = self.encode_columns().decode().split("\n")
        values = {name: value for name, value in self.markers.items() if value != DEFAULT_MARKERS[name]}
        lines = [self._types_line] if "set_separator" in values and self._types_line else []
        if self.log_name:
            values["path"] = self.log_name
        lines += [f"#{name}{self.delimiter}{value}" for name, value in values.items()]
        return "\n".join([separator_line, *lines, fields_line]).encode()

    def _split_line(self, line: str, min_spaces: int) -> list[str]:
        line = re.sub("  +", "  ", line.strip())  # keeps the search linear
        return re.split(rf" *(?:{re.escape(self.delimiter)} *)+| {{{min_spaces},}}", line)


def _parse_separator(value: str, line_number: int) -> str:
    """An empty `value` was a literal tab or space. A row whose cells are separated by spaces is read in either case."""
    delimiter = "\t" if value in ("", "\\t", "\\x20") else unescape_zeek(value)
    if len(delimiter.encode()) != 1 or delimiter == "\n":
        raise InputError(f"the #separator on line {line_number} is not one character")
    return delimiter
