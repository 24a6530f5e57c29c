"""`flowsieve inspect`: summarizes flow files or a model bundle."""

import json
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from flowsieve.cli._options import Timezone, TunnelEndpoints
from flowsieve.common import format_count

_LINE_WIDTH = 110
_TITLE_WIDTH = 11


def run_command(
    paths: Annotated[
        list[str], typer.Argument(metavar="FILE|MODEL", help="Flow files, directories, patterns or -; or one bundle.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that holds the class.")] = None,
    benign: Annotated[str | None, typer.Option(metavar="CLASS", help="The class that is not an attack.")] = None,
    mapping: Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file that describes the format.")] = None,
    timezone: Timezone = None,
    tunnel_endpoint: TunnelEndpoints = None,
) -> None:
    """Summarize flow files or a model."""
    from flowsieve.features import select_portable_features
    from flowsieve.flows import ReadOptions
    from flowsieve.model import ONNX_FILE, is_bundle

    first_path = Path(paths[0])
    if len(paths) == 1 and (is_bundle(first_path) or (first_path / ONNX_FILE).exists()):
        summary = _summarize_bundle(first_path)
        sections = _format_bundle_summary(summary)
    else:
        from flowsieve.flows.dataset import summarize_files
        from flowsieve.flows.sources import parse_tunnel_endpoints

        options = ReadOptions(label, benign, mapping, timezone, parse_tunnel_endpoints(tunnel_endpoint))
        summary = summarize_files(paths, options, select_portable_features())
        sections = _format_file_summary(summary)
    if as_json:
        print(json.dumps(summary))
        return
    for title, text in sections:
        # Column and class names come from the file, and could hold terminal control sequences.
        printable_text = "".join(character if character.isprintable() else "?" for character in text)
        indent = title.ljust(_TITLE_WIDTH)
        print(textwrap.fill(printable_text, _LINE_WIDTH, initial_indent=indent, subsequent_indent=" " * _TITLE_WIDTH))


def _summarize_bundle(directory: Path) -> dict[str, Any]:
    from flowsieve.model import Bundle

    bundle = Bundle.read(directory)
    manifest = bundle.manifest
    return {
        "model": bundle.id,
        "method": manifest.method,
        "features": [column.name for column in manifest.plan.inputs],
        "matrix_columns": [feature.name for feature in manifest.plan.features],
        "classes": manifest.classes,
        "benign": manifest.benign,
        "threshold": manifest.decision.get_operating_point().threshold,
        "accepts_sampled": manifest.plan.accepts_sampled,
        "training": manifest.training,
    }


def _format_bundle_summary(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the title and text of each section."""
    classes = (_mark_benign(name, name == summary["benign"]) for name in summary["classes"])
    training_items = (
        f"{name} {value}" for name, value in summary["training"].items() if isinstance(value, str | int | float)
    )
    reset = summary["training"].get("threshold_reset")
    reset_note = f", reset at {reset['time']} from {reset['flows']:,} flows" if reset else ""
    return [
        ("Model", f"{summary['model']}, trained by {summary['method']}"),
        ("Classes", ", ".join(classes)),
        ("Threshold", f"{summary['threshold']:.6g}{reset_note}"),
        ("Features", f"{len(summary['features'])}: {', '.join(summary['features'])}"),
        ("Scores", "whole and sampled flows" if summary["accepts_sampled"] else "whole flows, not sampled ones"),
        ("Training", ", ".join(training_items)),
    ]


def _format_file_summary(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the title and text of each section."""
    name_counts = ", ".join(f"{count:,} {protocol.upper()}" for protocol, count in summary["names"].items())
    name_sections = [("Names", f"{name_counts} records, which behavior detection uses")] if name_counts else []
    note_sections = [("Note", note) for note in summary["notes"]]
    if not summary["flows"]:
        return [
            ("Rows", "no flows; read these logs together with the sensor's flow log"),
            *name_sections,
            *note_sections,
        ]
    has_pairs = summary["flows"] != summary["rows"]
    flow_count_text = f", which make {format_count(summary['flows'], 'flow')}" if has_pairs else ""
    sections = [
        ("Format", summary["format"]),
        ("Rows", f"{summary['rows']:,} usable{flow_count_text}; {summary['rejected']:,} rejected"),
        ("Label", summary["label"] or "none"),
    ]
    if class_counts := summary["classes"]:
        classes = (_mark_benign(f"{name} {count:,}", name == summary["benign"]) for name, count in class_counts.items())
        sections.append(("Classes", ", ".join(classes)))
    if missing_features := summary["missing_portable_features"]:
        portability = f"no: it cannot give {', '.join(missing_features)}"
    else:
        portability = "yes: models from --features flow can score it"
    return [
        *sections,
        ("Features", f"{len(summary['features'])}: {', '.join(summary['features'])}"),
        ("Left out", ", ".join(f"{name} ({reason})" for name, reason in summary["excluded"].items()) or "nothing"),
        ("Portable", portability),
        *name_sections,
        *note_sections,
    ]


def _mark_benign(text: str, is_benign: bool) -> str:
    return f"{text} (benign)" if is_benign else text
