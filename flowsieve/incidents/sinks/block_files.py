"""The block list's two files: one address per line, and an nftables script.

Comments in the nftables file store what a later run needs to continue the list. Times are in seconds since 1970.
"""

import fcntl
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from flowsieve.alerts import normalize_address
from flowsieve.common import FileVersion, InputError, get_file_version, write_atomically

_BLOCK_COMMENT = re.compile(r"^# block (\S+) (\S+) until (\d{1,12}(?:\.\d+)?) scope (\w*)$", re.MULTILINE)
_MISFIT_COMMENT = re.compile(r"^# misfit (\w+) until (\d{1,12}(?:\.\d+)?)$", re.MULTILINE)
_FALSE_POSITIVE_COMMENT = re.compile(r"^# false_positive (\S+)$", re.MULTILINE)
_LIFT_COMMENT = re.compile(r"^# lifted (\S+) (\S+) until (\d{1,12}\.\d+) scope (\w*) at (\d{1,12}\.\d+)$", re.MULTILINE)
_SET_ELEMENT = re.compile(r"^ +(\S+) timeout (\d{1,12})s", re.MULTILINE)


class Block(NamedTuple):
    """One entry of the block list. Checkpoints store it as an array, so the order of the fields is fixed."""

    id: str
    """The incident's id; ID@EXPIRY_TIME if a new incident has reused it; the address if the incident is unknown."""
    address: str
    expiry_time: float
    scope: str = ""
    """The scope of the fit verdicts that apply to the incident's alerts."""

    @property
    def incident_id(self) -> str:
        return self.id.partition("@")[0]


@dataclass
class BlockListContents:
    blocks: dict[str, Block] = field(default_factory=dict)
    """By `Block.id`."""
    misfit_expiry_times: dict[str, float] = field(default_factory=dict)
    """The expiry time of each scope's misfit verdict."""
    false_positive_ids: frozenset[str] = frozenset()
    """The store's false positives when it was last read. They apply after a restart until it can be read again."""
    unsaved_lifts: dict[Block, float] = field(default_factory=dict)
    """The blocks that the store may still list, each with the time at which it was lifted."""

    def has_same_entries(self, other: "BlockListContents") -> bool:
        """Return whether `other` differs only in expiry times. A flood's source can change within one incident."""
        return (
            self._get_addresses() == other._get_addresses()
            and self.misfit_expiry_times.keys() == other.misfit_expiry_times.keys()
            and self.false_positive_ids == other.false_positive_ids
            and self.unsaved_lifts == other.unsaved_lifts
        )

    def get_expiry_times(self) -> dict[str, float]:
        """Return the latest expiry time of each address."""
        blocks = sorted(self.blocks.values(), key=attrgetter("expiry_time"))
        return {block.address: block.expiry_time for block in blocks}

    def _get_addresses(self) -> dict[str, str]:
        return {block_id: block.address for block_id, block in self.blocks.items()}


class BlockFiles:
    """The plain list at `path` and the `.nft` file beside it. If `path` ends in `.nft`, the plain list ends in `.txt`.

    Raises:
        InputError: `path` is not a file name in a writable directory.
    """

    def __init__(self, path: Path) -> None:
        if not path.name or path.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputError(f"Cannot write a block list at {path}; name a file in a directory that you can write to")
        self._plain_path = path.with_suffix(".txt") if path.suffix == ".nft" else path
        self._nft_path = path.with_suffix(".nft")

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other processes between a read and a write. Writes replace the files, so this locks the directory."""
        descriptor = os.open(self._nft_path.parent, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def get_version(self) -> FileVersion | None:
        """Return the version of the nftables file, or None if it does not exist."""
        return get_file_version(self._nft_path)

    def read_contents(self, default_duration: float) -> BlockListContents:
        """Return the stored list, which is empty if there is no file.

        Without the nftables file, each address of the plain list expires `default_duration` seconds after that list
        was written.
        """
        contents = BlockListContents()
        path = self._nft_path if self._nft_path.exists() else self._plain_path
        try:
            text = path.read_text(errors="replace")
            write_time = path.stat().st_mtime
        except FileNotFoundError:
            return contents
        blocks: list[Block] = []
        if path == self._nft_path:
            for scope, expiry_time in _MISFIT_COMMENT.findall(text):
                contents.misfit_expiry_times[scope] = float(expiry_time)
            for block_id, address, expiry_time, scope in _BLOCK_COMMENT.findall(text):
                blocks.append(Block(block_id, address, float(expiry_time), scope))
            contents.false_positive_ids = frozenset(_FALSE_POSITIVE_COMMENT.findall(text))
            for block_id, address, expiry_time, scope, lift_time in _LIFT_COMMENT.findall(text):
                if address == normalize_address(address):
                    contents.unsaved_lifts[Block(block_id, address, float(expiry_time), scope)] = float(lift_time)
            durations = [(address, float(seconds)) for address, seconds in _SET_ELEMENT.findall(text)]
        else:
            durations = [(line.strip(), default_duration) for line in text.splitlines()]
        attributed_addresses = {block.address for block in blocks}
        blocks += [
            Block(address, address, write_time + duration)
            for address, duration in durations
            if address not in attributed_addresses
        ]
        for block in blocks:
            if address := normalize_address(block.address):
                contents.blocks[block.id] = block._replace(address=address)
        return contents

    def write_contents(self, contents: BlockListContents, now: float) -> None:
        """Replace each file atomically with `contents`. The nftables timeouts are relative to `now`."""
        expiry_times = contents.get_expiry_times()
        nft_lines = [*_format_sets(expiry_times, now), *_format_comments(contents)]
        write_atomically(self._nft_path, "".join(f"{line}\n" for line in nft_lines).encode())
        write_atomically(self._plain_path, "".join(f"{address}\n" for address in sorted(expiry_times)).encode())


def _format_sets(expiry_times: Mapping[str, float], now: float) -> Iterator[str]:
    """Yield two sets and no rule. Loading them replaces their elements in one step, and preserves the user's rules."""
    yield "add table inet flowsieve"
    for ip_version in (4, 6):
        set_name = f"inet flowsieve blocked{ip_version}"
        yield f"add set {set_name} {{ type ipv{ip_version}_addr; flags timeout; }}"
        yield f"flush set {set_name}"
        addresses = sorted(address for address in expiry_times if (":" in address) == (ip_version == 6))
        if addresses:
            elements = (f"    {address} timeout {math.ceil(expiry_times[address] - now)}s" for address in addresses)
            yield f"add element {set_name} {{"
            yield ",\n".join(elements)
            yield "}"


def _format_comments(contents: BlockListContents) -> Iterator[str]:
    for block in contents.blocks.values():
        yield f"# block {_format_block(block)}"
    for scope, expiry_time in contents.misfit_expiry_times.items():
        yield f"# misfit {scope} until {expiry_time:.3f}"
    for incident_id in sorted(contents.false_positive_ids):
        if incident_id.isprintable():  # a line break would end the comment, in a script that runs as root
            yield f"# false_positive {incident_id}"
    for block, lift_time in contents.unsaved_lifts.items():
        yield f"# lifted {_format_block(block)} at {lift_time:.3f}"


def _format_block(block: Block) -> str:
    return f"{block.id} {block.address} until {block.expiry_time:.3f} scope {block.scope}"
