"""The fields of a sample that become columns, each with all that is known of its values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa

from rollhouse.errors import InputError
from rollhouse.ingest.convert.numbers import Separators
from rollhouse.project.settings import SourceSettings
from rollhouse.sample import conventions, profile
from rollhouse.sample.conventions import Decision
from rollhouse.sample.names import Meaning, has_word, meaning_of, snake_case
from rollhouse.sample.profile import Key, Numbers, Texts, Times
from rollhouse.sample.reading import MOST_FIELDS, Sample
from rollhouse.sql.engine import LocalEngine

_GIVEN = "It was given on the command line"


@dataclass(frozen=True)
class Field:
    path: tuple[str, ...]
    texts: Texts
    slots: int
    """How many values it would have if none were missing."""
    numbers: Numbers | None
    times: Times | None
    """Set if its values are meant as times, even if a few are not valid."""
    readable_times: int
    declared: pa.DataType | None
    element: "Field | None"
    """The elements of its arrays."""

    @property
    def has_gaps(self) -> bool:
        return self.texts.values < self.slots


@dataclass(frozen=True)
class Fields:
    all: list[Field]
    decimal_mark: Decision
    date_order: Decision
    has_unreadable_name: bool
    """Whether JSON has values under the key "", which no column can take."""


def find_fields(engine: LocalEngine, sample: Sample, given: SourceSettings) -> Fields:
    texts = profile.of_texts(engine)
    nameless = texts.get((("",), 0))
    is_used = bool(nameless and nameless.values + nameless.arrays + nameless.objects)
    if nameless and is_used and nameless.total > sample.rows:
        raise InputError("several columns have no name in the header; give each a name of its own")
    paths = [path for path in _leaves(texts, ()) if path != ("",) or (is_used and sample.delimiter)]
    if len(paths) > MOST_FIELDS or not paths:
        raise InputError(f"it has {len(paths):,} fields, and a table needs from 1 to {MOST_FIELDS:,}")
    wanted = set(paths)
    scalars = {key: each for key, each in texts.items() if key[0] in wanted and each.values}

    times = _times(engine, scalars)
    whole = {key: each for key, each in times.items() if max(each.day_first, each.month_first) == texts[key].values}
    order = Decision(given.date_order, _GIVEN) if given.date_order != "unset" else conventions.date_order(whole)

    numeric = {key: each for key, each in scalars.items() if _may_be_numbers(key, each)}
    mark = Decision(given.decimal_mark, _GIVEN)
    if given.decimal_mark == "unset":
        mark = conventions.decimal_mark({key: numeric[key] for key in numeric if key not in whole}, sample.delimiter)
    numbers = profile.of_numbers(engine, numeric, Separators.of(mark.value, sample.delimiter))

    def field(path: tuple[str, ...], depth: int) -> Field:
        key, found = (path, depth), times.get((path, depth), Times())
        return Field(
            path,
            texts[key],
            texts[key].total if depth else sample.rows,
            numbers.get(key),
            times.get(key),
            {"dmy": found.day_first, "mdy": found.month_first}.get(order.value, found.unaided),
            sample.declared.get(path),
            field(path, depth + 1) if (path, depth + 1) in texts else None,
        )

    return Fields([field(path, 0) for path in paths], mark, order, is_used and not sample.delimiter)


def _leaves(texts: Mapping[Key, Texts], path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the paths that get a column. An object stays whole if the setting `fields` could not name its members."""
    outermost = {_loose(inner) for inner, _ in texts if len(inner) == 1}
    for inner in profile.members(texts, path):
        each = texts[inner, 0]
        members = list(profile.members(texts, inner)) if each.objects and not (each.values or each.arrays) else []
        steps = [member[-1] for member in members]
        is_nameable = all(step and "." not in step for step in (inner[-1], *steps)) and not any(
            map(str.isdecimal, steps)
        )
        found = list(_leaves(texts, inner)) if members and is_nameable else []
        yield from found if found and outermost.isdisjoint(map(_loose, found)) else [inner]


def _loose(path: tuple[str, ...]) -> str:
    return snake_case(" ".join(path)).replace("_", "")


def _may_be_numbers(key: Key, texts: Texts) -> bool:
    is_code = texts.padded or texts.ipv4 == texts.values or meaning_of(key[0]) is Meaning.CODE
    return texts.numeric == texts.values and not is_code


def _times(engine: LocalEngine, scalars: Mapping[Key, Texts]) -> dict[Key, Times]:
    """Return the fields that are meant as times. Bare numbers are if the name says so, or if nothing else is a time."""
    candidates = [key for key, each in scalars.items() if each.longest >= 6 and each.shortest <= 80]
    sure, likely = {}, {}
    for key, times in profile.of_times(engine, candidates).items():
        meaning, name, count = meaning_of(key[0]), key[0][-1], scalars[key].values
        is_named = meaning is Meaning.TIME or name.lower().endswith(("day", "time", "date", "stamp", "_on"))
        if times.bare_numbers < count:
            if is_named or not (times.like_versions or meaning in (Meaning.CODE, Meaning.ID)):
                sure[key] = times
        elif times.unaided == count:
            is_recent = 2010 <= times.first_year <= times.last_year <= 2040
            has_unit = meaning is Meaning.SIZE and has_word(name, Meaning.TIME.value)
            if (is_named and times.last_year >= 1975) or (has_unit and is_recent):
                sure[key] = times
            elif meaning is None and is_recent:
                likely[key] = times
    return sure or likely
