"""Running sigwood, the peer of `flowsieve analyze`, and converting its findings to incidents.

sigwood 1.2.0's hunt makes no network request: it uses the public suffix list that tldextract ships.
"""

import gzip
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from reference import ensure_peer_python

_CATEGORIES = {"beacon": "Beacon", "scan": "Scan", "exfil": "Exfiltration", "dns": "DNS tunnel"}
_SOURCE_KEYS = ("src", "src_ip")
_TARGET_KEYS = ("dst", "dst_ip")


def has_zeek_conn_log(directory: Path) -> bool:
    """Return whether `directory` has a compressed conn log with the file name and field names that sigwood reads."""
    for path in directory.glob("conn*.log*.gz"):
        with gzip.open(path, "rt") as file:
            return "id.orig_h" in file.read(4096)
    return False


def build_sigwood_command(zeek_directory: Path, work_directory: Path, home: str | None = None) -> list:
    """Return the command for a default hunt over `zeek_directory`, without the machine's own logs and settings."""
    settings = {"root": str(work_directory), "zeek_dir": str(zeek_directory.resolve()), "syslog_source": "off"}
    settings |= {"home_net": [home]} if home else {}
    config_path = work_directory / "sigwood.toml"
    config_path.write_text("[sigwood]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    python_path = ensure_peer_python("sigwood", "sigwood-requirements.txt")
    return [python_path, "-I", "-m", "sigwood", "hunt", "--all", "--quiet", "--format=json", f"--config={config_path}"]


def run_sigwood(zeek_directory: Path, home: str | None) -> list[dict]:
    """Return sigwood's findings as incidents: as in flowsieve, one for each source, category and severity.

    It gets only the conn logs, because its analysis of a day's dns.log did not finish in eleven CPU-minutes.
    """
    with tempfile.TemporaryDirectory() as work_directory:
        conn_directory = Path(work_directory, "zeek")
        conn_directory.mkdir()
        for path in zeek_directory.glob("conn*"):
            shutil.copy(path, conn_directory)
        command = build_sigwood_command(conn_directory, Path(work_directory), home)
        report = json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))
    incidents: dict[tuple, dict] = {}
    for finding in report["findings"]:
        evidence, category = finding["evidence"], _CATEGORIES.get(finding["detector"], finding["detector"])
        members = [evidence, *evidence.get("members", ())]
        targets = [{"ip": member[key]} for member in members for key in _TARGET_KEYS if member.get(key)]
        for src_ip in [evidence[key] for key in _SOURCE_KEYS if key in evidence] or evidence.get("querier_ips", ()):
            fields = {"src_ip": src_ip, "category": category, "severity": finding["severity"]}
            incident = incidents.setdefault(tuple(fields.values()), fields | {"top_targets": []})
            incident["top_targets"] += targets
            incident.setdefault("summary", finding["title"])
    return list(incidents.values())
