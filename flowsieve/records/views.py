"""Deriving views: structs that decode only some fields of a record.

A decoder skips the JSON of the other fields without validating it or allocating objects for it, and a view that is
forwarded to another process is smaller than the record. Type checkers cannot follow the derivation, so a module
declares each view to them as an alias of the complete record.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct


def derive_view(
    name: str,
    record_type: type[Struct],
    field_names: Iterable[str],
    overrides: Mapping[str, tuple[Any, Any]] | None = None,
    base: type[Struct] = Struct,
    frozen: bool = False,
) -> type[Struct]:
    """Return a struct type with some fields of `record_type`, including their constraints and defaults.

    Args:
        name: The name of the new type.
        record_type: The complete record.
        field_names: The fields to decode.
        overrides: `(type, default)` for each field that the view declares differently, such as a nested view.
        base: A struct without fields that supplies methods.
        frozen: Whether the instances are immutable, and so hashable.
    """
    definitions = {field.name: (field.type, field.default) for field in msgspec.structs.fields(record_type)}
    definitions.update(overrides or {})
    fields = [(field_name, *definitions[field_name]) for field_name in field_names]
    module = record_type.__module__
    return msgspec.defstruct(name, fields, bases=(base,), module=module, frozen=frozen, kw_only=True, gc=False)
