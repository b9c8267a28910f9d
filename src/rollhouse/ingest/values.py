"""SQL that reads a value of any column type from text, and says whether it could."""

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from rollhouse.ingest import times
from rollhouse.ingest.numbers import Marks, matches, read_number
from rollhouse.project.settings import SourceSettings
from rollhouse.sql import documents
from rollhouse.sql.text import literal
from rollhouse.sql.types import Type

_NULL_WORDS = ("", "\\N", "null", "NULL", "Null", "None")
_TRUE, _FALSE = ("true", "1", "1.0", "t", "yes", "y", "on"), ("false", "0", "0.0", "f", "no", "n", "off")
_SINGLE_QUOTED = r"""'((?:[^'"\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""


class Effort(IntEnum):
    """Which spellings to try. More take the engine longer to plan, so they wait until a value needs them.

    A value that is read with less effort is read the same with more.
    """

    PLAIN = 0
    COMMON = 1
    ALL = 2


def more_effort(type: Type, effort: Effort) -> Effort:
    return Effort.COMMON if effort is Effort.PLAIN and type.is_time else Effort.ALL


@dataclass(frozen=True)
class Style:
    """How a source writes its values."""

    marks: Marks
    date_order: str
    effort: Effort

    @property
    def thorough(self) -> bool:
        return self.effort is Effort.ALL


class Reading(NamedTuple):
    value: str
    """Safe to evaluate on any text. It means nothing unless `ok`."""
    ok: str


def is_text(type: Type) -> bool:
    return type.bare.name in ("String", "FixedString")


def has_zero(type: Type) -> bool:
    """Whether ClickHouse's default can stand for a missing value. 1970 and an Enum's first name cannot."""
    return type.nullable or not (type.is_time or type.bare.name.startswith("Enum"))


def is_missing(type: Type, text: str) -> str:
    if is_text(type):
        return f"isNull({text})"
    words = tuple(word for word in _NULL_WORDS if word not in type.bare.labels)
    return f"ifNull({text} IN {literal(words)}, 1)"


def read(type: Type, text: str, style: Style, alias: str = "", depth: int = 0) -> Reading:
    """Read the non-NULL `text`. `alias` may be used to name a part of the result. Past depth 0 it is JSON."""
    bare = type.bare
    if bare.name in ("Array", "Map", "Tuple"):
        document = as_document(bare, text) if depth == 0 else text
        container = {"Array": _array, "Map": _map, "Tuple": _tuple}[bare.name]
        return container(bare, document, style, depth + 1)
    if bare.name == "FixedString":
        return Reading(text, f"length({text}) <= {bare.parameters[0]}")
    if bare.name.startswith("JSON"):
        is_object = f"startsWith(trimLeft({text}), '{{')"
        return Reading(f"if({is_object}, {text}, '{{}}')", is_object)
    scalar = _scalar(bare, text, style)
    if scalar is None:
        return Reading(text, "1")  # A String, or a type that the insert will cast from one.
    if alias:
        return Reading(f"assumeNotNull({scalar} AS {alias})", f"isNotNull({alias})")
    return Reading(f"assumeNotNull({scalar})", f"isNotNull({scalar})")


def advice(type: Type, text: str, settings: SourceSettings) -> str:
    """What would make `text` readable, if a setting would."""
    if type.is_time and settings.date_order == "unset" and re.match(times.AMBIGUOUS, text):
        return "; if its day and month could be either way round, set date_order to 'dmy' or 'mdy'"
    if type.is_number and settings.decimal_mark == "unset" and re.fullmatch(r"\s*-?(\d+,\d+|\d{1,3}\.\d{3})\s*", text):
        return "; if it has a decimal comma or a thousands separator, set decimal_mark to ',' or '.'"
    return ""


def _scalar(type: Type, text: str, style: Style) -> str | None:
    if type.is_number:
        return read_number(type, text, style.marks, thorough=style.thorough)
    if type.is_time:
        return times.read_time(type, text, style.date_order, common=bool(style.effort), thorough=style.thorough)
    word = f"lower(trimBoth({text}))"
    if type.name == "Bool":
        return f"multiIf({word} IN {literal(_TRUE)}, true, {word} IN {literal(_FALSE)}, false, NULL)"
    if type.name.startswith("Enum"):
        lowered = [label.lower() for label in type.labels]
        loose = {str(number): label for label, number in zip(type.labels, type.parameters, strict=True)}
        loose |= {label.lower(): label for label in type.labels if lowered.count(label.lower()) == 1}
        known = f"transform({word}, {literal([*loose])}, {literal([*loose.values()])}, NULL)"
        return f"if({text} IN {literal(type.labels)}, {text}, {known})"
    if type.name == "UUID":
        digits = f"replaceRegexpAll({word}, '^urn:uuid:|[-{{}}]', '')" if style.thorough else text
        return f"toUUIDOrNull({digits})"
    if type.name == "IPv4":
        is_number = matches(text, r"^[1-9]\d{7,9}$")
        number = f"toIPv4(accurateCastOrNull(toUInt64OrNull({text}), 'UInt32'))"
        return f"if({is_number}, {number}, toIPv4OrNull({word}))"
    if type.name == "IPv6":
        return f"toIPv6OrNull({word})"
    return None


def as_document(type: Type, text: str) -> str:
    """The JSON of a container, or '' for any other type.

    In a cell, ClickHouse and Python write lists with single quotes, and tuples with round brackets.
    """
    if type.leaves() == [type.bare]:
        return ""
    requoted = f"replaceRegexpAll({text}, {literal(_SINGLE_QUOTED)}, '\"\\\\1\\\\2\"')"
    requoted = f"replaceRegexpOne(replaceAll({requoted}, '\\\\\\'', '\\''), '^\\\\((.*)\\\\)$', '[\\\\1]')"
    return documents.marked(f"if(isValidJSON({text}), {text}, {requoted})")


def _element(type: Type, text: str, style: Style, depth: int, *, optional: bool = False) -> Reading:
    """Read Nullable text. An absent element is an error unless it may be NULL, or is `optional`."""
    whole = f"ifNull({text}, '')"
    value, ok = read(type, whole if type.leaves() != [type.bare] else documents.unmarked(whole), style, depth=depth)
    missing = is_missing(type, text)
    if type.nullable:
        return Reading(f"if({missing}, NULL, {value})", f"({missing} OR {ok})")
    if optional and has_zero(type):
        return Reading(f"if({missing}, defaultValueOfArgumentType({value}), {value})", f"({missing} OR {ok})")
    return Reading(value, f"(NOT {missing} AND {ok})")


def _each(type: Type, texts: str, style: Style, depth: int, *, optional: bool = False) -> Reading:
    value, ok = _element(type, f"e{depth}", style, depth, optional=optional)
    return Reading(f"arrayMap(e{depth} -> {value}, {texts})", f"arrayAll(e{depth} -> {ok}, {texts})")


def _array(type: Type, document: str, style: Style, depth: int) -> Reading:
    value, ok = _each(type.inner[0], f"JSONExtract({document}, 'Array(Nullable(String))')", style, depth)
    return Reading(value, f"(JSONType({document}) = 'Array' AND {ok})")


def _map(type: Type, document: str, style: Style, depth: int) -> Reading:
    pairs = f"JSONExtract({document}, 'Map(String, Nullable(String))')"
    keys = _each(type.inner[0], f"mapKeys({pairs})", style, depth)
    values = _each(type.inner[1], f"mapValues({pairs})", style, depth, optional=is_text(type.inner[1]))
    ok = f"(JSONType({document}) = 'Object' AND {keys.ok} AND {values.ok})"
    return Reading(f"mapFromArrays({keys.value}, {values.value})", ok)


def _tuple(type: Type, document: str, style: Style, depth: int) -> Reading:
    is_array = f"(JSONType({document}) = 'Array' AND JSONLength({document}) = {len(type.inner)})"
    named = " OR ".join([is_array, *(f"JSONHas({document}, {literal(label)})" for label in type.labels)])
    elements = []
    for position, part in enumerate(type.inner):
        text = f"JSONExtract({document}, {position + 1}, 'Nullable(String)')"
        if type.labels:
            by_name = f"JSONExtract({document}, {literal(type.labels[position])}, 'Nullable(String)')"
            text = f"if({is_array}, {text}, {by_name})"
        elements.append(_element(part, text, style, depth, optional=bool(type.labels)))
    ok = " AND ".join([f"({named})", *(element.ok for element in elements)])
    return Reading(f"tuple({', '.join(element.value for element in elements)})", f"({ok})")
