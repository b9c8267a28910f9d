"""Regular expressions, over bytes, for the JSON values that the engine's parser reads just as the checks would."""

import calendar
from collections.abc import Mapping, Set
from dataclasses import replace
from functools import cache

from rollhouse.ingest.convert import families, times
from rollhouse.ingest.convert.plain.outline import NotPlainError, Outline
from rollhouse.sql.types import SHAPES, Type

_COMMA = ", ?"
_HEX = "[0-9a-fA-F]"
_CHARACTER = r'[^"\\\x00-\x1f]'
_UNICODE = rf"u(?:[0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
_STRING = rf'"(?:{_CHARACTER}|\\(?:["\\/bfnrt]|{_UNICODE}))*"'
_NUMBER = r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d\d?)?"
_UNTYPED_INTEGER = r"0|-?[1-9]\d{0,14}"
_UNTYPED_FRACTION = r"-?(?:0|[1-9]\d{0,8})\.\d{1,6}"
"""A Float64 keeps its 15 digits."""
_CLOCK = r"[T ](?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-](?:0\d|1[0-4]):[0-5]\d)?"
_YEARS = {
    "Date": (1970, r"19[7-9]\d"),
    "DateTime": (1971, r"197[1-9]|19[89]\d"),
    "Date32": (1900, r"19\d\d"),
    "DateTime64": (1901, r"190[1-9]|19[1-9]\d"),
}
"""The first year that each type holds in any time zone, and the years from it until 1999."""
_LONGEST_FIXED_STRING = 256
_MOST_OPTIONAL = 256
_DEEPEST_UNREAD = 3
"""Each further level makes the pattern for any JSON four times as long."""


def value(type: Type, seen: Outline) -> str:
    """Return the pattern for a value of `type` that is not null."""
    bare = SHAPES.get(type.bare.name, type.bare)
    if families.is_scalar(bare):
        return _scalar(bare)
    if type.nullable:
        raise NotPlainError
    if bare.name == "Array":
        return _array(_element(bare.inner[0], seen.items))
    if bare.name == "Nested":
        return _array(value(replace(bare, name="Tuple"), seen.items))
    if bare.name == "Map" and bare.inner[0].bare.name == "String":
        return _map(_element(bare.inner[1], next(iter(seen.members.values()), Outline())))
    if bare.name == "Tuple" and bare.labels and list not in seen.kinds:
        return _named_tuple(bare, seen)
    if bare.name == "Tuple" and bare.inner:
        return rf"\[{_COMMA.join(_element(each, seen.items) for each in bare.inner)}\]"
    if bare.family == "JSON" and not bare.labels and "SKIP" not in bare.name:
        return _untyped_object(seen)
    raise NotPlainError


def as_read(type: Type) -> Type:
    """Return the type to parse a value of `type` into. It casts to `type` without loss."""
    bare = type.bare
    inner = tuple(map(as_read, bare.inner))
    if bare.name == "Nested":
        return Type("Array", (replace(bare, name="Tuple", inner=inner),))
    return Type("Nullable", (bare,)) if type.nullable else replace(bare, inner=inner)


def or_null(pattern: str) -> str:
    return _either(pattern, "null")


def any_json(seen: Outline) -> str:
    """Return the pattern for any value that is nested as deeply as those seen."""
    return _any_json(seen.depth)


def any_but_object(seen: Outline) -> str:
    """Return the pattern for what `any_json` takes, except an object or a null."""
    return _either(_STRING, _NUMBER, "true|false", *_containers(seen.depth)[:1])


def json_text(seen: Outline, *, takes_objects: bool = True) -> str:
    """Return the pattern for a whole field that fills a String: a string, or a number, object or array as its text."""
    containers = _containers(seen.depth)[: 1 + takes_objects]
    return _either(_STRING, *[_NUMBER] * bool(seen.kinds & {int, float}), *containers)


def members(patterns: Mapping[str, str], optional: Set[str]) -> str:
    """Return the pattern for an object that has these members, in this order."""
    if len(optional) > _MOST_OPTIONAL:
        raise NotPlainError
    pairs = [(f'"{_escaped(name)}": ?{pattern}', name in optional) for name, pattern in patterns.items()]

    def after(some: list[tuple[str, bool]]) -> str:
        return "".join(f"(?:{_COMMA}{pair}){'?' * is_optional}" for pair, is_optional in some)

    def one_or_more(some: list[tuple[str, bool]]) -> str:
        left, right = some[: len(some) // 2], some[len(some) // 2 :]
        return _either(one_or_more(left) + after(right), one_or_more(right)) if left else right[0][0]

    first = next((n for n, (_, is_optional) in enumerate(pairs) if not is_optional), None)
    if first is None:
        return rf"\{{(?:{one_or_more(pairs)})?\}}" if pairs else r"\{\}"
    before = "".join(f"(?:{pair}{_COMMA})?" for pair, _ in pairs[:first])
    return rf"\{{{before}{pairs[first][0]}{after(pairs[first + 1 :])}\}}"


def _element(type: Type, seen: Outline) -> str:
    return or_null(value(type, seen)) if type.nullable else value(type, seen)


def _named_tuple(type: Type, seen: Outline) -> str:
    """Only a Nullable element may be left out, for no other goes without a note in the report."""
    types = dict(zip(type.labels, type.inner, strict=True))
    names = seen.names if seen.members else list(types)
    lacking = types.keys() - names | seen.optional
    if not types.keys() >= set(names) or not all(types[name].nullable for name in lacking):
        raise NotPlainError
    return members({name: _element(types[name], seen.members.get(name, Outline())) for name in names}, seen.optional)


def _untyped_object(seen: Outline) -> str:
    """The keys are those seen, so none is there twice. A key with a dot could be the path of another."""
    if any("." in name or not name for name in seen.members):
        raise NotPlainError
    return members({name: _untyped(seen.members[name]) for name in seen.names}, seen.optional)


def _untyped(seen: Outline) -> str:
    """An array holds one kind, because the engine gives it the type of the same array in an earlier row."""
    if tuple in seen.kinds:
        return or_null(_untyped_object(seen))
    if list not in seen.kinds:
        return _either(_STRING, _UNTYPED_INTEGER, _UNTYPED_FRACTION, "true|false|null")
    if seen.items.kinds <= {str}:
        return _array(_STRING)
    if seen.items.kinds == {int}:
        return _array(_either(_UNTYPED_INTEGER))
    raise NotPlainError


@cache
def _scalar(type: Type) -> str:
    if type.name == "String":
        return _STRING
    if type.name == "FixedString" and (length := int(str(type.parameters[0]))) <= _LONGEST_FIXED_STRING:
        return f'"{_CHARACTER}{{0,{length}}}"'
    if type.name == "Bool":
        return _either("true", "false")
    if type.name.startswith("Enum"):
        return f'"{_either(*map(_escaped, type.labels))}"'
    if type.is_number and type.name != "BFloat16":
        return _either(number := _number(type), f'"{number}"')
    if type.is_time:
        return _time(type)
    if type.name == "UUID":
        return f'"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"'
    four = rf"{_up_to(255)}(?:\.{_up_to(255)}){{3}}"
    if type.name == "IPv4":
        return f'"{four}"'
    if type.name == "IPv6":
        group = f"{_HEX}{{1,4}}"
        short = (f"(?:{group}(?::{group}){{0,{n}}})?::(?:{group}(?::{group}){{0,{5 - n}}})?" for n in (2, 4))
        return f'"{_either(f"{group}(?::{group}){{7}}", *short, f"(?:::ffff:)?{four}")}"'
    raise NotPlainError


def _number(type: Type) -> str:
    if type.is_decimal:
        whole = _either("0", rf"[1-9]\d{{0,{type.whole_digits - 1}}}") if type.whole_digits else "0"
        return f"-?{whole}" + rf"(?:\.\d{{1,{type.scale}}})?" * bool(type.scale)
    if type.is_float:
        exponent = r"[+-]?\d\d?" if type.name == "Float64" else r"[+-]?(?:0?\d|1[0-7])"
        fraction = r"\.\d{1,30}"  # Without one, the checks read -0 as 0.
        return rf"(?:(?:0|-?[1-9]\d{{0,19}})(?:{fraction})?|-0{fraction})(?:[eE]{exponent})?"
    bits = min(type.bits, 64)
    if type.is_unsigned:
        return _up_to(2**bits - 1)
    return _either(_up_to(2 ** (bits - 1) - 1), f"-{_up_to(2 ** (bits - 1), with_zero=False)}")


def _up_to(highest: int, *, with_zero: bool = True) -> str:
    """Return the pattern for the whole numbers up to `highest`, which is above 99, without leading zeros."""
    digits = str(highest)
    same_length = f"[0-{digits[-1]}]"
    for place in reversed(range(len(digits) - 1)):
        lowest, digit = int(place == 0), int(digits[place])
        lower = [rf"[{lowest}-{digit - 1}]\d{{{len(digits) - place - 1}}}"] * (digit > lowest)
        same_length = _either(*lower, f"{digit}{same_length}")
    return _either(*["0"] * with_zero, rf"[1-9]\d{{0,{len(digits) - 2}}}", same_length)


def _time(type: Type) -> str:
    first, years = _YEARS[type.name]
    leap_years = _either(*map(str, filter(calendar.isleap, range(first, 2100))))
    day = _either(rf"(?:{years}|20\d\d)-(?:{times.MONTH_AND_DAY})", f"{leap_years}-02-29")
    if not type.name.startswith("DateTime"):
        return f'"{day}"'
    # A bare number counts the type's own ticks. The checks agree on those only if it has as many digits as they expect.
    scale = int(str(type.parameters[0])) if type.name == "DateTime64" else 0
    return _either(f'"{day}{_CLOCK}"', *[rf"[1-3]\d{{{9 + scale}}}"] * (scale % 3 == 0))


@cache
def _any_json(depth: int) -> str:
    return _either(_STRING, _NUMBER, "true|false|null", *_containers(depth))


def _containers(depth: int) -> tuple[str, ...]:
    """Return the patterns for an array and for an object."""
    if depth > _DEEPEST_UNREAD:
        raise NotPlainError
    return (_array(_any_json(depth - 1)), _map(_any_json(depth - 1))) if depth else ()


def _array(item: str) -> str:
    return rf"\[(?:{item}(?:{_COMMA}{item})*)?\]"


def _map(item: str) -> str:
    return rf"\{{(?:{_STRING}: ?{item}(?:{_COMMA}{_STRING}: ?{item})*)?\}}"


def _either(*patterns: str) -> str:
    return f"(?:{'|'.join(patterns)})"


def _escaped(text: str) -> str:
    """Return the pattern for the inside of a JSON string, if `text` needs no escapes there."""
    data = text.encode(errors="surrogatepass")
    if any(byte < 0x20 or byte in b'"\\' for byte in data) or not text.isprintable():
        raise NotPlainError
    return "".join(chr(byte) if byte < 0x80 and chr(byte).isalnum() else rf"\x{byte:02x}" for byte in data)
