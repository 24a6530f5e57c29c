"""Removing the flows that exclusion rules match from a stream of flows, and describing what was removed."""

import logging
from collections.abc import Iterable, Iterator

import polars as pl

from flowsieve.common import InputError, format_count
from flowsieve.flows import ATTACK
from flowsieve.trainer.exclusion.matching import MAX_COUNTED_ADDRESSES, RuleMatcher
from flowsieve.trainer.exclusion.rules import ExclusionRules
from flowsieve.trainer.report import escape_control_characters, format_percent

log = logging.getLogger(__name__)

_MAX_LISTED_ADDRESSES = 10


class ExclusionFilter:
    """Removes the flows that `rules` match, whatever their labels.

    Args:
        rules: The traffic to exclude.
        purpose: What the remaining flows are for, such as `--baseline`. An error names it.
        min_flow_count: The number of flows that must remain if they have no labels.
    """

    def __init__(self, rules: ExclusionRules, purpose: str, min_flow_count: int) -> None:
        self._rules = rules
        self._purpose = purpose
        self._min_flow_count = min_flow_count
        self._matcher = RuleMatcher(rules)
        self._has_labels = False
        self._flow_count = 0
        self._attack_count = 0
        self._excluded_count = 0
        self._excluded_attack_count = 0

    def filter_frames(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yield the remaining flows of each of `frames`, and log any warnings after the last.

        Raises:
            InputError: No flow has an address, or too few flows remain.
        """
        for frame in frames:
            is_excluded = self._matcher.match_flows(frame)
            self._flow_count += frame.height
            self._excluded_count += int(is_excluded.sum())
            if ATTACK in frame.columns:
                self._has_labels = True
                self._attack_count += int(frame[ATTACK].sum())
                self._excluded_attack_count += int((frame[ATTACK] & is_excluded).sum())
            yield frame.filter(~is_excluded)
        if self._matcher.addressless_count == self._flow_count:
            raise InputError(
                "--exclude and --exclude-incidents need addresses, and the data has none. "
                "If it has columns of addresses that were not recognized, name them in a --mapping file"
            )
        if self._excluded_count and (shortage := self._describe_shortage()):
            raise InputError(f"{self._describe_counts()} That leaves {shortage}; exclude less, or add other logs")
        for warning in self._list_warnings():
            log.warning("%s", warning)
        if unmatched_rules := self._matcher.list_unmatched_rules():
            log.warning("Nothing to exclude: no flow matches %s", _join_first_items(unmatched_rules))

    def list_report_notes(self) -> list[str]:
        """Return the counts and the warnings, which contain no address."""
        return [self._describe_counts(), *self._list_warnings()]

    def format_summary(self) -> str:
        """Return the counts in total and by address. The text must stay out of the bundle."""
        return "\n".join([self._describe_counts(), *self._format_address_lines()])

    def _describe_counts(self) -> str:
        rules = self._rules
        excluded_share = format_percent(self._excluded_count / self._flow_count)
        note = f"Excluded {self._excluded_count:,} of {self._flow_count:,} flows ({excluded_share})"
        if rules.networks:
            note += f" for {format_count(len(rules.networks), '--exclude value')}"
        if rules.incident_count:
            note += f" {'and' if rules.networks else 'for'} {format_count(rules.incident_count, 'incident')}"
        if self._has_labels:
            note += f"; {self._excluded_attack_count:,} of them had an attack label"
        return f"{note}."

    def _describe_shortage(self) -> str | None:
        """Return why the remaining flows are not enough, or None if they are."""
        remaining_count = self._flow_count - self._excluded_count
        remaining_attack_count = self._attack_count - self._excluded_attack_count
        if not self._has_labels:
            if remaining_count < self._min_flow_count:
                requirement = f"{self._purpose} needs at least {self._min_flow_count:,}"
                return f"{format_count(remaining_count, 'flow')}, and {requirement}"
        elif remaining_attack_count == remaining_count:
            return "no benign flow to learn from"
        elif not remaining_attack_count:
            return "no attack to learn from"
        return None

    def _list_warnings(self) -> list[str]:
        """Return the warnings that contain no address."""
        warnings = list(self._rules.warnings)
        if addressless_count := self._matcher.addressless_count:
            warnings.append(f"Kept {format_count(addressless_count, 'flow')} without an address to exclude by.")
        if 2 * self._excluded_count > self._flow_count:
            warnings.append(
                "Most flows were excluded, so the model may flag ordinary traffic that only those hosts had."
            )
        return warnings

    def _format_address_lines(self) -> list[str]:
        """Return a line for each of the addresses with the most excluded flows."""
        matcher = self._matcher
        entries = [(count, f"to {victim} during its flood") for victim, count in matcher.flow_counts_by_victim.items()]
        for address, count in matcher.flow_counts_by_address.items():
            categories = ", ".join(sorted(self._rules.categories_by_source.get(address, ())))
            entries.append((count, f"from or to {address} ({categories or '--exclude'})"))
        entries.sort(reverse=True)
        lines = [f"  {count:>9,} {escape_control_characters(text)}" for count, text in entries[:_MAX_LISTED_ADDRESSES]]
        if len(entries) > len(lines):
            qualifier = "at least " if len(matcher.flow_counts_by_address) == MAX_COUNTED_ADDRESSES else ""
            lines.append(f"  and the flows of {qualifier}{len(entries) - len(lines):,} more")
        return lines


def _join_first_items(items: list[str]) -> str:
    text = escape_control_characters(", ".join(items[:_MAX_LISTED_ADDRESSES]))
    return f"{text} and {len(items) - _MAX_LISTED_ADDRESSES:,} more" if len(items) > _MAX_LISTED_ADDRESSES else text
