"""The signatures of binary files that no parser reads, each with the way to convert it."""

import re

_HINTS_BY_SIGNATURE = {
    rb"\x0c\xa5[\x01-\x03]\x00|\xa5\x0c\x00[\x01-\x03]": "in nfdump's binary format; run `nfdump -r FILE -o json`",
    rb"[\x80-\x8f].{7}\xe5(\x61\x7a|\x71\x2d|\x71\x50)\xcb": (
        "in Argus's binary format; run `ra -r FILE -c ,` with the fields in docs/sensors.md"
    ),
    rb"\x00\x0a.{14}\x00[\x02\x03]": "raw IPFIX; collect it with nfcapd or GoFlow2, and pass their JSON output",
    rb"\xde\xad\xbe\xef": "in SiLK's binary format; run `rwcut --delimited=, FILE`, and write a mapping for that",
    rb"snoop\x00{3}|GMBU\x00": "a capture in a format other than pcap; run `editcap FILE capture.pcapng`",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive; run `7z x FILE`, and pass the directory",
    rb"Rar!\x1a\x07": "a RAR archive; run `unrar x FILE`, and pass the directory",
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": "compressed with LZ4; pipe `lz4 -dc FILE` to `-`",
    rb"\x1f\x9d": "compressed with compress; pipe `zcat FILE` to `-`",
    # Other archives are expanded before they reach a parser.
    rb"PK\x03\x04|.{257}ustar(\x00|  \x00)": (
        "an archive, which cannot be followed, or read from one of several named pipes; pass it as an ordinary file"
    ),
}
_HINTS = [(re.compile(signature, re.DOTALL), hint) for signature, hint in _HINTS_BY_SIGNATURE.items()]


def describe_binary_format(head: bytes) -> str | None:
    """Return an error message with a remedy if `head`, the start of a file, has a known signature."""
    return next((f"the file is {hint}" for signature, hint in _HINTS if signature.match(head)), None)
