"""The statements that a summary is made of, from the TOML files in statements/, and which of them apply."""

import operator
import re
import tomllib
from collections.abc import Collection, Iterable
from functools import cache, cached_property
from pathlib import Path
from string import Formatter

from flowsieve.common import ImmutableModel
from flowsieve.router.summaries.evidence import IncidentEvidence, Service

_COMPARISON = re.compile(r"(\w+) ([<>]=?) ([0-9.]+)")
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Statement(ImmutableModel):
    """An entry of the catalog. statements/facts.toml describes the fields."""

    label: str = ""
    when: tuple[str, ...] = ()
    fallback: bool = False
    aside: bool = False
    text: str
    check: str = ""

    @cached_property
    def value_names(self) -> frozenset[str]:
        return frozenset(name for _, name, _, _ in Formatter().parse(self.text + self.check) if name)

    def applies_to(self, evidence: IncidentEvidence, value_names: Collection[str]) -> bool:
        """Return whether `evidence` meets every condition, and `value_names` has every value of the templates."""
        return self.value_names.issubset(value_names) and all(
            any(_evaluate_term(term, evidence) for term in condition.split(" | ")) for condition in self.when
        )


class _ServiceEntry(ImmutableModel):
    ports: tuple[int, ...]
    name: str
    group: str


class Catalog(ImmutableModel):
    """The merged contents of the TOML files."""

    services: tuple[_ServiceEntry, ...]
    openings: tuple[Statement, ...]
    facts: tuple[Statement, ...]
    explanations: tuple[Statement, ...]
    investigations: tuple[Statement, ...]
    responses: tuple[Statement, ...]

    @cached_property
    def services_by_port(self) -> dict[int, Service]:
        return {port: Service(entry.name, entry.group) for entry in self.services for port in entry.ports}


@cache
def load_catalog() -> Catalog:
    """Return the catalog that ships with the package."""
    tables: dict[str, object] = {}
    for path in Path(__file__).with_name("statements").glob("*.toml"):
        tables |= tomllib.loads(path.read_text(encoding="utf-8"))
    return Catalog.model_validate(tables)


def select_statements(
    statements: Iterable[Statement], evidence: IncidentEvidence, value_names: Collection[str]
) -> dict[str, Statement]:
    """Return the first applicable statement of each label, in their order. Fallbacks count only if no other applies."""
    applicable = [statement for statement in statements if statement.applies_to(evidence, value_names)]
    statements_by_label: dict[str, Statement] = {}
    for statement in [statement for statement in applicable if not statement.fallback] or applicable:
        statements_by_label.setdefault(statement.label, statement)
    return statements_by_label


def _evaluate_term(term: str, evidence: IncidentEvidence) -> bool:
    if comparison := _COMPARISON.fullmatch(term):
        name, symbol, threshold = comparison.groups()
        return name in evidence.measurements and _OPERATORS[symbol](evidence.measurements[name], float(threshold))
    return term[1:] not in evidence.traits if term.startswith("!") else term in evidence.traits
