"""Decides from a record's label cells which class it has, and whether that is an attack."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from flowsieve.flows.mapping.formats import FlowFormat
from flowsieve.flows.mapping.redaction import redact_identifiers
from flowsieve.flows.mapping.values import MISSING_MARKERS, normalize_category
from flowsieve.flows.schema import ReadOptions

DEFAULT_BENIGN_CLASS = "Benign"
_DEFAULT_ATTACK_CLASS = "Attack"

# These sets and patterns are for results of `normalize_label`.
BENIGN_LABELS = frozenset(
    {"normal", "benign", "benigntraffic", "normaltraffic", "legitimate", "legit", "nonattack", "clean"}
)
_FALSE_LABELS = frozenset({"0", "false", "no"})
_TRUE_LABELS = frozenset({"1", "true", "yes"})
BINARY_LABELS = _FALSE_LABELS | _TRUE_LABELS
_GENERIC_ATTACK_LABELS = frozenset({"attack", "malicious", "anomaly", "anomalous", "abnormal"})
_NEGATED_ATTACK_PATTERN = re.compile("no[nt]?(an?)?(attack|malicious|anomaly|anomalous|malware|threat|intrusion)")
_PLACEHOLDER_LABELS = frozenset({"", "none"})
_UNKNOWN_LABELS = frozenset({"unknown", "background", "unlabeled", "unlabelled", "undefined"})

_WORD_PATTERN = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LEADING_WORDS = frozenset({"flow", "from", "to"})
"""The words before the class in a label such as `flow=From-Normal-V42`."""
_NEGATION_PATTERN = re.compile("no[nt]?|ab|un|fake|mimic.*|like|looking|malicious|abnormal")
_ATTACK_WORD_PATTERN = re.compile(
    ".*(attack|scan|flood|dos|bot|exploit|brute|inject|spoof|exfil|tunnel|malware|anomal|intrusion|probe|recon).*"
)

_DASH_PATTERN = re.compile("\u00ef\u00bf\u00bd|[\ufffd\u2013\u2014\x96]")
"""CICIDS2017's dash arrives as an undecodable byte, an en dash, or a replacement character that was decoded twice."""


class LabelRole(Enum):
    """How far a label column can overrule a more informative one. A 0 in a record's last label is always benign."""

    CLASS = auto()
    """The name of a benign class makes the record benign. A 0 does not, since it may be the number of a class."""
    VERDICT = auto()
    """So does a 0, unless another column says that the record is an attack."""
    AMBIGUOUS = auto()
    """The column's name does not say that it is a label, so it overrules nothing."""


class _Meaning(Enum):
    BENIGN = auto()
    FALSE = auto()
    BENIGN_COMPOUND = auto()
    """A name such as `benign-dns`, which is benign unless another cell says otherwise."""
    PLACEHOLDER = auto()
    """No attack, as in `none` or `---`, unless another cell says otherwise."""
    UNKNOWN = auto()
    ATTACK = auto()
    """An attack of no particular class, as in `Malicious` or `1`."""
    NUMBER = auto()
    NAME = auto()


class _Cell(NamedTuple):
    label: str
    meaning: _Meaning
    role: LabelRole


def normalize_label(label: str) -> str:
    """Return the case-folded letters and digits of `label`. Labels with equal results are the same class."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", label).casefold()))


def classify_cells(
    texts: Sequence[str], roles: Sequence[LabelRole], flow_format: FlowFormat, options: ReadOptions
) -> tuple[str | None, bool | None]:
    """Return the LABEL and ATTACK of a record.

    Args:
        texts: The record's label cells, most informative first, with an empty string for a null.
        roles: The role of each cell's column.
        flow_format: Gives the class patterns and the default benign class.
        options: The user's choice of label column and benign class.
    """
    cells = [
        _Cell(label, _interpret_label(label, options.benign), role)
        for text, role in zip(texts, roles, strict=True)
        if (label := _parse_cell(text, flow_format, options.benign))
    ]
    if not cells:
        return None, None
    # The user's column alone names the class. The others only decide whether a name is that of an attack.
    naming_cells = cells[:1] if options.label else cells
    if options.label and cells[0].meaning in (_Meaning.BENIGN, _Meaning.FALSE, _Meaning.ATTACK, _Meaning.NUMBER):
        cells = naming_cells
    if _is_code(options.benign or "") and (code_cell := next((c for c in naming_cells if _is_code(c.label)), None)):
        # The user gave the benign class as a code, so the codes are the classes.
        is_benign = code_cell.label.lower() == normalize_category(options.benign or "").lower()
        return code_cell.label, not (is_benign or _find_cell(cells, _Meaning.BENIGN))

    is_attack = _decide_is_attack(cells)
    if is_attack is None:
        return None, None
    if is_attack:
        cell = _find_cell(naming_cells, _Meaning.NAME)
        cell = cell or _find_cell(cells, _Meaning.NAME, _Meaning.ATTACK, _Meaning.NUMBER)
        return _DEFAULT_ATTACK_CLASS if not cell or cell.label.lower() in _TRUE_LABELS else cell.label, True
    cell = _find_cell(cells, _Meaning.BENIGN) or _find_cell(naming_cells, _Meaning.BENIGN_COMPOUND, _Meaning.NAME)
    return cell.label if cell else flow_format.benign_class, False


def select_benign_class(class_counts: Mapping[tuple[str, bool], int], user_benign: str | None = None) -> str | None:
    """Return the one name under which all benign flows are counted, or None if there are none.

    Args:
        class_counts: The flow count for each LABEL and ATTACK.
        user_benign: The benign class that the user named.
    """
    classes = sorted(class_counts, key=lambda key: (-class_counts[key], key))
    attack_labels = {normalize_label(label) for label, is_attack in classes if is_attack}
    benign_labels = [label for label, is_attack in classes if not is_attack]
    if not benign_labels:
        return None
    has_one_name = len(set(map(normalize_label, benign_labels))) == 1
    for label in benign_labels:
        is_representative = has_one_name or _interpret_label(label, user_benign) is _Meaning.BENIGN
        if is_representative and normalize_label(label) not in attack_labels:
            return label
    return DEFAULT_BENIGN_CLASS


def _decide_is_attack(cells: Sequence[_Cell]) -> bool | None:
    """Return whether the record with `cells` is an attack, or None if its labels do not say."""
    has_attack_verdict = _find_cell(cells, _Meaning.ATTACK) is not None
    first_name = _find_cell(cells, _Meaning.BENIGN, _Meaning.NAME)
    for cell in cells:
        if cell.meaning is _Meaning.BENIGN and (cell is first_name or cell.role is not LabelRole.AMBIGUOUS):
            return False
        is_verdict = cell.role is LabelRole.VERDICT and not has_attack_verdict
        if cell.meaning is _Meaning.FALSE and (is_verdict or cell is cells[-1]):
            return False
    if has_attack_verdict:
        return True
    if cells[-1].meaning is _Meaning.UNKNOWN:
        return None
    if last_name := _find_cell(cells[::-1], _Meaning.BENIGN_COMPOUND, _Meaning.NAME, _Meaning.NUMBER):
        return last_name.meaning is not _Meaning.BENIGN_COMPOUND
    return None if _find_cell(cells, _Meaning.UNKNOWN) else False


def _find_cell(cells: Sequence[_Cell], *meanings: _Meaning) -> _Cell | None:
    return next((cell for cell in cells if cell.meaning in meanings), None)


def _interpret_label(label: str, user_benign: str | None) -> _Meaning:
    name = normalize_label(label)
    is_user_benign = bool(user_benign) and not _is_code(label) and name == normalize_label(user_benign or "")
    if is_user_benign or name in BENIGN_LABELS or _NEGATED_ATTACK_PATTERN.fullmatch(name):
        return _Meaning.BENIGN
    if name in _FALSE_LABELS:
        return _Meaning.FALSE
    if name in _TRUE_LABELS or name in _GENERIC_ATTACK_LABELS:
        return _Meaning.ATTACK
    if name in _PLACEHOLDER_LABELS:
        return _Meaning.PLACEHOLDER
    if name in _UNKNOWN_LABELS:
        return _Meaning.UNKNOWN
    return _Meaning.NUMBER if name.isdigit() else _interpret_compound(label)


def _interpret_compound(label: str) -> _Meaning:
    """Return the meaning of a label of several words, such as `From-Normal-V42`, `DNSBenign` or `Non-Normal`."""
    words = [word.lower() for word in _WORD_PATTERN.findall(label)]
    words = [word for word in words if word not in _LEADING_WORDS]
    if not words or any(map(_NEGATION_PATTERN.fullmatch, words)):
        return _Meaning.NAME
    if "benign" in words or "legitimate" in words:
        return _Meaning.BENIGN_COMPOUND
    if _ATTACK_WORD_PATTERN.fullmatch("".join(words)):
        return _Meaning.NAME
    if "normal" in (words[0], words[-1]):
        return _Meaning.BENIGN_COMPOUND
    return _Meaning.UNKNOWN if words[0] == "background" else _Meaning.NAME


def _is_code(label: str) -> bool:
    name = normalize_label(label)
    return name.isdigit() or name in BINARY_LABELS


def _parse_cell(text: str, flow_format: FlowFormat, user_benign: str | None) -> str:
    """Return the class name in one label cell, or an empty string if there is none."""
    label = " ".join(normalize_category(_DASH_PATTERN.sub("-", text)).split())
    if label.lower() in MISSING_MARKERS - {"none"} and label != user_benign:
        return ""
    normalized_label = normalize_label(label)
    for class_name, pattern in flow_format.class_patterns.items():
        if re.fullmatch(pattern, normalized_label):
            return class_name
    return redact_identifiers(label)  # class names are stored in the bundle
