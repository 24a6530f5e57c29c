"""Each package is used through the interface that its `__init__.pyi` declares."""

import ast
import pkgutil
from importlib import import_module
from pathlib import Path

import pytest

import flowsieve

ROOT = Path(flowsieve.__file__).parents[1]
PACKAGES = [
    module.name
    for module in pkgutil.walk_packages(flowsieve.__path__, "flowsieve.")
    if module.ispkg and not module.name.startswith("flowsieve.cli")
]
PRIVATE_PACKAGES = (
    "flowsieve.behavior.state",
    "flowsieve.console.access",
    "flowsieve.detector.behavior",
    "flowsieve.flows.parsers.envelopes",
    "flowsieve.incidents.findings",
    "flowsieve.incidents.sinks.notifications",
)
"""They export nothing: only the enclosing package uses their modules."""


def list_imported_modules(path):
    """Return the dotted name of every flowsieve module or package that the source file at `path` imports."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    return [name for name in names if name.startswith("flowsieve.")]


@pytest.mark.parametrize("package_name", [name for name in PACKAGES if name not in PRIVATE_PACKAGES])
def test_package_exports_resolve(package_name):
    package = import_module(package_name)
    assert [name for name in package.__all__ if not hasattr(package, name)] == []


def test_packages_import_each_other_only_through_interfaces():
    violations = []
    for path in (ROOT / "flowsieve").rglob("*.py"):
        own_package = path.relative_to(ROOT).parts[1]
        for name in list_imported_modules(path):
            parts = name.split(".")
            module_path = ROOT.joinpath(*parts[:-1], f"{parts[-1]}.py")
            is_module = module_path.name in {entry.name for entry in module_path.parent.glob("*.py")}
            if is_module and parts[1] not in (own_package, "cli"):
                violations.append(f"{path.relative_to(ROOT)} imports {name}")
    assert violations == []
