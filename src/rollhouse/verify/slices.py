"""Cut a destination into slices that can be computed one by one: by its time key, or else by its other keys."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rollhouse.model.buckets import is_monotonic_in
from rollhouse.model.coverage import BEGINNING, END, SECOND, Span, moment_in
from rollhouse.model.pipeline import Table, cast
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Call, Const, Expr, columns_of, is_of_one_row, substitute
from rollhouse.sql.select import Feature
from rollhouse.verify.measures import comparison_for
from rollhouse.verify.view_chains import ViewChain

_MOST = 2000
"""Up to this many slices are listed. More become one range."""
_LOWEST, _HIGHEST = -(1 << 63), (1 << 63) - 1
_BY_KEY = {Feature.ARRAY_JOIN, Feature.DISTINCT, Feature.HAVING, Feature.JOIN, Feature.SUBQUERY}
"""With these, what a view makes for a key still depends only on the rows of that key."""


@dataclass(frozen=True)
class Slices:
    """Some slices of a table, as closed ranges of their numbers."""

    ranges: frozenset[tuple[int, int]] = frozenset()

    def __or__(self, other: "Slices") -> "Slices":
        return Slices(self.ranges | other.ranges)

    def where(self, number: Expr) -> str:
        """Return the condition that `number` is that of one of them.

        >>> Slices(frozenset({(1, 1), (3, 3), (7, 9)})).where(Const("n"))
        '(n IN (1, 3) OR n BETWEEN 7 AND 9)'
        """
        listed = ", ".join(str(first) for first, last in sorted(self.ranges) if first == last)
        spans = [f"{number.sql} BETWEEN {first} AND {last}" for first, last in sorted(self.ranges) if first < last]
        return f"({' OR '.join([*([f'{number.sql} IN ({listed})'] if listed else []), *spans]) or 0})"

    @staticmethod
    def collecting(number: str, where: str = "1") -> str:
        """Return an aggregate whose value `of` takes."""
        listed = f"groupUniqArrayIf({_MOST + 1})({number}, {where})"
        return f"[{listed}, [minIf({number}, {where})], [maxIf({number}, {where})]]"

    @classmethod
    def of(cls, collected: Sequence[Sequence[int]]) -> "Slices":
        numbers, [first], [last] = collected
        return cls(frozenset([(first, last)] if len(numbers) > _MOST else zip(numbers, numbers, strict=True)))


@dataclass(frozen=True)
class Slicing:
    """Numbers the rows of a destination, and those that it is computed from, so that each keeps to one slice."""

    number: Expr
    """Over the destination's columns."""
    inputs: tuple[Expr, ...]
    """For each chain, over the columns of its table."""
    time: Column | None
    """If there is one chain, and the numbers follow a time column of its table: that column."""

    def of_rows(self, engine: Engine, chain: int, rows: str) -> Slices:
        """Return the slices that the table expression `rows` reaches through the chain of that number."""
        return Slices.of(engine.value(f"SELECT {Slices.collecting(self.inputs[chain].sql)} FROM {rows}"))

    def touching(self, engine: Engine, span: Span) -> Slices:
        """Return the slices that events in `span` may reach. This and `inside` need `time`."""
        first = self._at(engine, span.start // SECOND) if span.start > BEGINNING else _LOWEST
        last = self._at(engine, (span.end - 1) // SECOND) if span.end < END else _HIGHEST
        return Slices(frozenset([(first, last)]))

    def inside(self, engine: Engine, span: Span) -> Slices:
        """Return the slices that no event outside of `span` reaches."""
        first, last = self._at(engine, span.start // SECOND - 1) + 1, self._at(engine, span.end // SECOND) - 1
        return Slices(frozenset([(first, last)] if first <= last else []))

    def _at(self, engine: Engine, second: int) -> int:
        assert self.time
        moment = {self.time.name: moment_in(self.time, str(max(0, second)))}
        return int(engine.value(f"SELECT {substitute(self.inputs[0], moment).sql}"))


def slicing_of(table: Table, chains: Sequence[ViewChain], time: str = "") -> Slicing | None:
    """Return how to slice `table`, or None if any row above may change any of its rows. It prefers to go by `time`."""
    views = [view for chain in chains for view in chain.views]
    if not (views and table.is_comparable) or any(
        view.select.features - _BY_KEY or view.definition.references.count(view.source) > 1 for view in views
    ):
        return None
    aggregated = any(chain.aggregates for chain in chains)
    keys = comparison_for(table, [chain.lineage for chain in chains], aggregated=aggregated).keys
    found = {key: [_traced(table, key, chain) for chain in chains] for key in keys}
    traced = {key: list(filter(None, values)) for key, values in found.items() if all(values)}
    times = {key: list(map(_time_of, values, chains)) for key, values in traced.items()}

    preferred = chains[0].table.columns.get(time) or chains[0].table.time

    def rank(key: Expr) -> tuple[bool, bool]:
        """A month that partitions the table is too coarse, if its days are a key too."""
        return times[key][0] != preferred, key in table.partition_by

    if key := min((key for key in traced if all(times[key])), key=rank, default=None):
        is_nullable = any(table.columns[name].type.nullable for name in columns_of(key))
        number, *inputs = (_time_number(each, is_nullable=is_nullable) for each in (key, *traced[key]))
        return Slicing(number, tuple(inputs), None if chains[1:] else times[key][0])
    if not traced:
        return None
    return Slicing(_hashed(traced), tuple(map(_hashed, zip(*traced.values(), strict=True))), None)


def _traced(table: Table, key: Expr, chain: ViewChain) -> Expr | None:
    """Return `key` as an expression over one row of the chain's table, if that row alone decides it."""
    filled = {
        name: cast(expr, table.columns[name].type) for name, expr in chain.lineage.items() if name in table.columns
    }
    expanded = table.expanded(key, filled.keys())
    value = substitute(expanded, filled)
    return value if columns_of(expanded) <= filled.keys() and columns_of(value) and is_of_one_row(value) else None


def _time_of(value: Expr, chain: ViewChain) -> Column | None:
    return next((c for c in chain.table.stored if c.type.is_time and is_monotonic_in(value, c.name)), None)


def _time_number(value: Expr, *, is_nullable: bool) -> Expr:
    number = Call("toInt64", (value,))
    return Call("ifNull", (number, Const(f"toInt64({BEGINNING})"))) if is_nullable else number


def _hashed(values: Iterable[Expr]) -> Expr:
    return Call("toInt64", (Call("sipHash64", (Call("toString", (Call("tuple", tuple(values)),)),)),))
