"""Applying the allow-list, which may be absent, to batches of records."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from flowsieve.incidents.alert_columns import AlertColumns
from flowsieve.records import AlertView, Finding

if TYPE_CHECKING:
    from flowsieve.alerts.allowlist import AllowList


def drop_allowed_alerts(
    alerts: Sequence[AlertView], columns: AlertColumns, allowlist: "AllowList | None"
) -> AlertColumns:
    """Return the rows of `columns`, which are those of `alerts`, that `allowlist` does not match."""
    if not allowlist or not alerts:
        return columns
    return columns.take_rows([row for row, is_match in enumerate(allowlist.match_alerts(alerts)) if not is_match])


def withdraw_allowed_findings(
    findings: list[Finding], allowlist: "AllowList | None"
) -> tuple[list[Finding], list[bool]]:
    """Return `findings` with those that `allowlist` matches turned into withdrawals, and which ones those are.

    A withdrawal also removes the revisions that were accepted before the entry was added to the list.
    """
    if not allowlist or not findings:
        return findings, [False] * len(findings)
    pairs = list(zip(findings, allowlist.match_findings(findings), strict=True))
    revisions = [replace(finding, withdrawn=True) if is_match else finding for finding, is_match in pairs]
    return revisions, [is_match and not finding.withdrawn for finding, is_match in pairs]
