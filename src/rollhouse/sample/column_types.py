"""Choosing a column's type, and what a dashboard may do with it. The first rule in `_RULES` that applies decides."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

import pyarrow as pa

from rollhouse.ingest.batch import excerpt
from rollhouse.sample.fields import Field
from rollhouse.sample.names import Meaning, has_word, meaning_of, names_a_thing
from rollhouse.sample.profile import Numbers

_FEW = 10_000
"""Up to this many distinct values, LowCardinality pays."""
_MOST_MONEY_PLACES = 8
_QUANTITIES = (Meaning.MONEY, Meaning.PRICE, Meaning.COUNT, Meaning.SIZE)


class Role(Enum):
    TIME = auto()
    CATEGORY = auto()
    """One of a few values, to group by."""
    ID = auto()
    AMOUNT = auto()
    """A number that adds up."""
    LEVEL = auto()
    """A number that has an average, and no meaningful sum."""
    OTHER = auto()


@dataclass(frozen=True)
class Guess:
    type: str
    role: Role
    why: str
    doubt: bool = False
    """Whether the user has to be told, because the column is of less use than it was meant to be."""
    from_text: bool = False
    """Whether `load` cannot read the values as `type`, so that the column is computed from one that has their text."""


def guess(field: Field) -> Guess:
    return next(found for rule in _RULES if (found := rule(field)))


def _optional(type: str, field: Field) -> str:
    return f"Nullable({type})" if field.has_gaps else type


def _empty(field: Field) -> Guess | None:
    if field.texts.values or field.texts.arrays or field.texts.objects:
        return None
    return Guess("String", Role.OTHER, "the sample has no value for it, and String takes any")


def _nested(field: Field) -> Guess | None:
    texts, element = field.texts, field.element
    if not (texts.arrays or texts.objects):
        return None
    if not (texts.values or texts.objects or texts.markers):
        if element is None:
            return Guess("Array(String)", Role.OTHER, "every list in the sample is empty")
        inner = guess(element)
        if not inner.from_text and (inner.type != "String" or not (element.texts.objects or element.texts.arrays)):
            has_nulls = element.texts.values + element.texts.arrays < element.slots
            type = (
                "Nullable(String)" if has_nulls and inner.type in ("String", "LowCardinality(String)") else inner.type
            )
            if not (has_nulls and element.texts.arrays):
                return Guess(f"Array({type})", Role.OTHER, "lists")
    return Guess("String", Role.OTHER, "nested values, kept as JSON text for the JSONExtract functions")


def _time(field: Field) -> Guess | None:
    if not (times := field.times):
        return None
    if field.readable_times < field.texts.values or field.texts.markers:
        odd = times.unreadable or min(field.texts.markers, default="")
        example = f"{excerpt(odd)} is not one" if odd else "their day and month are not all in one order"
        return Guess("String", Role.OTHER, f"mostly times, but {example}, so it is text", doubt=True)
    is_narrow = times.fit_buckets and not has_word(field.path[-1], "birth born dob")
    if not times.with_clock:
        return Guess(_optional("Date" if is_narrow else "Date32", field), Role.TIME, "dates")
    places = min(9, -(-times.places // 3) * 3)
    type = "DateTime" if is_narrow and not places else f"DateTime64({places})"
    why = "times with an offset" if times.with_offset else "times without an offset, read in the project's time zone"
    if times.bare_numbers and field.texts.longest != len("20260301100000"):
        why = "numbers that are read as times since 1970"
    return Guess(_optional(type, field), Role.TIME, why)


def _boolean(field: Field) -> Guess | None:
    texts = field.texts
    if texts.booleans < texts.values or texts.markers:
        return None
    is_named = has_word(field.path[-1], "is has was can flag active enabled deleted")
    if is_named or texts.true_or_false or (texts.truths == 2 and not texts.numeric):
        return Guess(_optional("Bool", field), Role.CATEGORY, "yes or no")
    return None


def _address(field: Field) -> Guess | None:
    texts = field.texts
    if texts.markers or has_word(field.path[-1], "version"):
        return None
    if texts.uuids == texts.values:
        return Guess(_optional("UUID", field), Role.ID, "UUIDs")
    if texts.ipv4 == texts.values:
        return Guess(_optional("IPv4", field), Role.ID, "IP addresses; IPv6 would take both kinds")
    if texts.ipv4 + texts.ipv6 == texts.values:
        return Guess(_optional("IPv6", field), Role.ID, "IP addresses of either kind")
    return None


def _code(field: Field) -> Guess | None:
    texts, meaning = field.texts, meaning_of(field.path)
    if texts.numeric < texts.values:
        return None
    if texts.padded:
        why = f"a code, since a number would lose the zero of {excerpt(texts.padded)}"
        return Guess("String", Role.ID, why, doubt=meaning in _QUANTITIES)
    if meaning is Meaning.CODE or (texts.with_plus == texts.values and texts.shortest > 8):
        return Guess("String", Role.ID, "a code, which may have leading zeros or letters")
    return None


def _number(field: Field) -> Guess | None:
    texts, numbers = field.texts, field.numbers
    if not numbers or numbers.count < texts.values:
        return None
    signs = [sign for sign in texts.signs if sign]
    if len(signs) > 1:
        return Guess("String", Role.OTHER, f"money in several currencies ({' '.join(sorted(signs))})", doubt=True)
    meaning = meaning_of(field.path)
    if signs and meaning is not Meaning.PRICE:
        meaning = Meaning.MONEY
    if has_word(field.path[-1], "discount") and not signs and 0 < numbers.highest <= 1:
        meaning = Meaning.RATIO
    found = _decimal(field, numbers, meaning) or _integer(field, numbers, meaning) or _float(meaning)
    if found.type == "String":
        return found
    return replace(found, type=_optional(found.type, field), from_text=bool(signs or texts.markers))


def _decimal(field: Field, numbers: Numbers, meaning: Meaning | None) -> Guess | None:
    role = Role.LEVEL if meaning in (Meaning.PRICE, Meaning.RATIO, Meaning.LEVEL) else Role.AMOUNT
    is_money = meaning in (Meaning.MONEY, Meaning.PRICE)
    if field.declared and pa.types.is_decimal(field.declared) and field.declared.scale > 0:
        digits, places, why = field.declared.precision, field.declared.scale, "a decimal in the file"
        role = Role.OTHER if meaning in (Meaning.COORDINATE, Meaning.ID) else role
    elif is_money and numbers.places <= _MOST_MONEY_PLACES:
        places = max(2, numbers.places + numbers.places % 2)
        digits = len(f"{max(-numbers.lowest, numbers.highest):.0f}") + places + 3
        why = f"money, rounded to {places} places"
    else:
        return None
    precision = next((each for each in (18, 38, 76) if digits <= each), None)
    return Guess(f"Decimal({precision}, {places})", role, why) if precision else None


def _integer(field: Field, numbers: Numbers, meaning: Meaning | None) -> Guess | None:
    texts = field.texts
    if numbers.places:
        return Guess("String", Role.ID, "an id, by its name") if has_word(field.path[-1], "id") else None
    is_long = texts.shortest == texts.longest >= 9 and texts.values > 1 and not numbers.with_point
    is_row_number = field.path == ("",) or has_word(field.path[-1], "unnamed")
    largest = max(-numbers.lowest, numbers.highest)
    if meaning is Meaning.ID or is_row_number or (meaning is None and (is_long or names_a_thing(field.path[-1]))):
        type = "UInt64" if numbers.lowest >= 0 else "Int64"
        fits = largest < (1.8e19 if numbers.lowest >= 0 else 9e18)
        return Guess(type if fits else "String", Role.ID, "an id, so it is not summed")
    if largest >= 9e18:
        return None if numbers.with_point else Guess("String", Role.ID, "digits that 64 bits cannot hold")
    if meaning is Meaning.CATEGORY:
        return Guess("Int64", Role.CATEGORY, "a label, by its name, so it is not summed")
    is_fraction = numbers.with_point or (field.declared and pa.types.is_floating(field.declared))
    if meaning is not Meaning.COUNT and (is_fraction or meaning in (Meaning.RATIO, Meaning.SIZE, Meaning.COORDINATE)):
        return None
    if meaning in (Meaning.LEVEL, Meaning.TIME):
        return Guess("Int64", Role.LEVEL, "whole numbers that do not add up, by its name")
    return Guess("Int64", Role.AMOUNT, "whole numbers")


def _float(meaning: Meaning | None) -> Guess:
    if meaning is Meaning.COORDINATE:
        return Guess("Float64", Role.OTHER, "a coordinate, by its name, so it is not summed")
    if meaning in (Meaning.RATIO, Meaning.LEVEL, Meaning.PRICE, Meaning.TIME, Meaning.CATEGORY, Meaning.ID):
        return Guess("Float64", Role.LEVEL, "numbers that do not add up, by its name")
    if meaning is Meaning.MONEY:
        return Guess("Float64", Role.AMOUNT, "named like money, but with too many places for it")
    return Guess(
        "Float64", Role.AMOUNT, "a measurement" if meaning else "fractions; if it is money, use Decimal(18, 2)"
    )


def _text(field: Field) -> Guess:
    texts, meaning = field.texts, meaning_of(field.path)
    is_label = meaning in (Meaning.ID, Meaning.CODE, Meaning.CATEGORY, Meaning.PROSE)
    odd = texts.not_numeric or (field.numbers.unreadable if field.numbers else "")
    if odd and 2 * (field.numbers.count if field.numbers else texts.numeric) >= texts.values and not is_label:
        return Guess("String", Role.OTHER, f"mostly numbers, but {excerpt(odd)} is not one, so it is text", doubt=True)
    if odd[:1].isdigit() and meaning in (*_QUANTITIES, Meaning.RATIO):
        return Guess(
            "String", Role.OTHER, f"named like a number, but {excerpt(odd)} is not one, so it is text", doubt=True
        )
    if meaning is Meaning.ID:
        return Guess("String", Role.ID, "an id, by its name")
    repeats = texts.distinct <= texts.values * (0.5 if texts.values > 20 else 0.8)
    is_kind = meaning is Meaning.CATEGORY or has_word(field.path[-1], "country currency event")
    is_few = texts.distinct <= _FEW and (repeats or (is_kind and texts.distinct <= 300))
    if is_few and meaning is not Meaning.PROSE and texts.longest <= 100:
        return Guess("LowCardinality(String)", Role.CATEGORY, "few distinct values")
    return Guess("String", Role.ID if meaning is Meaning.CODE else Role.OTHER, "text")


_RULES: list[Callable[[Field], Guess | None]] = [_empty, _nested, _time, _boolean, _address, _code, _number, _text]
