"""The `lookup` command."""

import ipaddress
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from json import dumps
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from flowsieve.cli._alerts import AlertFiles, Gap, Home, MaxIncidents, open_archive
from flowsieve.cli._kafka import OptionalKafkaOptions
from flowsieve.cli._registration import accept_settings
from flowsieve.cli._store import StoreLocation, is_on_command_line
from flowsieve.cli._triage import open_incident_store
from flowsieve.common import InputError, format_count

if TYPE_CHECKING:
    from flowsieve.store import IncidentSelection, Lookup

_DEFAULT_SUMMARY_LIMIT = 20
"""The number of incidents, and of hosts, in the summary of an address."""


@accept_settings
def run_command(
    kafka_options: OptionalKafkaOptions,
    name: Annotated[
        str | None,
        Argument(metavar="[ID|ADDRESS]", help="The id of an incident or an alert, an address, or a CIDR range."),
    ] = None,
    store: StoreLocation = None,
    alerts: AlertFiles = None,
    closed: Annotated[bool, Option("--closed", help="List the closed and the triaged incidents too.")] = False,
    triage_state: Annotated[
        list[str] | None,
        Option("--state", metavar="STATE", help="List a store's open and closed incidents in STATE; repeatable."),
    ] = None,
    hosts: Annotated[bool, Option("--hosts", help="Rank the hosts of the incidents by risk.")] = False,
    json: Annotated[bool, Option("--json", help="Print JSON lines instead of text.")] = False,
    limit: Annotated[
        int | None,
        Option(metavar="N", min=1, max=2**31, help="The maximum incidents or hosts. [default: all; 20 in a summary]"),
    ] = None,
    flows: Annotated[
        int, Option(metavar="N", min=1, max=2**31, help="The maximum number of an incident's flows to show.")
    ] = 10,
    gap: Gap = 3600,
    max_incidents: MaxIncidents = 10_000,
    home: Home = None,
) -> None:
    """List the open incidents or their hosts, or show one incident, alert or address."""
    from flowsieve.records import ACTIVE_STATES
    from flowsieve.store import IncidentSelection

    network = _parse_network(name) if name else None
    record_id = None if network else name
    if record_id and hosts:
        raise InputError("--hosts ranks the hosts of all incidents, so it takes no ID")
    store = _select_store(kafka_options, store, alerts)
    if triage_state and (not store or hosts or record_id):
        raise InputError("--state filters a list of incidents from --store, so it takes no ID and no --hosts")
    states = _parse_states(triage_state)
    if store and not (states or closed or network):  # a closed incident needs triage as much as an open one
        states = list(ACTIVE_STATES)
    selection = IncidentSelection(network, None if closed or network or store else "open", states, limit)
    with ExitStack() as stack:
        if store:
            opened_store = stack.enter_context(open_incident_store(store))
            from flowsieve.store import StoreLookup

            lookup: Lookup = StoreLookup(opened_store)
        else:
            from flowsieve.store import ArchiveLookup

            broker = kafka_options.create_broker() if kafka_options.bootstrap else None
            lookup = ArchiveLookup(open_archive(alerts, broker, gap, max_incidents, home))
        if record_id:
            # Programs parse the piped output for files and Kafka, so it stays JSON.
            _print_record(lookup, record_id, flows, as_json=json, as_summary=bool(store) or sys.stdout.isatty())
        elif network and not hosts and not json:
            _print_network(lookup, replace(selection, limit=limit or _DEFAULT_SUMMARY_LIMIT))
        elif hosts:
            _print_hosts(lookup, selection, json)
            _print_totals(lookup, selection)
        else:
            _print_incidents(lookup, selection, json, has_states=bool(store))
            _print_totals(lookup, selection)


def _parse_network(name: str) -> str | None:
    """Return `name` in canonical form if it is an address or a CIDR range, or None if it can only be an id."""
    address, separator, prefix_length = name.strip().partition("/")
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return None
    if separator and not prefix_length.isdigit():
        return None
    try:
        network = ipaddress.ip_network(name.strip())
    except ValueError as error:
        raise InputError(f"{error}; give an address such as 10.0.0.7, or a range such as 10.0.0.0/24") from None
    return str(network if separator else network.network_address)


def _parse_states(names: list[str] | None) -> list[str]:
    from flowsieve.records import TRIAGE_STATES

    states = [name.strip().lower().replace("-", "_") for text in names or () for name in text.split(",")]
    if unknown_states := [state for state in states if state not in TRIAGE_STATES]:
        raise InputError(f"--state is {unknown_states[0]!r}; expected one of {', '.join(TRIAGE_STATES)}")
    return states


def _select_store(kafka_options: OptionalKafkaOptions, store: str | None, alert_files: list[str] | None) -> str | None:
    """Return `store` if it is the source to search, and otherwise None.

    The command line overrides the settings. A `store` in the settings may be the file of the `feedback` command.
    """
    from flowsieve.store import is_incident_store

    is_option_given = partial(is_on_command_line, kafka_options.context)
    if not store or not (alert_files or kafka_options.bootstrap):
        return store
    if is_option_given("store"):
        if is_option_given("alerts"):
            raise InputError("Give --store or --alerts, not both: each is a source of incidents")
        return store
    return store if not alert_files and not is_option_given("bootstrap") and is_incident_store(store) else None


def _print_record(lookup: "Lookup", record_id: str, max_flows: int, as_json: bool, as_summary: bool) -> None:
    description = lookup.describe_record(record_id, max_flows)
    if as_json or not as_summary:
        typer.echo(dumps(description, indent=None if as_json else 2))
        return
    from flowsieve.presentation import IncidentDetails, TextWriter, write_alert_summary, write_incident_summary

    if "verdict" in description:
        write_alert_summary(TextWriter(sys.stdout), description)
    else:
        write_incident_summary(TextWriter(sys.stdout), IncidentDetails.from_json_object(description), max_flows)


def _print_network(lookup: "Lookup", selection: "IncidentSelection") -> None:
    from flowsieve.presentation import HostDetails, IncidentDetails, TextWriter, write_host_summary

    incidents = [
        IncidentDetails(entry.incident, state=entry.state, silenced_until=entry.silenced_until)
        for entry in lookup.list_incidents(selection)
    ]
    details = HostDetails(
        network=selection.network or "",
        hosts=lookup.list_hosts(selection),
        host_count=lookup.count_hosts(selection),
        incidents=incidents,
        incident_count=lookup.count_incidents(selection),
    )
    write_host_summary(TextWriter(sys.stdout), details)


def _print_hosts(lookup: "Lookup", selection: "IncidentSelection", as_json: bool) -> None:
    from flowsieve.presentation import format_host_table
    from flowsieve.records import convert_to_json_object

    hosts = lookup.list_hosts(selection)
    if as_json:
        sys.stdout.write("".join(f"{dumps(convert_to_json_object(host))}\n" for host in hosts))
    else:
        _print_table(format_host_table(hosts))


def _print_incidents(lookup: "Lookup", selection: "IncidentSelection", as_json: bool, has_states: bool) -> None:
    from flowsieve.presentation import format_incident_table, format_triaged_incident_table

    entries = lookup.list_incidents(selection)
    if as_json:
        sys.stdout.writelines(f"{dumps(entry.convert_to_json_object())}\n" for entry in entries)
    elif has_states:
        _print_table(format_triaged_incident_table((entry.incident, entry.state) for entry in entries))
    else:
        _print_table(format_incident_table([entry.incident for entry in entries]))


def _print_table(lines: list[str]) -> None:
    """Print `lines`, unless there is only the header."""
    if len(lines) > 1:
        typer.echo("\n".join(lines))


def _print_totals(lookup: "Lookup", selection: "IncidentSelection") -> None:
    open_count, closed_count = (lookup.count_incidents(replace(selection, status=name)) for name in ("open", "closed"))
    typer.echo(f"{format_count(open_count, 'open incident')}, {closed_count:,} closed", err=True)
