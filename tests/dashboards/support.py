"""Reading the dashboards' JSON, and evaluating its queries with promtool."""

import json
import re
import subprocess
from functools import cache
from pathlib import Path

from typer.testing import CliRunner

from flowsieve.cli import create_app
from flowsieve.dashboards import render_dashboards
from tests.support import require_env_path

GRAFANA = Path(__file__).parents[2] / "grafana"
DEFAULT_VARIABLES = {"sensor": ".+", "__range": "15m", "__rate_interval": "4m", "__interval": "1m"}


def run_dashboards_command(*arguments, **environment):
    """Run `flowsieve dashboards` in this process. An error propagates as an exception."""
    result = CliRunner().invoke(
        create_app(), ["dashboards", *map(str, arguments)], env=environment, catch_exceptions=False
    )
    assert result.exit_code == 0, result.output


def get_panels(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]


def get_data_source_uids(dashboard):
    panels = [panel for panel in get_panels(dashboard) if "targets" in panel]
    targets = [target for panel in panels for target in panel["targets"]]
    return {element["datasource"]["uid"] for element in [*dashboard["templating"]["list"], *panels, *targets]}


@cache
def list_panels(panel_type=None):
    """Return the panels of all dashboards, or only those of Grafana's `panel_type`."""
    if panel_type:
        return [panel for panel in list_panels() if panel["type"] == panel_type]
    return [panel for dashboard in render_dashboards().values() for panel in get_panels(dashboard)]


def get_panel(title):
    return next(panel for panel in list_panels() if panel["title"] == title)


def get_defaults(panel):
    return panel["fieldConfig"]["defaults"]


def get_overrides(panel):
    """Return the overridden properties, by field name and property id."""
    return {
        override["matcher"]["options"]: {entry["id"]: entry["value"] for entry in override["properties"]}
        for override in panel["fieldConfig"]["overrides"]
    }


def get_query(title, **variables):
    """Return the first query of the panel `title`, with its variables expanded."""
    return expand_variables(get_panel(title)["targets"][0]["expr"], **variables)


def expand_variables(query, **variables):
    return re.sub(r"\$([a-z_]+)", lambda match: (DEFAULT_VARIABLES | variables)[match[1]], query)


def get_color(title, value):
    """Return the color of the stat panel `title` at `value`, by its thresholds. None stands for no data."""
    base_step, *steps = get_defaults(get_panel(title))["thresholds"]["steps"]
    return [base_step, *(step for step in steps if value is not None and value >= step["value"])][-1]["color"]


def assert_query_results(series, expectations, time="30m"):
    """Assert the results of queries, to three decimal places.

    Args:
        series: The samples of each series in promtool's notation, one per minute from time 0.
        expectations: Pairs of a query and its result: values by labels, one value without labels, or None if empty.
        time: The time of the evaluation.
    """
    tests = []
    for query, expected in expectations:
        values_by_labels = expected if isinstance(expected, dict) else {} if expected is None else {"": expected}
        samples = [{"labels": f"{{{labels}}}", "value": value} for labels, value in values_by_labels.items()]
        tests.append({"expr": f"round({query}, 0.001)", "eval_time": time, "exp_samples": samples})
    input_series = [{"series": name, "values": values} for name, values in series.items()]
    document = {"tests": [{"interval": "1m", "input_series": input_series, "promql_expr_test": tests}]}
    command = [require_env_path("FLOWSIEVE_TEST_PROMTOOL", "the promtool program"), "test", "rules", "/dev/stdin"]
    process = subprocess.run(command, input=json.dumps(document), capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
