"""Reading files of alerts and findings in batches, as the input of `aggregate_records`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from flowsieve.alerts import InputRecord, read_record_blocks
from flowsieve.common import raise_malloc_thresholds
from flowsieve.incidents.alert_scanner import AlertScanner, ScannedAlerts

if TYPE_CHECKING:
    from flowsieve.alerts.allowlist import AllowList
    from flowsieve.incidents.storage.sink import StoreSink


class RecordFiles:
    """The records in `paths`, which is as for `read_record_files`. `store_sink` receives them for its sample."""

    def __init__(self, paths: Sequence[str], store_sink: "StoreSink | None" = None) -> None:
        self._paths = paths
        self._store_sink = store_sink

    def read_batches(self, allowlist: "AllowList | None") -> Iterator[Sequence[InputRecord]]:
        """Yield all records. The sample omits the alerts that `allowlist` matches, which needs each one decoded."""
        raise_malloc_thresholds()
        scanner = AlertScanner()
        with suppress(OSError, ValueError):  # a pattern or standard input, whose size is unknown
            scanner.expect_bytes(sum(Path(path).stat().st_size for path in self._paths))
        for block in read_record_blocks(self._paths, None if allowlist else scanner.scan_block):
            if self._store_sink is None:
                yield block.records
            elif isinstance(block.records, ScannedAlerts):
                self._store_sink.sample_scanned_alerts(block.records)
                yield block.records
            else:
                yield list(self._store_sink.sample_records(block.pair_records(), allowlist))
