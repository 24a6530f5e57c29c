"""The response time of each page and API call with 100,000 simulated incidents and a million alerts.

usage: python benchmarks/console.py [STORE...] [--kafka HOST:PORT] [--only TEXT] [--repeat N] [--fill-only]

STORE is a SQLite file (the default is one in the benchmarks' cache), or the URL of a PostgreSQL database. An empty one
is filled, which takes minutes and 2 GB, and is reused by later runs. A store with other data is refused.

Each request is timed over HTTP, up to its last byte, on an idle store and then while another process updates 50
incidents and their alerts every second. With --kafka, it also times findings from their topic to the API, through
`flowsieve incidents`.
"""

import argparse
import multiprocessing
import random
import re
import statistics
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from functools import partial

import httpx
import msgspec
from console_data import (
    BUSIEST_HOST,
    COMMON_TARGET,
    DAY,
    INCIDENT_COUNT,
    PERIOD,
    RecordSimulator,
    fill_store,
    get_incident_id,
)
from pipeline import create_temporary_topics, get_kafka_options
from reference import CACHE_DIRECTORY, print_table

from flowsieve.kafka import OutputBatch, Sender
from flowsieve.records import (
    Finding,
    Technique,
    Timeline,
    Timestamp,
    encode_record,
    format_timestamp,
    get_current_timestamp,
)
from flowsieve.store import IncidentQuery, count_incidents, get_incident, list_silences, open_store, write_records

FLOWSIEVE_COMMAND = [sys.executable, "-m", "flowsieve"]
TARGET_MILLISECONDS = 200
UPDATES_PER_SECOND = 50
FINDING_COUNT = 10
FINDING_TIMEOUT_SECONDS = 120
LARGEST_INCIDENT_ID = get_incident_id(500)
"""It has 1,000 alerts."""
FINDING_INCIDENT_ID = get_incident_id(499)


def ensure_filled_store(location):
    """Fill the store at `location` if it is empty, and return the time at which its simulated period ends."""
    with open_store(location, create=True) as store:
        if not count_incidents(store, IncidentQuery()):
            print(f"Filling {store.name}", file=sys.stderr)
            fill_store(store)
            with store.begin_write() as connection:
                connection.exec_driver_sql("ANALYZE")
        first_incident = get_incident(store, get_incident_id(0))
        if not first_incident or not list_silences(store):  # silencing is the last step of the filling
            sys.exit(f"{store.name} has other data, or its filling was interrupted; name an empty store")
        return first_incident.incident.first_seen + PERIOD


def list_paths(end_time):
    """Return the path of each GET request to time."""
    week = f"since={format_timestamp(end_time - 7 * DAY)[:10]}&until={format_timestamp(end_time)[:10]}"
    whole_period = f"since={format_timestamp(end_time - PERIOD)[:10]}&until={format_timestamp(end_time)[:10]}"
    incident_queries = [
        "",
        "?state=all&offset=99000",
        "?state=all&order=recent&offset=50000",
        "?severity=critical&state=new",
        "?state=silenced&category=Beacon&sensor=branch",
        "?status=open",
        f"?state=all&{whole_period}&offset=90000",
        f"?{week}",
        f"?host={BUSIEST_HOST}",
        f"?host={COMMON_TARGET}",
        "?host=10.0.0.0/8",
        "?host=198.18.128.0/17",
        "?host=10.0.0.2/31",
        f"?q={FINDING_INCIDENT_ID}",
        "?q=no-such-text",
        "?q=tcp",
        "?q=example.org+443",
        "?q=1+0+.+c+n+e+i+-+t+zz",
    ]
    shared_paths = [
        *(f"/incidents{query}" for query in incident_queries),
        f"/incidents/{LARGEST_INCIDENT_ID}",
        f"/incidents/{FINDING_INCIDENT_ID}",
        "/hosts",
        "/hosts?offset=15000",
        f"/hosts/{BUSIEST_HOST}",
        f"/hosts/{COMMON_TARGET}",
    ]
    return [
        "/",
        "/?window=30d",
        "/silences",
        *shared_paths,
        f"/report?{week}",
        f"/report?{whole_period}",
        *(f"/api{path}" for path in shared_paths),
        "/api/incidents?limit=1000",
        "/api/hosts?limit=1000",
        f"/api/incidents/{LARGEST_INCIDENT_ID}/alerts?limit=1000",
        f"/api/alerts/{LARGEST_INCIDENT_ID}:7",
        f"/api/summary?{week}",
        f"/api/summary?{whole_period}",
        "/api/silences",
        "/api/changes",
        "/api/incidents.csv?limit=1000",
    ]


def list_requests(client, end_time):
    """Return a function that sends each request, by its title. A triage request includes its undoing."""
    requests = {f"GET {path}": partial(send_request, client, "GET", path) for path in list_paths(end_time)}
    filters = {"host": BUSIEST_HOST, "q": "alerts mostly", "state": "new", "limit": 1}
    (incident,) = client.get("/api/incidents", params=filters).json()["incidents"]
    triage_path = f"/api/incidents/{incident['id']}/triage"
    for body in ({"state": "acknowledged"}, {"state": "false_positive"}, {"state": "silenced", "until": "1h"}):
        requests[f"POST {body['state']}, on the busiest host"] = partial(send_triage, client, triage_path, body)
    return requests


def send_request(client, method, path, body=None):
    """Return the milliseconds until the response is complete."""
    start_time = time.perf_counter()
    client.request(method, path, json=body).raise_for_status()
    return 1000 * (time.perf_counter() - start_time)


def send_triage(client, path, body):
    """Return the longer time of a triage action and of its undoing, in milliseconds."""
    return max(send_request(client, "POST", path, body), send_request(client, "POST", path, {"state": "new"}))


@contextmanager
def run_console(location):
    """Yield an HTTP client of a `flowsieve console` process."""
    command = [*FLOWSIEVE_COMMAND, "console", "--store", location, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            first_line = process.stderr.readline()
            if not (url_match := re.match(r"Console at (\S+)", first_line)):
                sys.exit(first_line)
            with httpx.Client(base_url=url_match[1], trust_env=False, timeout=300) as client:
                yield client
        finally:
            process.terminate()
            print(process.communicate()[1], end="", file=sys.stderr)


def write_updates(location, end_time, started_event, stop_event):
    """Write new revisions of UPDATES_PER_SECOND recent incidents and of their alerts each second."""
    simulator, rng = RecordSimulator(end_time), random.Random(0)
    with open_store(location) as store:
        while not stop_event.is_set():
            start_time = time.time()
            revision = int(start_time) % 2**30
            indices = rng.sample(range(INCIDENT_COUNT - 2000, INCIDENT_COUNT), UPDATES_PER_SECOND)
            incidents = [msgspec.structs.replace(simulator.create_incident(i), revision=revision) for i in indices]
            alerts = [alert for incident in incidents for alert in simulator.create_alerts(incident, revision)]
            write_records(store, incidents, alerts)
            started_event.set()
            stop_event.wait(start_time + 1 - time.time())


@contextmanager
def run_writer(location, end_time):
    context = multiprocessing.get_context("spawn")
    started_event, stop_event = context.Event(), context.Event()
    process = context.Process(target=write_updates, args=(location, end_time, started_event, stop_event))
    process.start()
    try:
        while not started_event.wait(1) and process.is_alive():
            pass
        yield
    finally:
        stop_event.set()
        process.join()
    if process.exitcode:
        sys.exit("The writing process failed")


def time_requests(requests, repeat_count):
    """Return the sorted milliseconds of each request by title, after one round that warms the caches."""
    rounds = [{title: send() for title, send in requests.items()} for _ in range(repeat_count + 1)][1:]
    return {title: sorted(timings[title] for timings in rounds) for title in requests}


def print_response_times(client, location, end_time, options):
    requests = {title: send for title, send in list_requests(client, end_time).items() if options.only in title}
    idle_timings = time_requests(requests, options.repeat)
    with run_writer(location, end_time):
        busy_timings = time_requests(requests, options.repeat)
    print_table(
        [
            {
                "Request": f"`{title}`",
                "Median, ms": f"{statistics.median(idle_timings[title]):.0f}",
                "During writes: median, ms": f"{statistics.median(busy_timings[title]):.0f}",
                "Maximum, ms": f"{busy_timings[title][-1]:.0f}",
            }
            for title in requests
        ]
    )
    for condition, timings in (("idle", idle_timings), ("during writes", busy_timings)):
        slow_count = sum(statistics.median(values) > TARGET_MILLISECONDS for values in timings.values())
        print(f"Medians above {TARGET_MILLISECONDS} ms, {condition}: {slow_count} of {len(timings)}")


def print_bulk_times(client, location):
    row = {
        f"All {name} as CSV, s": f"{send_request(client, 'GET', f'/api/{name}.csv') / 1000:.1f}"
        for name in ("incidents", "hosts")
    }
    start_time = time.perf_counter()
    subprocess.run(
        [*FLOWSIEVE_COMMAND, "lookup", LARGEST_INCIDENT_ID, "--store", location], capture_output=True, check=True
    )
    row["`lookup` of one incident, s"] = f"{time.perf_counter() - start_time:.1f}"
    print()
    print_table([row])


def create_finding(host, sensor):
    now = Timestamp(get_current_timestamp())
    return Finding(
        id=f"fnd-{uuid.uuid4().hex[:16]}",
        revision=1,
        category="Scan",
        kind="horizontal",
        severity="high",
        score=0.8,
        summary=f"{host} probed 254 hosts (simulated)",
        technique=Technique("T1046", "Network Service Discovery", "TA0007", "Discovery"),
        sensor=sensor,
        src_ip=host,
        first_seen=now,
        last_seen=now,
        flows=254,
        measurements={"hosts": 254},
        timeline=Timeline(now, 1, (254,)),
    )


def time_finding(client, sender, host, sensor):
    """Return the seconds from sending a finding on `host` until the API lists its incident."""
    start_time = time.perf_counter()
    sender.send(OutputBatch("findings", [encode_record(create_finding(host, sensor))]))
    sender.wait_for_delivery()
    while not client.get("/api/incidents", params={"host": host, "sensor": sensor}).json()["incidents"]:
        if time.perf_counter() - start_time > FINDING_TIMEOUT_SECONDS:
            sys.exit(f"No incident appeared within {FINDING_TIMEOUT_SECONDS} s of its finding")
        time.sleep(0.05)
    return time.perf_counter() - start_time


def print_finding_delay(client, location, bootstrap):
    with create_temporary_topics(bootstrap) as broker:
        command = [*FLOWSIEVE_COMMAND, "incidents", *get_kafka_options(broker), "--store", location]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                sender, delays = Sender(broker), []
                for index in range(FINDING_COUNT + 1):
                    delays.append(time_finding(client, sender, f"10.254.0.{index + 1}", broker.prefix))
                    time.sleep(random.random())  # varies the phase against the service's periodic writes
            finally:
                process.terminate()
    delays = delays[1:]  # the first includes the start of the service
    print_table([{"Finding to API: median, s": f"{statistics.median(delays):.1f}", "Maximum, s": f"{max(delays):.1f}"}])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stores", nargs="*", metavar="STORE", default=[str(CACHE_DIRECTORY / "console.db")])
    parser.add_argument("--kafka", metavar="HOST:PORT")
    parser.add_argument("--only", default="", metavar="TEXT", help="time only the requests whose titles contain TEXT")
    parser.add_argument("--repeat", type=int, default=5, metavar="N")
    parser.add_argument("--fill-only", action="store_true")
    options = parser.parse_args()
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for location in options.stores:
        end_time = ensure_filled_store(location)
        if options.fill_only:
            continue
        print(f"## {'PostgreSQL' if location.startswith('postgres') else 'SQLite'}\n")
        with run_console(location) as client:
            print_response_times(client, location, end_time, options)
            if not options.only:
                print_bulk_times(client, location)
            if options.kafka:
                print_finding_delay(client, location, options.kafka)


if __name__ == "__main__":
    main()
