"""Matching the fields of an event to the columns of a table, by name."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType

from rollhouse.model.pipeline import Table
from rollhouse.project.settings import SourceSettings
from rollhouse.sql.columns import Column
from rollhouse.sql.expr import columns_of
from rollhouse.sql.quoting import literal

NO_MATCH = "no field matches a column"
FROM_WRAPPER = "__wrapper "
"""With a column's name after it, the field in which a record carries its wrapper's value for that column."""

Shape = tuple[str, ...]
"""The names of an event's fields, in the event's order."""
Path = tuple[str, ...]
"""A field, and the steps inside it."""
Inside = Mapping[Path, Shape | None]
"""The keys of the objects at some paths of an event. None stands for a null."""


@dataclass(frozen=True)
class Match:
    """How the fields of one shape of event fill a table's columns."""

    fields: dict[str, Path]
    """For each column that is filled, the field and the path inside it."""
    ignored: tuple[str, ...]
    fault: tuple[str, str] | None
    """The cause and the detail, if such events are rejected."""
    fallbacks: dict[str, str]
    """For each column that the event's wrapper has a value for, the field with that value."""


@lru_cache(4096)
def _loose(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold() or name


def names_like(wanted: str, names: Sequence[str]) -> list[str]:
    """Return those of `names` that are exactly `wanted`, or else those that match it as a field matches a column."""
    return [name for name in names if name == wanted] or [name for name in names if _loose(name) == _loose(wanted)]


def text_column(columns: Sequence[Column]) -> Column | None:
    """Return the String column that takes unparsed text, if it is the only one of `columns` that needs a value."""
    needed = [each for each in columns if not each.default] or columns
    return needed[0] if len(needed) == 1 and needed[0].type.bare.name == "String" else None


def position_among(name: str, names: Sequence[str]) -> str:
    """Return SQL for the position, from 1, of `name` among `names`, or 0. It matches as loosely as a field does."""
    simplified = [re.sub(r"[\W_]+", "", each).lower() for each in names]
    counts = Counter(simplified)
    loose = {each: n for n, each in enumerate(simplified, 1) if each and counts[each] == 1}
    key = f"lowerUTF8(replaceRegexpAll({name}, '[^\\\\pL\\\\pN]+', ''))"
    similar = f"transform({key}, {literal([*loose])}, {literal([*loose.values()])}, 0)"
    return f"transform({name}, {literal([*names])}, {literal([*range(1, len(names) + 1)])}, {similar})"


class Matcher:
    """Matches fields to the columns of one table: `riderId`, `RIDER_ID` and `Rider ID` all match `rider_id`.

    So does `{"rider": {"id": 7}}`, unless a field of the event itself has a value for the column. A column that has an
    entry in the `fields` setting is matched by that entry instead of its name.
    """

    def __init__(self, table: Table, settings: SourceSettings, listed: Sequence[str] = ()) -> None:
        """If an INSERT has `listed` some columns, no field fills the others."""
        self._table = table.name
        self._settings = settings
        self.has_envelope = settings.envelope != "none"
        """Whether an event's own fields are an envelope's, so that only those of the row inside it are matched."""
        self._wanted = {column.name: settings.fields.get(column.name, column.name) for column in table.insertable}
        self.positional = tuple(listed or self._wanted.values())
        """The field names of a row that has no header: one for each column, in order."""
        self._columns = list(self._wanted)
        self._dotted = _dotted_names(table, settings)
        self._wanted |= {
            n: n for whole, parts in self._dotted.items() for n in (whole, *parts) if n not in self._wanted
        }
        if listed:
            nested = (whole for whole, parts in self._dotted.items() if {whole, *parts} & {*listed})
            kept = {*listed, *(n for whole in nested for n in (whole, *self._dotted[whole]) if n not in self._columns)}
            self._wanted = {column: name for column, name in self._wanted.items() if column in kept}
        self._exact = set(self._wanted.values())
        self.records = settings.records
        """The path of the array that holds the events, if they come in wrappers."""
        self._from_wrapper = {FROM_WRAPPER + column: column for column in settings.fields if column in self._wanted}
        text = text_column([each for each in table.insertable if each.name in self._wanted])
        self.text_field = self._wanted[text.name] if text else None
        """The field that an unparsed line stands for, if the table can take one."""
        self._index_nested_names(table)

    def _index_nested_names(self, table: Table) -> None:
        """Index the columns that a nested path may fill by their loose names, and by each start of those."""
        self._by_name: dict[str, list[str]] = {}
        self._by_start: dict[str, set[str]] = {}
        self._computed_from: dict[str, set[str]] = {}
        """For each column, the fields that its DEFAULT reads. They are left to it."""
        by_other_rules = {*self._settings.fields, *(part for parts in self._dotted.values() for part in parts)}
        for column in () if self.has_envelope else self._wanted:
            if column not in by_other_rules:
                self._by_name.setdefault(name := _loose(column), []).append(column)
                for end in range(1, len(name)):
                    self._by_start.setdefault(name[:end], set()).add(column)
                default = table.columns[column].default if column in table.columns else None
                read = columns_of(default) if default else ()
                self._computed_from[column] = {_loose(self._wanted.get(each, each).partition(".")[0]) for each in read}

    def fits(self, shape: Sequence[str]) -> int:
        """Return the number of columns that events of `shape` fill."""
        return len(self.match(shape).fields)

    def match(self, shape: Sequence[str], inside: Inside = MappingProxyType({})) -> Match:
        """Match the fields of `shape`, and then the keys of the objects `inside` them."""
        fallbacks = {self._from_wrapper[name]: name for name in shape if name in self._from_wrapper}
        shape = [name for name in shape if name not in self._from_wrapper]
        fields: dict[str, Path] = {}
        fault = None
        for column, (names, steps) in self._find(shape, self._wanted).items():
            if len(names) > 1:
                fault = self._two_fields(column, *names)
            fields[column] = (names[0], *steps)
        taken = {path[:1] for path in fields.values()}
        for column, paths in self._find_inside(shape, inside).items():
            if column not in fields or inside.get(fields[column], ()) is None:
                if len(paths) > 1:
                    fault = self._two_fields(column, *map(".".join, paths))
                fields[column] = paths[0]
        for whole, parts in self._dotted.items():
            if whole in fields and (part := next((fields[name] for name in parts if name in fields), None)):
                fault = f"two fields match the column {whole}", f"{fields[whole][0]!r} and {part[0]!r}; send one form"
        ignored = tuple(self._ignored((), shape, inside, fields, taken | {*fields.values()}))
        if not fields:
            fault = NO_MATCH, self._explain_no_match(shape)
        elif ignored and not fault and self._settings.unknown_fields == "reject":
            fault = "a field matches no column", f"{_listed(ignored)} (unknown_fields is 'reject')"
        return Match(fields, ignored, fault, fallbacks)

    def columns_inside(self, path: Path) -> Set[str]:
        """Return the columns that an object at `path` may fill without a mapping."""
        return self._by_start.get("".join(map(_loose, path)), frozenset())

    def paths_to_look_at(self, shape: Sequence[str], inside: Inside) -> set[Path]:
        """Return the paths of which `match` has to be told, as far as what is known to be `inside` shows them."""
        leads = {path for path in self._walk((), shape, inside) if self.columns_inside(path)}
        reached = {column for path in leads for column in self.columns_inside(path)}
        rivals = self._find(shape, sorted(reached)).values() if reached else ()
        return leads | {(names[0],) for names, _ in rivals}

    def in_wrapper(self, shape: Sequence[str]) -> dict[str, tuple[list[str], Path]]:
        """For each column whose entry in `fields` fits a wrapper, return the fields that it fits and its steps."""
        return self._find(shape, self._from_wrapper.values()) if self._from_wrapper else {}

    def _find(self, shape: Sequence[str], columns: Iterable[str]) -> dict[str, tuple[list[str], Path]]:
        """For each of `columns` that some fields match, return them, and the path inside them that `fields` gives."""
        alike, matched = defaultdict(list), {}
        for name in shape:
            alike[_loose(name)].append(name)
        for column in columns:
            wanted, path = self._wanted[column], Path()
            if _loose(wanted) not in alike and column in self._settings.fields:
                wanted, path = wanted.split(".")[0], tuple(wanted.split(".")[1:])
            # A field that is exactly another column's is not a loose match for this one.
            found = [name for name in alike.get(_loose(wanted), []) if name == wanted or name not in self._exact]
            if wanted in found and column in self._settings.fields:
                found = [name for name in found if name == wanted]
            if found:
                matched[column] = found, path
        return matched

    def _find_inside(self, shape: Sequence[str], inside: Inside) -> dict[str, list[Path]]:
        """For each column, return the nested paths whose steps together spell its name."""
        found = defaultdict(list)
        for path in self._walk((), shape, inside) if inside else ():
            for column in self._by_name.get("".join(map(_loose, path)), ()) if path[1:] else ():
                if _loose(path[0]) not in self._computed_from[column]:
                    found[column].append(path)
        return found

    def _walk(self, start: Path, names: Sequence[str], inside: Inside) -> Iterator[Path]:
        for name in names:
            yield (path := (*start, name))
            if (keys := inside.get(path)) and self.columns_inside(path):
                yield from self._walk(path, keys, inside)

    def _ignored(
        self, start: Path, names: Sequence[str], inside: Inside, filled: Collection[str], taken: Set[Path]
    ) -> Iterator[str]:
        """Yield the fields that no column takes. Of an object that fills columns, those are its other keys."""
        for path in ((*start, name) for name in dict.fromkeys(names) if name):
            if path in taken:
                continue
            if path not in inside:
                yield ".".join(path)
            elif (keys := inside[path]) and any(each[: len(path)] == path for each in taken):
                yield from self._ignored(path, keys, inside, filled, taken)
            elif keys or all(column in filled for column in self.columns_inside(path)):
                yield ".".join(path)

    def _two_fields(self, column: str, first: str, second: str, *_: str) -> tuple[str, str]:
        return f"two fields match the column {column}", f"{first!r} and {second!r}; name one in {self.section} fields"

    def _explain_no_match(self, shape: Sequence[str]) -> str:
        return (
            f"the fields are {_listed(shape) or 'none'}; the columns of {self._table} are {_listed(self._columns)}; "
            f"map them with {self.section} fields in rollhouse.toml"
            + ("" if self.records or self.has_envelope else ", or name the array that holds the events with records")
        )

    @property
    def section(self) -> str:
        """The table's section of `rollhouse.toml`."""
        return f"[sources.{self._table.short('default')}]"


def flattened_nested(table: Table, settings: SourceSettings) -> dict[str, list[Column]]:
    """Return the arrays, such as `items.sku` and `items.qty`, into which the engine flattened each Nested column.

    An event may then send `items` as a whole, unless another column has that name or `fields` maps one of the arrays.
    """
    groups = defaultdict(list)
    for column in table.insertable:
        whole, _, element = column.name.partition(".")
        if whole and element and column.type.bare.name == "Array" and whole not in table.columns:
            groups[whole].append(column)
    return {whole: parts for whole, parts in groups.items() if all(each.name not in settings.fields for each in parts)}


def _dotted_names(table: Table, settings: SourceSettings) -> dict[str, list[str]]:
    """Return the names of the arrays of each Nested column, flattened or not."""
    names = {whole: [part.name for part in parts] for whole, parts in flattened_nested(table, settings).items()}
    for column in table.insertable:
        if column.type.name == "Nested":
            names[column.name] = [f"{column.name}.{label}" for label in column.type.labels]
    return names


def _listed(names: Sequence[str]) -> str:
    return ", ".join(name[:60] for name in names[:30]) + (", ..." if len(names) > 30 else "")
