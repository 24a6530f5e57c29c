"""The dashboards' files and `dashboards write`. Every query also runs in tests/deploy/test_stack.py."""

import json
import subprocess

import pytest
import yaml

from flowsieve.common import InputError
from flowsieve.dashboards import DashboardSettings, render_dashboards
from tests.dashboards.support import GRAFANA, get_data_source_uids, get_panels, run_dashboards_command
from tests.support import require_env_path, run_cli

PANEL_TYPES = ("stat", "bargauge", "timeseries", "table", "text")


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_provisioned_files_match_generated_files(tmp_path):
    run_cli("dashboards", "write", tmp_path)
    assert read_directory(tmp_path) == read_directory(GRAFANA / "dashboards"), (
        "run: flowsieve dashboards write grafana/dashboards"
    )


@pytest.mark.parametrize("name", ["security", "pipeline", "model"])
def test_panels_have_unit_description_source_and_no_overlap(name):
    dashboard = render_dashboards()[name]
    files = (GRAFANA / "provisioning/datasources").iterdir()
    sources = [source for path in files for source in yaml.safe_load(path.read_text())["datasources"]]
    assert get_data_source_uids(dashboard) == {
        source["uid"] for source in sources if name == "security" or source["type"] == "prometheus"
    }
    assert dashboard["uid"] == f"flowsieve-{name}"
    assert "$sensor" in json.dumps(dashboard["panels"]) and dashboard["templating"]["list"][0]["name"] == "sensor"
    assert all(panel["description"] and panel["fieldConfig"]["defaults"]["unit"] for panel in get_panels(dashboard))
    assert len({panel["id"] for panel in dashboard["panels"]}) == len(dashboard["panels"])
    boxes = [panel["gridPos"] for panel in dashboard["panels"]]
    cells = [(box["x"] + x, box["y"] + y) for box in boxes for x in range(box["w"]) for y in range(box["h"])]
    assert len(cells) == len(set(cells)) == 24 * (max(y for _, y in cells) + 1)


def list_field_configs(panel):
    """Return the panel's default field configuration, and each override property in that form."""
    field_config = panel.get("fieldConfig", {"defaults": {}, "overrides": []})
    configs = [field_config["defaults"]]
    for entry in (entry for override in field_config["overrides"] for entry in override["properties"]):
        group, _, name = entry["id"].rpartition(".")
        if name != "links":  # the schema gives data links the type of dashboard links
            configs.append({group: {name: entry["value"]}} if group else {name: entry["value"]})
    return configs


def test_dashboard_json_satisfies_grafana_types(tmp_path):
    tools = require_env_path(
        "FLOWSIEVE_TEST_GRAFANA_SCHEMA", "a directory where npm has installed @grafana/schema and typescript"
    )
    (tmp_path / "node_modules").symlink_to(tools / "node_modules")
    # JSON has no enums, so each one stands for its values.
    lines = [
        'import type { Dashboard, FieldConfig, GraphFieldConfig, TableFieldOptions } from "@grafana/schema";',
        "type Plain<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Plain<T[K]> } : T;",
    ]
    for kind in PANEL_TYPES:
        (path,) = tools.glob(f"node_modules/@grafana/schema/dist/types/raw/composable/{kind}/panelcfg/x/*.d.ts")
        lines.append(f'import type {{ Options as {kind} }} from "{str(path).removesuffix(".d.ts")}";')
    without_store = render_dashboards(DashboardSettings(store_source_uid=None))["security"]
    for dashboard in [*render_dashboards().values(), without_store]:
        lines.append(f"({json.dumps(dashboard, indent=1)}) satisfies Plain<Dashboard>;")
        for panel in get_panels(dashboard):
            lines.append(f"({json.dumps(panel.get('options', {}))}) satisfies Partial<Plain<{panel['type']}>>;")
            custom_type = "Partial<TableFieldOptions>" if panel["type"] == "table" else "GraphFieldConfig"
            for field_config in list_field_configs(panel):
                lines.append(f"({json.dumps(field_config)}) satisfies Plain<FieldConfig>;")
                lines.append(f"({json.dumps(field_config.get('custom', {}))}) satisfies Plain<{custom_type}>;")
    lines += [
        "// @ts-expect-error",
        '({schemaVersion: 1, panels: [{type: "stat", titel: ""}]}) satisfies Plain<Dashboard>;',
    ]
    (tmp_path / "check.ts").write_text("\n".join(lines))
    options = "--noEmit --strict --skipLibCheck --module preserve --target es2022 check.ts"
    process = subprocess.run(
        [tools / "node_modules/.bin/tsc", *options.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout[:5000]


def write_security_dashboard(directory, *options):
    run_dashboards_command("write", directory, *options)
    return json.loads((directory / "security.json").read_text())


@pytest.mark.parametrize(
    ("options", "expected_uids"),
    [
        (["--data-source", "p"], {"p"}),
        (["--data-source", "p", "--store-data-source", "s"], {"p", "s"}),
        (["--store-data-source", "none"], {"flowsieve-prometheus"}),
    ],
)
def test_write_shows_a_notice_without_a_store_data_source(tmp_path, options, expected_uids):
    dashboard = write_security_dashboard(tmp_path, *options, "--console-url", "https://console.example")
    assert get_data_source_uids(dashboard) == expected_uids
    notices = [panel["options"]["content"] for panel in get_panels(dashboard) if panel["type"] == "text"]
    assert len(notices) == (0 if "s" in expected_uids else 2)
    assert all("PostgreSQL" in notice and "https://console.example/" in notice for notice in notices)


def test_write_encodes_the_console_url(tmp_path):
    text = json.dumps(write_security_dashboard(tmp_path, "--console-url", "https://[::1]:8443/a b/$sensor/"))
    assert "https://[::1]:8443/a%20b/%24sensor/hosts/${__value.raw:percentencode}" in text
    assert "127.0.0.1:8080" not in text


@pytest.mark.parametrize(
    "url",
    ["console:8080", "javascript:alert(1)", "http://u:hunter2@host", "http://host?token=hunter2", "http://host#a"],
)
def test_write_refuses_a_bad_console_url(tmp_path, url):
    with pytest.raises(InputError, match="--console-url takes") as error:
        run_dashboards_command("write", tmp_path, "--console-url", url)
    assert "hunter2" not in str(error.value)
    assert not list(tmp_path.iterdir())
