"""Static validation of generated code (section III-C4). Anything outside the allowlists is rejected before it runs."""

import ast
import builtins
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from flowsieve.trainer.autodp.errors import ContractError
from flowsieve.trainer.autodp.transform import UNKNOWN_CATEGORY

_MAX_PROGRAM_LENGTH = 40_000
_CODE_FENCE = "```"
_FUNCTION_DEFINITION = re.compile(r"^def ", re.MULTILINE)
_MAX_QUOTED_LENGTH = 100

_ALLOWED_MODULES = ("math", "numpy", "pandas")
_SAMPLERS_BY_MODULE = {
    "over_sampling": ("RandomOverSampler", "SMOTE", "ADASYN"),
    "under_sampling": ("RandomUnderSampler", "TomekLinks", "EditedNearestNeighbours"),
    "combine": ("SMOTETomek", "SMOTEENN"),
}
_HYBRID_COMPONENTS = {"SMOTETomek": ("SMOTE", "TomekLinks"), "SMOTEENN": ("SMOTE", "EditedNearestNeighbours")}

_ALLOWED_SYNTAX = (
    *(ast.Module, ast.Import, ast.ImportFrom, ast.alias, ast.FunctionDef, ast.arguments, ast.arg, ast.Lambda),
    *(ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Delete, ast.Expr, ast.Pass, ast.Break, ast.Continue),
    *(ast.For, ast.While, ast.If, ast.Try, ast.ExceptHandler, ast.Raise, ast.Assert, ast.NamedExpr, ast.IfExp),
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.boolop, ast.operator, ast.unaryop, ast.cmpop),
    *(ast.Dict, ast.Set, ast.List, ast.Tuple, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
    *(ast.comprehension, ast.Call, ast.keyword, ast.JoinedStr, ast.FormattedValue, ast.Constant, ast.Attribute),
    *(ast.Subscript, ast.Slice, ast.Starred, ast.Name, ast.expr_context),
)
_BUILTIN_NAMES = """
    abs all any bool dict divmod enumerate filter float frozenset int isinstance iter len list map max min next object
    pow range reversed round set slice sorted str sum tuple zip
    Exception IndexError KeyError RuntimeError TypeError ValueError
"""
_ATTRIBUTE_NAMES = """
    add append clear copy count difference discard endswith extend get index insert intersection issubset items join
    keys lower pop remove setdefault sort split startswith strip union update upper values
    abs all allclose any arange argmax argmin argsort array array_equal asarray astype bincount bool_ ceil clip
    column_stack concatenate corrcoef cumsum dot dtype empty flatnonzero flatten float32 float64 floor full hstack inf
    int64 intersect1d isclose isfinite isin isinf isnan issubdtype item kind lexsort log log1p max maximum mean median
    min minimum nan nan_to_num nanmedian ndarray ndim nonzero number ones percentile quantile ravel repeat reshape round
    setdiff1d shape size sqrt stack std sum T tolist unique var vstack where zeros
    DataFrame Index Series api assign at attrs between columns concat corr corrwith drop drop_duplicates dropna dtypes
    duplicated eq equals fillna ge get_dummies get_loc groupby gt head iat idxmax iloc is_bool_dtype is_numeric_dtype
    is_object_dtype is_string_dtype isna le loc lt map mask mode name ne notna nunique rank reindex rename replace
    reset_index select_dtypes skew sort_index sort_values str tail to_dict to_frame to_list to_numeric to_numpy types
    value_counts cat codes factorize
    categories_ classes_ feature_importances_ fit fit_resample fit_transform get_feature_names_out mean_
    sample_indices_ scale_ transform
"""
_FORBIDDEN_NAMES = set(dir(builtins)) - set(_BUILTIN_NAMES.split())
_ALLOWED_ATTRIBUTES = set(_ATTRIBUTE_NAMES.split())


def get_sampler_imports(family: str) -> list[str]:
    """Return the qualified names of the imbalanced-learn classes that the resampling `family` may use."""
    family_samplers = (family, *_HYBRID_COMPONENTS.get(family, ()))
    return [
        f"imblearn.{module}.{sampler}"
        for module, samplers in _SAMPLERS_BY_MODULE.items()
        for sampler in samplers
        if sampler in family_samplers
    ]


def describe_restrictions(allowed_imports: Collection[str]) -> str:
    """Return the prompt's summary of the allowlists. `allowed_imports` are the qualified names for `from` imports."""
    return (
        f"You may import {', '.join(_ALLOWED_MODULES)}, and with `from` these: {', '.join(allowed_imports)}. "
        "Use only plain functions and everyday data methods: no classes, with, files, print, type, getattr, eval, "
        "query, apply or random. Answer with the code block alone, and add no comments, examples or explanation."
    )


def extract_program(reply_text: str) -> str:
    """Return the fenced code block in `reply_text`, or all of the text if it has no fence.

    Beside a block that defines functions, one that does not is a usage example, and is ignored.

    Raises:
        ContractError: There are several other code blocks.
    """
    code_blocks = reply_text.split(_CODE_FENCE)[1::2]
    code_blocks = list(filter(_FUNCTION_DEFINITION.search, code_blocks)) or code_blocks
    if len(code_blocks) > 1:
        raise ContractError(f"the answer must be one Python code block, not {len(code_blocks)}")
    code = reply_text
    if code_blocks:
        _language_tag, _, code = code_blocks[0].partition("\n")
    return code.strip() + "\n"


def quote_source_line(code: str, line_number: int | None) -> str:
    """Return a clause for a diagnostic that quotes line `line_number` of `code`, or "" if there is no such line.

    A repair prompt does not contain the rejected program, so a line number alone would tell the LLM nothing.
    """
    lines = code.split("\n")
    if line_number is None or not 0 < line_number <= len(lines):
        return ""
    return f", in `{lines[line_number - 1].strip()[:_MAX_QUOTED_LENGTH]}`"


def validate_program(
    code: str, function_name: str, parameter_names: Sequence[str], allowed_imports: Collection[str]
) -> ast.Module:
    """Return the syntax tree of `code`.

    Args:
        function_name: The function that `code` must define exactly once, with `parameter_names`.
        allowed_imports: The qualified names that `from` may import.

    Raises:
        ContractError: `code` is too long or invalid, uses anything outside the allowlists, or lacks the function.
    """
    if len(code) > _MAX_PROGRAM_LENGTH:
        raise ContractError(f"the program is over {_MAX_PROGRAM_LENGTH:,} characters")
    try:
        tree = ast.parse(code)
        compile(tree, "<generated>", "exec")  # reports errors that the parser accepts, and runs nothing
        ast.dump(tree)  # fails on nesting that would exceed the recursion limit in later steps
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        source_line = quote_source_line(code, getattr(error, "lineno", None))
        raise ContractError(f"the program is not valid Python: {error}{source_line}") from error
    line_numbers: dict[str, int | None] = {}  # of each violation's first occurrence
    for node in ast.walk(tree):
        for violation in _find_violations(node, allowed_imports):
            line_numbers.setdefault(violation, getattr(node, "lineno", None))
    for node in tree.body:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not (is_docstring or isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.Assign)):
            line_numbers.setdefault("the top level may hold only imports, constants and functions", node.lineno)
    if line_numbers:
        diagnostics = (violation + quote_source_line(code, number) for violation, number in line_numbers.items())
        raise ContractError("; ".join(diagnostics))
    signatures = [
        [parameter.arg for parameter in node.args.args]
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and node.name == function_name
    ]
    if signatures != [list(parameter_names)]:
        raise ContractError(f"the program must define, once, {function_name}({', '.join(parameter_names)})")
    return tree


def get_constant(tree: ast.Module, name: str) -> Any:
    """Return the literal that `tree` assigns to `name`. Raise ContractError unless there is exactly one."""
    values = [node.value for node in tree.body if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name]
    try:
        (value,) = values
        return ast.literal_eval(value)
    except (ValueError, TypeError) as error:
        raise ContractError(f"the top level must assign a plain literal to {name}, once") from error


def find_name_conflicts(tree: ast.Module, other_tree: ast.Module) -> list[str]:
    """Return the top-level names of `tree` that `other_tree` defines differently, and so cannot share a module."""
    other_definitions = _collect_definitions(other_tree)
    return [
        name
        for name, definition in _collect_definitions(tree).items()
        if name in other_definitions and other_definitions[name] != definition
    ]


def _collect_definitions(tree: ast.Module) -> dict[str, str]:
    """Return a comparable form of the definition of each top-level name."""
    definitions: dict[str, str] = {}
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            definitions |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.FunctionDef):
            definitions[node.name] = ast.dump(node)
        elif isinstance(node, ast.Assign):
            names = [child.id for target in node.targets for child in ast.walk(target) if isinstance(child, ast.Name)]
            definitions |= dict.fromkeys(names, ast.dump(node))
    return definitions


def _find_violations(node: ast.AST, allowed_imports: Collection[str]) -> Iterator[str]:
    """Yield a diagnostic for each way in which `node` itself is outside the allowlists."""
    match node:
        case ast.Import(names=aliases):
            yield from (
                f"import {alias.name} is not allowed" for alias in aliases if alias.name not in _ALLOWED_MODULES
            )
        case ast.ImportFrom(module=module, names=aliases, level=level):
            qualified_names = (f"{'.' * level}{module}.{alias.name}" for alias in aliases)
            yield from (f"importing {name} is not allowed" for name in qualified_names if name not in allowed_imports)
        case ast.Name(id=name) if name in _FORBIDDEN_NAMES or name.startswith("__"):
            yield f"the name {name} is not allowed"
        case ast.Attribute(attr=name) if name not in _ALLOWED_ATTRIBUTES:
            yield f"the attribute .{name} is not allowed"
        case ast.Constant(value=str(text)) if re.search(r"__\w+__", text.replace(UNKNOWN_CATEGORY, "")):
            yield "text that names a special attribute is not allowed"
        case _ if not isinstance(node, _ALLOWED_SYNTAX):
            yield f"{type(node).__name__} syntax is not allowed"
