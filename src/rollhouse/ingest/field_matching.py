"""Matching the fields of an event to the columns of a table, by name."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rollhouse.model.pipeline import Table
from rollhouse.project.settings import SourceSettings
from rollhouse.sql.columns import Column
from rollhouse.sql.quoting import literal

NO_MATCH = "no field matches a column"

Shape = tuple[str, ...]
"""The names of an event's fields, in the event's order."""


@dataclass(frozen=True)
class Match:
    """How the fields of one shape of event fill a table's columns."""

    fields: dict[str, tuple[str, ...]]
    """For each column that is filled, the field and the path inside it."""
    ignored: tuple[str, ...]
    fault: tuple[str, str] | None
    """The cause and the detail, if such events are rejected."""


def _loose(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold() or name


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

    A column that has an entry in the `fields` setting is matched by that entry instead of its name.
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

    def fits(self, shape: Sequence[str]) -> int:
        """Return the number of columns that events of `shape` fill."""
        return len(self.match(shape).fields)

    def match(self, shape: Sequence[str]) -> Match:
        alike = defaultdict(list)
        for name in shape:
            alike[_loose(name)].append(name)
        exact = set(self._wanted.values())
        fields, fault = {}, None
        for column, wanted in self._wanted.items():
            path: tuple[str, ...] = ()
            if _loose(wanted) not in alike and column in self._settings.fields:
                wanted, path = wanted.split(".")[0], tuple(wanted.split(".")[1:])
            # A field that is exactly another column's is not a loose match for this one.
            found = [name for name in alike.get(_loose(wanted), []) if name == wanted or name not in exact]
            if wanted in found and column in self._settings.fields:
                found = [name for name in found if name == wanted]
            if len(found) > 1:
                detail = f"{found[0]!r} and {found[1]!r}; name one in {self._section} fields"
                fault = f"two fields match the column {column}", detail
            if found:
                fields[column] = (found[0], *path)
        for whole, parts in self._dotted.items():
            if whole in fields and (part := next((fields[name] for name in parts if name in fields), None)):
                fault = f"two fields match the column {whole}", f"{fields[whole][0]!r} and {part[0]!r}; send one form"
        used = {path[0] for path in fields.values()}
        ignored = tuple(name for name in dict.fromkeys(shape) if name and name not in used)
        if not fields:
            fault = NO_MATCH, self._explain_no_match(shape)
        elif ignored and not fault and self._settings.unknown_fields == "reject":
            fault = "a field matches no column", f"{_listed(ignored)} (unknown_fields is 'reject')"
        return Match(fields, ignored, fault)

    def _explain_no_match(self, shape: Sequence[str]) -> str:
        return (
            f"the fields are {_listed(shape) or 'none'}; the columns of {self._table} are {_listed(self._columns)}; "
            f"map them with {self._section} fields in rollhouse.toml"
        )

    @property
    def _section(self) -> str:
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
