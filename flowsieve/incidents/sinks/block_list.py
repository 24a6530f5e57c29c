"""The block list's policy: which sources are listed, and for how long. The user loads the list into a firewall.

`now` is always the wall-clock time in seconds since 1970.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from flowsieve.alerts import (
    MAX_VERDICTS,
    MILLION,
    PRIVATE_NETWORKS,
    VERDICT_TTL,
    FitVerdict,
    NetworkSet,
    normalize_address,
)
from flowsieve.common import FileVersion
from flowsieve.incidents.sinks.block_files import Block, BlockFiles, BlockListContents
from flowsieve.records import FLOOD_CATEGORY, SEVERITIES, Incident, Timestamp, decode_timestamp

if TYPE_CHECKING:
    from flowsieve.alerts.allowlist import AllowList

MAX_BLOCKS = 100_000
_INTERNAL_NETWORKS = (*PRIVATE_NETWORKS, "100.64.0.0/10")
"""The private ranges, and the shared address space of carrier-grade NAT."""
_NON_HOST_NETWORKS = ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3", "::/127", "ff00::/8")
"""Unspecified, loopback, multicast, reserved and broadcast addresses."""
_REWRITE_INTERVAL = 60
"""Maximum seconds between two writes. An nftables timeout counts from the loading of the file, so it goes stale."""
EXPIRY_TOLERANCE = 5
"""Seconds by which an expiry time that is derived from a file's timeouts may be late."""


@dataclass(frozen=True)
class BlockRules:
    """Which incidents block their source.

    Attributes:
        min_severity: The lowest severity that blocks.
        duration: Seconds for which a source is listed after its last alert.
        protected_networks: CIDR ranges that are never blocked.
        unprotected_networks: CIDR ranges within the home and private networks that may be blocked.
    """

    min_severity: str = "high"
    duration: float = 24 * 3600
    protected_networks: Sequence[str] = ()
    unprotected_networks: Sequence[str] = ()


class BlockList:
    """Merges this process's blocks into the files. The blocks of earlier runs and other processes stay until expiry.

    Args:
        path: The file name for `BlockFiles`.
        rules: They select the incidents.
        home_networks: Their hosts are not blocked, unless `rules` unprotects them.
        allowlist: The sources that it names are left out of the files.

    Attributes:
        blocks: The blocks of the incidents in this process, by `Block.id`.
        address_count: The number of addresses in the files as of the last write.
        expired_count: The number of severe incidents whose block had already expired.
        misfit_count: The number of severe incidents whose block a misfit verdict has lifted or prevented.
    """

    def __init__(self, path: Path, rules: BlockRules, home_networks: NetworkSet, allowlist: "AllowList | None") -> None:
        self.blocks: dict[str, Block] = {}
        self.address_count = 0
        self.expired_count = 0
        self.misfit_count = 0
        self._files = BlockFiles(path)
        self._rules = rules
        self._home_networks = home_networks
        self._allowlist = allowlist
        self._protected_networks = NetworkSet.parse([*_NON_HOST_NETWORKS, *rules.protected_networks], "--protect")
        self._internal_networks = NetworkSet.parse(_INTERNAL_NETWORKS, "")
        self._unprotected_networks = NetworkSet.parse(rules.unprotected_networks, "--unprotect")
        self._stored_contents = BlockListContents()
        self._stored_version: FileVersion | None = None
        self._write_time: float | None = None
        # Changes to the stored list that the next write applies.
        self._lifted_ids: set[str] = set()
        self._misfit_updates: dict[str, float] = {}

    def apply_report(self, report: Incident, now: float, scope: str = "") -> bool:
        """Add, extend or lift the block of the incident in `report`. Return whether its block was lifted.

        `scope` is that of the fit verdicts that apply to the incident's alerts.
        """
        previous_block = self.blocks.pop(report.id, None)
        if previous_block and report.change == "opened":  # a late alert has reused the id of a retired incident
            self.add_blocks([previous_block._replace(id=f"{previous_block.id}@{previous_block.expiry_time:.0f}")])
            previous_block = None
        if report.evidence is not None:
            return self._apply_evidence(report, previous_block, now)
        is_severe = self._is_severe(report.severity)
        is_misfit = report.misfit is not None
        address = normalize_address(report.src_ip or "") if is_severe or is_misfit else None
        if address and report.alerts and not report.replay:
            if not is_misfit:
                self._block_source(report.id, address, report.last_seen, now, scope)
                return False
            self.lift_block(address)  # an entry without an incident has no scope by which the verdict could lift it
        if previous_block:
            self.lift_block(report.id)
        return previous_block is not None

    def apply_verdict(self, verdict: FitVerdict, now: float) -> None:
        """Lift and refuse the blocks in the scope of a misfit `verdict`, or accept them again after its retraction."""
        self._misfit_updates[verdict.scope] = now + VERDICT_TTL if verdict.is_misfit else 0

    def add_blocks(self, blocks: Iterable[Block]) -> None:
        """Add `blocks`, except those of protected addresses and those above the size limit."""
        for block in blocks:
            if len(self.blocks) < MAX_BLOCKS and not self._is_protected(block.address):
                self.blocks[block.id] = block

    def lift_block(self, block_id: str) -> None:
        """Remove `block_id` from the files at the next write, unless it is then in `blocks`."""
        if len(self._lifted_ids) < 2 * MAX_BLOCKS:
            self._lifted_ids.add(block_id)

    def release_incidents(self, incident_ids: Collection[str]) -> None:
        """Remove the blocks of `incident_ids` from `blocks`. They stay in the files until they expire or are lifted."""
        self.blocks = {block.id: block for block in self.blocks.values() if block.incident_id not in incident_ids}

    def write_files(self, now: float, force: bool = False) -> None:
        """Update the files. Without `force`, a change of expiry times alone waits up to _REWRITE_INTERVAL seconds.

        Raises:
            OSError: The files cannot be read or written.
        """
        with self._files.acquire_lock():
            if self._write_time is None or self._files.get_version() != self._stored_version:
                self._read_files()
            contents = self._build_contents(now)
            is_changed = not contents.has_same_entries(self._stored_contents)
            if force or is_changed or self._write_time is None or now - self._write_time >= _REWRITE_INTERVAL:
                self._files.write_contents(contents, now)
                self._stored_contents = contents
                self._stored_version = self._files.get_version()
                self._write_time = now
                self.address_count = len({block.address for block in contents.blocks.values()})
                self._misfit_updates.clear()
        self._lifted_ids.clear()

    def close(self, now: float) -> None:
        """Write the files at the end of a run over files."""
        self.write_files(now)

    def _apply_evidence(self, report: Incident, previous_block: Block | None, now: float) -> bool:
        """Like `apply_report`, for an incident from findings. Only severe findings with a verified source count."""
        is_flood = report.category == FLOOD_CATEGORY  # its findings can have different sources
        end_times = [
            decode_timestamp(Timestamp, entry["last_seen"])
            for entry in report.evidence or ()
            if self._is_severe(entry["severity"])
            and not entry["spoofable"]
            and (not is_flood or entry.get("peer") == report.src_ip != report.dst_ip)
        ]
        address = normalize_address(report.src_ip or "") if end_times and not report.replay else None
        is_lifted = previous_block is not None and previous_block.address != address
        if is_lifted:
            self.lift_block(report.id)
        if address:
            self._block_source(report.id, address, max(end_times), now)
        return is_lifted

    def _is_severe(self, severity: str) -> bool:
        return SEVERITIES.index(severity) >= SEVERITIES.index(self._rules.min_severity)

    def _block_source(self, incident_id: str, address: str, last_seen: int | None, now: float, scope: str = "") -> None:
        last_alert_time = now if last_seen is None else min(last_seen / MILLION, now)
        block = Block(incident_id, address, last_alert_time + self._rules.duration, scope)
        if block.expiry_time > now:
            self.add_blocks([block])
        else:
            self.expired_count += 1

    def _read_files(self) -> None:
        """Load the stored list, and lift its entries that are protected or superseded."""
        self._stored_contents = self._files.read_contents(self._rules.duration)
        self._stored_version = self._files.get_version()
        local_expiry_times = BlockListContents(self.blocks).get_expiry_times()
        for block in self._stored_contents.blocks.values():
            # An entry without an incident is superseded by the same block with an incident, which can be lifted.
            is_superseded = (
                block.id == block.address
                and local_expiry_times.get(block.address, 0) > block.expiry_time - EXPIRY_TOLERANCE
            )
            if is_superseded or self._is_protected(block.address):
                self._lifted_ids.add(block.id)

    def _build_contents(self, now: float) -> BlockListContents:
        """Return what the files should hold at the time `now`."""
        misfit_expiry_times = self._merge_misfits(now)
        self._discard_invalid_blocks(misfit_expiry_times, now)
        return BlockListContents(self._merge_blocks(misfit_expiry_times, now), misfit_expiry_times)

    def _merge_misfits(self, now: float) -> dict[str, float]:
        """Return the expiry time of each misfit verdict that applies at the time `now`, by scope."""
        expiry_times = self._stored_contents.misfit_expiry_times | self._misfit_updates
        unexpired_items = [(scope, expiry_time) for scope, expiry_time in expiry_times.items() if expiry_time > now]
        return dict(unexpired_items[-MAX_VERDICTS:])

    def _discard_invalid_blocks(self, misfit_scopes: Collection[str], now: float) -> None:
        """Remove the blocks that have expired or are in `misfit_scopes` from `blocks`."""
        if misfit_scopes:
            self.misfit_count += sum(block.scope in misfit_scopes for block in self.blocks.values())
        self.blocks = {
            block_id: block
            for block_id, block in self.blocks.items()
            if block.expiry_time > now and block.scope not in misfit_scopes
        }

    def _merge_blocks(self, misfit_scopes: Collection[str], now: float) -> dict[str, Block]:
        """Return the valid stored blocks and `blocks`, by id. Of two with one id, the later expiry time wins."""
        merged_blocks = {
            block_id: block
            for block_id, block in self._stored_contents.blocks.items()
            if block.expiry_time > now and block.scope not in misfit_scopes and block_id not in self._lifted_ids
        }
        for block_id, block in self.blocks.items():
            if block_id not in merged_blocks or merged_blocks[block_id].expiry_time <= block.expiry_time:
                merged_blocks[block_id] = block
        return self._select_listed_blocks(merged_blocks.values())

    def _select_listed_blocks(self, blocks: Collection[Block]) -> dict[str, Block]:
        """Return `blocks` by id, without the sources on the allow-list and those above the size limit."""
        allowed_sources = self._allowlist.get_source_networks() if self._allowlist and blocks else ()
        listed_blocks = [block for block in blocks if block.address not in allowed_sources]
        return {block.id: block for block in listed_blocks[:MAX_BLOCKS]}

    def _is_protected(self, address: str) -> bool:
        is_internal = address in self._home_networks or address in self._internal_networks
        return address in self._protected_networks or (is_internal and address not in self._unprotected_networks)
