"""Wall time and peak memory of each command and API call at 100, 100,000 and 5,000,000 rows, start-up included.

usage: python benchmarks/scale.py HOST:PORT [NAME...] [ROWS...]

A name is a format of scale_files.py, a training method, or one of analyze, api, alerts, dead, tools and fixed.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pipeline import create_temporary_topics, get_kafka_options
from reference import get_data_path, print_table
from scale_files import FORMATS, write_flow_file

from flowsieve.kafka import OutputBatch, Sender

ROW_COUNTS = (100, 100_000, 5_000_000)
METHODS = ("automl", "autodp", "issa", "baseline")
API_SCRIPT = """import sys, time, flowsieve, {library}
model, frame = flowsieve.load(sys.argv[1]), {library}.read_parquet(sys.argv[2])
matrix = model.encode(frame) if "matrix" in {call!r} else None
start = time.perf_counter(); {call}; print(time.perf_counter() - start)"""
API_CALLS = [
    ("polars", "model.score(frame)"),
    ("pandas", "model.score(frame)"),
    ("polars", "model.encode(frame)"),
    ("polars", "model.predict_proba(matrix)"),
    ("polars", "flowsieve.analyze(frame)"),
    ("pandas", "flowsieve.analyze(frame)"),
    ("polars", "flowsieve.reset_threshold(sys.argv[1], frame, out=sys.argv[1] + '-reset')"),
    ("polars", "flowsieve.train(frame, sys.argv[1] + '-api', trials=0)"),
]
# A process inherits its parent's peak memory, so a small intermediate process launches and measures it.
LAUNCHER_SCRIPT = """import resource, subprocess, sys, time
start = time.perf_counter(); code = subprocess.call(sys.argv[1:], stderr=subprocess.DEVNULL)
print(time.perf_counter() - start, code, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"""
UNTIL_IDLE = ("--until-idle", "0.1")
SEND_BATCH_SIZE = 1000


def run_python(arguments, output_file):
    """Run Python with `arguments`, and return its wall time in seconds, its exit code and its peak memory in KiB."""
    command = [sys.executable, "-c", LAUNCHER_SCRIPT, sys.executable, *map(str, arguments)]
    launcher = subprocess.run(command, stdout=output_file, stderr=subprocess.PIPE, check=True)
    seconds, exit_code, peak_kibibytes = launcher.stderr.split()
    return float(seconds), int(exit_code), int(peak_kibibytes)


def format_result(seconds, exit_code, peak_kibibytes):
    return f"exit {exit_code}" if exit_code else f"{seconds:.3g} s, {peak_kibibytes / 1024:,.0f} MB"


def measure_command(*arguments, output_path=os.devnull):
    """Run `flowsieve` with `arguments`, and return its table cell."""
    with Path(output_path).open("w") as output_file:
        return format_result(*run_python(["-m", "flowsieve", *arguments], output_file))


def measure_api_call(library, call, model_directory, parquet_path):
    """Return the table cell for the expression `call`, with the time of that call alone."""
    script = API_SCRIPT.format(library=library, call=call)
    with tempfile.TemporaryFile("w+") as output_file:
        seconds, exit_code, peak_kibibytes = run_python(["-c", script, model_directory, parquet_path], output_file)
        if not exit_code:
            output_file.seek(0)
            seconds = float(output_file.read())
    return format_result(seconds, exit_code, peak_kibibytes)


def read_first_id(path):
    with path.open() as file:
        return json.loads(next(file))["id"]


class ScaleBenchmark:
    """The measurements at one `row_count`. Each `measure_` method yields `(title, table_cell)` pairs."""

    def __init__(self, row_count, working_directory, models_directory, broker):
        self._row_count = row_count
        self._working_directory = working_directory
        self._models_directory = models_directory
        self._broker = broker
        self._model = models_directory / "portable"
        self._kafka_options = get_kafka_options(broker)

    def measure_group(self, name):
        """Run the measurements that the command-line argument `name` selects."""
        if name in FORMATS:
            return self.measure_format(name)
        if name in METHODS:
            return self.measure_training(name)
        groups = {
            "analyze": self.measure_analysis,
            "api": self.measure_api,
            "alerts": self.measure_alert_commands,
            "dead": self.measure_dead_letters,
            "tools": self.measure_tools,
            "fixed": self.measure_fixed_costs,
        }
        return groups[name]()

    def measure_format(self, format_name):
        path = self._write_flows(format_name)
        model = self._models_directory / format_name if format_name == "nsl-kdd" else self._model
        yield f"inspect, {format_name}", measure_command("inspect", path)
        yield f"score, {format_name}", measure_command("score", model, path)
        if format_name == "goflow2":
            with path.open("rb") as file:
                self._send_messages(map(bytes.strip, file))
            yield "detect, on GoFlow2's own messages", self._measure_service("detect", model, "--no-behavior")
        yield f"replay, {format_name}", measure_command("replay", path, *self._kafka_options)

    def measure_training(self, method):
        options = ["--baseline"] if method == "baseline" else ["--method", method]
        arguments = [self._write_flows("parquet"), "--out", self._working_directory / method, *options]
        yield f"train {' '.join(options)}", measure_command("train", *arguments)

    def measure_analysis(self):
        path = self._write_flows("csv")
        incidents_path = self._working_directory / "incidents"
        store_options = "--store", self._working_directory / "incidents.db"
        yield "analyze --json", measure_command("analyze", path, "--json", output_path=incidents_path)
        yield "analyze --report", measure_command("analyze", path, "--report", self._working_directory / "report.html")
        yield "analyze --model", measure_command("analyze", path, "--model", self._model)
        yield "analyze --model --store", measure_command("analyze", path, "--model", self._model, *store_options)
        yield (
            "lookup, the list, in a store",
            measure_command("lookup", *store_options, "--closed", "--json", output_path=incidents_path),
        )
        incident_id = read_first_id(incidents_path)
        yield "lookup, the worst incident, in a store", measure_command("lookup", incident_id, *store_options)
        yield "triage", measure_command("triage", "acknowledge", incident_id, *store_options)
        office_directory = self._working_directory / "office"
        office_options = "--office", office_directory, "--flows", self._row_count
        yield "simulate --office", measure_command("simulate", *office_options)
        yield "analyze, that office", measure_command("analyze", office_directory)

    def measure_api(self):
        path = self._write_flows("parquet")
        for library, call in API_CALLS:
            title = f"{call.partition('(')[0]}, {library} (the call alone)"
            yield title, measure_api_call(library, call, self._model, path)

    def measure_alert_commands(self):
        flows_path = self._write_flows("csv")
        alerts_path = self._working_directory / "alerts"
        incidents_path = self._working_directory / "incidents"
        measure_command("score", self._model, flows_path, output_path=alerts_path)
        alert_id = read_first_id(alerts_path)
        yield "incidents, on score's alerts", measure_command("incidents", alerts_path, output_path=incidents_path)
        yield from self._measure_lookups("in a file", ["--alerts", alerts_path], alert_id)

        measure_command("replay", flows_path, *self._kafka_options)
        for service, *arguments in (["detect", self._model, "--no-behavior"], ["route", self._model], ["incidents"]):
            yield f"{service}, on Kafka", self._measure_service(service, *arguments)
        yield from self._measure_lookups("on Kafka", self._kafka_options, alert_id)

    def measure_dead_letters(self):
        self._send_messages(b'{"cut": %d, "off' % index for index in range(self._row_count))
        yield "detect, with every message bad", self._measure_service("detect", self._model)
        for subcommand in ("summary", "replay"):
            yield f"dead {subcommand}", measure_command("dead", subcommand, *self._kafka_options)

    def measure_tools(self):
        labelled_directory = self._working_directory / "labelled"
        labelled_directory.mkdir()
        path = write_flow_file("csv", self._row_count, labelled_directory)
        yield "simulate", measure_command("simulate", "--flows", self._row_count)
        yield "evaluate", measure_command("evaluate", self._model, path)
        yield "threshold", measure_command("threshold", self._model, path, "--out", self._working_directory / "reset")
        yield "calibrate", measure_command("calibrate", self._model, path)
        (self._model / "calibration.json").unlink(missing_ok=True)
        yield "traffic", measure_command("traffic", labelled_directory, "--out", self._working_directory / "traffic")
        yield "demo --data", measure_command("demo", "--data", path)

    def measure_fixed_costs(self):
        """These commands read no rows, so their columns are repeated measurements."""
        yield "inspect, a bundle", measure_command("inspect", self._model)
        yield "topics", measure_command("topics", *self._kafka_options)
        yield "settings", measure_command("settings", "--", "detect", self._model, *self._kafka_options)
        yield "dashboards write", measure_command("dashboards", "write", self._working_directory / "dashboards")
        path = write_flow_file("parquet", 100, self._working_directory)
        yield (
            "flowsieve.load, a second time",
            measure_api_call("polars", "flowsieve.load(sys.argv[1])", self._model, path),
        )

    def _measure_lookups(self, source_title, source_options, alert_id):
        list_path = self._working_directory / "incident_list"
        store_path = self._working_directory / "feedback.db"
        yield (
            f"lookup, the list, {source_title}",
            measure_command("lookup", *source_options, "--closed", "--json", output_path=list_path),
        )
        for record_title, record_id in (("an alert", alert_id), ("the worst incident", read_first_id(list_path))):
            yield f"lookup, {record_title}, {source_title}", measure_command("lookup", record_id, *source_options)
            yield (
                f"feedback, {record_title}, {source_title}",
                measure_command("feedback", "true", record_id, *source_options, "--store", store_path),
            )

    def _measure_service(self, *arguments):
        return measure_command(*arguments, *self._kafka_options, *UNTIL_IDLE)

    def _write_flows(self, format_name):
        return write_flow_file(format_name, self._row_count, self._working_directory)

    def _send_messages(self, values):
        """Send the iterator `values` to the `flows` topic."""
        sender = Sender(self._broker)
        while batch := list(itertools.islice(values, SEND_BATCH_SIZE)):
            sender.send(OutputBatch("flows", batch))
        sender.wait_for_delivery()


def train_models(models_directory):
    simulated_path = write_flow_file("csv", 20_000, models_directory, seed=0)
    nsl_kdd_path = get_data_path("nsl-kdd/KDDTrain+.txt")
    measure_command(
        "train", simulated_path, "--out", models_directory / "portable", "--features", "flow", "--trials", "0"
    )
    measure_command("train", nsl_kdd_path, "--out", models_directory / "nsl-kdd", "--trials", "0")


def main(bootstrap, *arguments):
    names = [argument for argument in arguments if not argument.isdigit()]
    row_counts = [int(argument) for argument in arguments if argument.isdigit()]
    with tempfile.TemporaryDirectory() as models_directory:
        train_models(Path(models_directory))
        for name in names or (*FORMATS, "analyze", "alerts", "dead", "tools", "fixed", "api", *METHODS):
            rows_by_title = {}
            for row_count in row_counts or ROW_COUNTS:
                with create_temporary_topics(bootstrap) as broker, tempfile.TemporaryDirectory() as working_directory:
                    benchmark = ScaleBenchmark(row_count, Path(working_directory), Path(models_directory), broker)
                    for title, table_cell in benchmark.measure_group(name):
                        rows_by_title.setdefault(title, {"Step": title})[f"{row_count:,} rows"] = table_cell
            print_table(list(rows_by_title.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
