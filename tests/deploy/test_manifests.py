"""What can be checked of the deployment files without a container engine, a cluster or a running systemd."""

import json
import os
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from flowsieve.kafka import DEFAULT_PARTITION_COUNT
from flowsieve.llm.hub_model import RECOMMENDED_MODEL
from tests.support import require_env_path, run_cli

ROOT = Path(__file__).parents[2]
STRICT_KUBERNETES = """
import json, sys
import kubernetes_validate
from cloudcoil.models.keda.v1alpha1 import ScaledObject

for resource in json.load(sys.stdin):
    if resource["kind"] == "ScaledObject":  # the model drops fields that it does not know
        assert ScaledObject(**resource).model_dump(by_alias=True, exclude_unset=True, mode="json") == resource
    else:
        kubernetes_validate.validate(resource, "1.34", strict=True)
"""


def run_tool(name, *arguments, **options):
    program = require_env_path(
        f"FLOWSIEVE_TEST_{name}", f"the program that .ci/deploy-tools installs for {name.lower()}"
    )
    process = subprocess.run([program, *arguments], cwd=ROOT, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


@pytest.fixture(scope="module")
def services():
    """As Compose itself reads them."""
    process = run_tool("COMPOSE", "--env-file", os.devnull, "--profile", "*", "config", "--format", "json")
    assert not process.stderr
    return json.loads(process.stdout)["services"]


def test_stack_script_reads_the_same_commands_as_compose(services):
    script_services = runpy.run_path(ROOT / "scripts/stack")["read_services"](["llm", "summaries"])
    assert script_services.keys() == services.keys()
    for name, service in services.items():
        for key in ("entrypoint", "command"):
            assert script_services[name].get(key) == service[key], name


def test_compose_pins_images_binds_loopback_and_has_health_checks(services):
    for name, service in services.items():
        assert "build" in service or re.search(r":\D*\d+(\.\d+\.\d+|\d{3}|\.\d+-bookworm)$", service["image"]), name
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}, name
        assert not [key for key in service.get("environment", {}) if re.search("PASSWORD(?!_FILE)", key)], name
        assert "healthcheck" in service or "restart" not in service or name == "replay", name
    assert services["grafana"]["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"
    assert not {"ports", "container_name"} & services["detector"].keys(), "either would stop --scale"


def test_compose_publishes_no_database_and_mounts_each_secret_only_where_needed(services):
    assert {name for name, service in services.items() if "ports" in service} == {
        "kafka",
        "console",
        "prometheus",
        "grafana",
    }
    readers = {}
    for name, service in services.items():
        for volume in service.get("volumes", []):
            if volume["source"].endswith("-secret") and name != "passwords":
                assert volume["read_only"], name
                readers.setdefault(volume["source"], set()).add(name)
    assert readers == {
        "postgres-secret": {"postgres", "database"},
        "store-secret": {"database", "incidents", "console"},
        "grafana-secret": {"database", "grafana"},
        "console-secret": {"console"},
    }


def test_compose_confines_the_recommended_llm_and_summarizes_without_a_model(services):
    repository, _, quantization = services["llm"]["command"][1].partition(":")
    assert repository == RECOMMENDED_MODEL.repository and RECOMMENDED_MODEL.filename.endswith(f"-{quantization}.gguf")
    for name in ("llm", "router", "summarizer"):
        assert services[name]["read_only"] and services[name]["cap_drop"] == ["ALL"], name
    summarizer = services["summarizer"]
    assert summarizer["command"] == [
        argument for argument in services["router"]["command"] if "/models" not in argument
    ]
    assert summarizer["depends_on"].keys() == {"llm", "topics"}


def test_passwords_are_random_and_survive_a_restart(tmp_path, capsys):
    create_passwords = runpy.run_path(ROOT / "deploy/compose/create_passwords.py")["main"]
    directories = [tmp_path / name for name in ("postgres", "store", "grafana", "console")]
    runs = []
    for _ in range(2):
        for directory in directories:
            directory.mkdir(exist_ok=True)
        create_passwords(*map(str, directories))
        runs.append([(directory / "password").read_text() for directory in directories])
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == len(directories)
    output = capsys.readouterr().out
    assert not [password for password in runs[0] if len(password) < 32 or password in output]


def test_grafana_settings_disable_outbound_requests(services):
    settings = services["grafana"]["environment"]
    disabling = ["PLUGINS_PREINSTALL_DISABLED", "PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED", "SECURITY_DISABLE_GRAVATAR"]
    enabling = ["ANALYTICS_REPORTING_ENABLED", "ANALYTICS_CHECK_FOR_UPDATES", "ANALYTICS_CHECK_FOR_PLUGIN_UPDATES"]
    assert {settings[f"GF_{name}"] for name in disabling} == {"true"}
    assert {settings[f"GF_{name}"] for name in [*enabling, "NEWS_NEWS_FEED_ENABLED"]} == {"false"}


def test_compose_mounts_and_build_targets_exist(services):
    stages = re.findall(r"(?m)^FROM \S+ AS (\S+)$", (ROOT / "deploy/Dockerfile").read_text())
    for service in services.values():
        assert all(Path(volume["source"]).is_dir() for volume in service.get("volumes", []) if volume["type"] == "bind")
        assert "build" not in service or service["build"]["target"] in stages
        if "FLOWSIEVE_STORE" in service.get("environment", {}):
            assert service["build"]["target"] == "console"


def test_grafana_provisioning_matches_compose(services):
    mounts = {volume["target"]: Path(volume["source"]) for volume in services["grafana"]["volumes"]}
    (provider,) = yaml.safe_load((mounts["/etc/grafana/provisioning/dashboards"] / "flowsieve.yml").read_text())[
        "providers"
    ]
    home = Path(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (mounts[provider["options"]["path"]] / home.relative_to(provider["options"]["path"])).is_file()
    (source,) = yaml.safe_load((mounts["/etc/grafana/provisioning/datasources"] / "prometheus.yml").read_text())[
        "datasources"
    ]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    scraping = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())
    assert source["jsonData"]["timeInterval"] == scraping["global"]["scrape_interval"]


def test_prometheus_rules_are_valid_tested_and_documented():
    run_tool("PROMTOOL", "check", "config", "deploy/prometheus/prometheus.yml")
    run_tool("PROMTOOL", "test", "rules", "tests/deploy/rules.test.yml", "tests/deploy/rules-hourly.test.yml")
    (group,) = yaml.safe_load((ROOT / "deploy/prometheus/rules.yml").read_text())["groups"]
    cases = yaml.safe_load((ROOT / "tests/deploy/rules.test.yml").read_text())["tests"]
    fired = {check["alertname"] for case in cases for check in case["alert_rule_test"] if "exp_alerts" in check}
    runbook = re.findall(r"(?m)^### (Flowsieve\w+)$", (ROOT / "docs/monitoring.md").read_text())
    assert {rule["alert"] for rule in group["rules"]} == fired == set(runbook)


def test_kubernetes_manifests_match_the_api_and_the_cli():
    objects = list(yaml.safe_load_all(run_tool("KUSTOMIZE", "build", "deploy/kubernetes").stdout))
    run_tool("KUBERNETES_PYTHON", "-c", STRICT_KUBERNETES, input=json.dumps(objects))
    (shared_variables,) = (resource["data"] for resource in objects if resource["kind"] == "ConfigMap")
    settings = {}
    for resource in (resource for resource in objects if resource["kind"] == "Deployment"):
        pod = resource["spec"]["template"]["spec"]
        (init_container,) = pod["initContainers"]
        (main_container,) = pod["containers"]
        for name, container in {"topics": init_container, resource["metadata"]["name"]: main_container}.items():
            environment = (
                os.environ | shared_variables | {entry["name"]: entry["value"] for entry in container.get("env", [])}
            )
            settings[name] = json.loads(run_cli("settings", "--", *container["args"], env=environment).stdout)
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert container["envFrom"][0]["configMapRef"]["name"] in [other["metadata"]["name"] for other in objects]
        assert (
            settings[resource["metadata"]["name"]]["metrics"]
            == f"0.0.0.0:{main_container['ports'][0]['containerPort']}"
        )
        assert {"startupProbe", "readinessProbe", "livenessProbe"} <= main_container.keys()
    (scaling,) = (resource["spec"] for resource in objects if resource["kind"] == "ScaledObject")
    detector = settings[scaling["scaleTargetRef"]["name"]]
    trigger = scaling["triggers"][0]["metadata"]
    assert (trigger["bootstrapServers"], trigger["topic"]) == (detector["bootstrap"], f"{detector['prefix']}.flows")
    assert trigger["consumerGroup"] == f"{detector['prefix']}.detector"
    assert scaling["maxReplicaCount"] == settings["topics"]["partitions"] == DEFAULT_PARTITION_COUNT


def test_kubernetes_overlay_needs_no_model_and_no_claim():
    text = run_tool("KUSTOMIZE", "build", "deploy/kubernetes-no-model").stdout
    assert "models" not in text
    (detector,) = (
        resource["spec"]["template"]["spec"]["containers"][0]
        for resource in yaml.safe_load_all(text)
        if (resource["kind"], resource["metadata"]["name"]) == ("Deployment", "flowsieve-detector")
    )
    assert detector["args"] == ["detect"]
    assert [mount["mountPath"] for mount in detector["volumeMounts"]] == ["/tmp"]


def test_kubernetes_console_overlay_gives_the_store_to_incidents_and_the_console():
    objects = list(yaml.safe_load_all(run_tool("KUSTOMIZE", "build", "deploy/kubernetes-console").stdout))
    run_tool("KUBERNETES_PYTHON", "-c", STRICT_KUBERNETES, input=json.dumps(objects))
    assert {resource["metadata"].get("namespace") for resource in objects if resource["kind"] != "Namespace"} == {
        "flowsieve"
    }
    pods = {
        resource["metadata"]["name"]: resource["spec"]["template"]
        for resource in objects
        if resource["kind"] == "Deployment"
    }
    detector, incidents, console = (
        pods[f"flowsieve-{name}"]["spec"]["containers"][0] for name in ("detector", "incidents", "console")
    )
    assert detector["image"] != incidents["image"] == console["image"]
    secrets = {"url": "postgresql://db.example.com/flowsieve", "urls": "json://chat.example.com"}

    def read_settings(container):
        variables = {"FLOWSIEVE_BOOTSTRAP": "kafka:9092"}
        for entry in container["env"]:
            variables[entry["name"]] = entry.get("value") or secrets.get(entry["valueFrom"]["secretKeyRef"]["key"], "")
        return json.loads(run_cli("settings", "--", *container["args"], env=os.environ | variables).stdout)

    incident_settings, console_settings = read_settings(incidents), read_settings(console)
    assert incident_settings["notify"]
    assert "db.example.com" in incident_settings["store"] == console_settings["store"]
    assert console_settings["listen"] == f"0.0.0.0:{console['ports'][0]['containerPort']}"
    assert console["securityContext"] == incidents["securityContext"]
    (service,) = (resource["spec"] for resource in objects if resource["kind"] == "Service")
    selected_pods = [
        name for name, pod in pods.items() if service["selector"].items() <= pod["metadata"]["labels"].items()
    ]
    assert selected_pods == ["flowsieve-console"]


@pytest.mark.parametrize("command", ["detect", "incidents", "console", "replay", "route"])
def test_systemd_unit_is_valid(command, tmp_path):
    source_directory = ROOT / "deploy/systemd"
    unit = tmp_path / f"flowsieve@{command}.service"
    files = {unit: source_directory / "flowsieve@.service"}
    files |= {tmp_path / path.relative_to(source_directory): path for path in source_directory.glob(f"{unit.name}.d/*")}
    for path, source_path in files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(source_path.read_text().replace("/opt/flowsieve/bin/flowsieve", str(ROOT / "deploy/launcher")))
    assert unit.name not in run_tool("SYSTEMD_ANALYZE", "verify", unit).stderr  # it only warns of unknown keys
    run_tool("SYSTEMD_ANALYZE", "security", "--offline=true", "--threshold=25", unit)

    text = "".join(path.read_text() for path in files).replace("${CREDENTIALS_DIRECTORY}", str(tmp_path))
    config = (source_directory / "flowsieve.toml").read_text()
    (tmp_path / "settings").write_text(re.sub(r"(?m)^# (store|notify|console-url) =", r"\1 =", config))
    (tmp_path / "password").write_text("a password for this test")
    arguments = re.findall(r"(?m)^ExecStart=\S+ (.*)$", text)[-1].replace("%i", command)
    settings = json.loads(run_cli("settings", "--", *shlex.split(arguments)).stdout)
    if command in ("incidents", "console"):
        assert "\nUser=flowsieve-store\n" in text
        assert f"\nStateDirectory={Path(settings['store']).parent.relative_to('/var/lib')}\n" in text
    else:
        assert settings["bootstrap"]


def test_systemd_override_for_an_interface_grants_only_cap_net_raw(tmp_path):
    source_directory = ROOT / "deploy/systemd"
    unit = tmp_path / "flowsieve@replay.service"
    unit_text = (source_directory / "flowsieve@.service").read_text()
    unit.write_text(unit_text.replace("/opt/flowsieve/bin/flowsieve", str(ROOT / "deploy/launcher")))
    override = tmp_path / f"{unit.name}.d/interface.conf"
    override.parent.mkdir()
    override.write_text((source_directory / override.name).read_text())
    assert unit.name not in run_tool("SYSTEMD_ANALYZE", "verify", unit).stderr
    checks = json.loads(run_tool("SYSTEMD_ANALYZE", "security", "--offline=true", "--json=short", unit).stdout)
    exposures = {check["name"] for check in checks if check["set"] is False}
    assert {"AmbientCapabilities=", "RestrictAddressFamilies=~AF_PACKET"} <= exposures
    (capabilities,) = (name for name in exposures if name.startswith("CapabilityBoundingSet="))
    assert "RAW" in capabilities

    config = (source_directory / "flowsieve.toml").read_text()
    (tmp_path / "settings").write_text(
        config.replace("# interface =", "interface =").replace("\nfiles =", "\n# files =")
    )
    settings = json.loads(run_cli("settings", "--", "replay", "--config", tmp_path / "settings").stdout)
    assert settings["interface"] == ["eth1"]


@pytest.mark.parametrize("variable", ["CONSOLE=1", "OPTIONS=--console"])
def test_make_demo_installs_the_extra_for_the_console(variable, tmp_path):
    def list_commands(*variables):
        arguments = "make", "--dry-run", "demo", f"VENV={tmp_path}", *variables
        return subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True).stdout

    assert re.search(r"(?s)'\.\[train,console\]'.*flowsieve demo +--console", list_commands(variable))
    assert "console" not in list_commands().replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("spec", "expected_extras"),
    [("auto", "train,llm"), ("~/my models/it's.gguf", "train,llm"), ("http://127.0.0.1:9/v1?a=1&b#my model", "train")],
)
def test_make_demo_passes_the_llm_as_one_argument(spec, expected_extras, tmp_path):
    """Both programs of the environment are replaced by a script that prints its arguments."""
    (tmp_path / "bin").mkdir()
    for name in ("pip", "flowsieve"):
        (tmp_path / "bin" / name).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    command = "make", "--silent", "demo", f"VENV={tmp_path}", f"LLM={spec}"
    arguments = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    assert arguments[-4:] == [f".[{expected_extras}]", "demo", "--llm", spec.replace("~", os.environ["HOME"])]


def test_shell_scripts_pass_shellcheck():
    run_tool("SHELLCHECK", *ROOT.glob("deploy/install*"), "deploy/launcher", ".ci/deploy-tools", ".ci/make-base-image")


def test_detector_dependencies_have_arm64_wheels():
    # The image's Debian and Python versions.
    platform = ("--python-platform", "aarch64-manylinux_2_36", "--python-version", "3.11")
    arguments = (
        "pip",
        "compile",
        "pyproject.toml",
        "--constraint",
        "constraints.txt",
        "--only-binary",
        ":all:",
        *platform,
    )
    assert "numba==" in run_tool("UV", *arguments).stdout
