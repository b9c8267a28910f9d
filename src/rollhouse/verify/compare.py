"""Compare two queries key by key: the rows that a table should have, and those that it has."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rollhouse.model.pipeline import Table
from rollhouse.model.stored_rows import as_stored
from rollhouse.reports import Difference
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Call, Const, Expr, show
from rollhouse.sql.quoting import Name, quote_all
from rollhouse.verify.measures import Comparison
from rollhouse.verify.slices import Slices

_SAMPLES = 5
_MOST_KEYS = 32
"""More key columns than this are grouped as one array, since the time to plan a GROUP BY grows faster than its keys."""


@dataclass(frozen=True)
class Outcome:
    """How many keys were compared, and how many of them differ."""

    keys: int
    differing: int = 0
    by_chance: int = 0
    """Of the differing keys, those where only a sampled estimate differs."""
    samples: tuple[Difference, ...] = ()
    surplus: int = 0
    """Of the differing keys, those that should not be there."""
    slices: Slices = field(default_factory=Slices)
    """Those with a differing key, if that was asked."""

    def __add__(self, other: "Outcome") -> "Outcome":
        counts = self.keys + other.keys, self.differing + other.differing, self.by_chance + other.by_chance
        return Outcome(*counts, (*self.samples, *other.samples)[:_SAMPLES], self.surplus + other.surplus)


def compare(engine: Engine, comparison: Comparison, expected: str, stored: str, slice: Expr | None = None) -> Outcome:
    """Compare the queries `expected` and `stored`, which both have the table's columns. `slice` numbers a key."""
    if comparison.counts_rows:
        # Grouping a raw table by all of its columns is slow, and needed only to show a difference.
        row = f"tuple({', '.join(key.sql for key in comparison.keys)})"
        sums = [
            engine.rows(f"SELECT count(), toString(sum(toUInt128(sipHash64({row})))) FROM ({query})")[0]
            for query in (expected, stored)
        ]
        if sums[0] == sums[1]:
            return Outcome(sums[0][0])

    def shown(side: str) -> str:
        values = [each.shown.replace("{v}", f"{side}{n}") for n, each in enumerate(comparison.measures)]
        return f"if(has_{side}, [{', '.join(values)}], [])"

    key_names = [show(key) for key in comparison.keys]
    names = [f"ifNull(toString(k{n}), 'NULL')" for n in range(len(comparison.keys))]
    shown_key = f"[{', '.join(names)}]::Array(String)"
    if len(comparison.keys) > _MOST_KEYS:
        texts = (Call("ifNull", (Call("toString", (key,)), Const("'NULL'"))) for key in comparison.keys)
        comparison = replace(
            comparison, keys=[Call("array", (*texts,)), Call("sipHash64", (Call("tuple", (*comparison.keys,)),))]
        )
        shown_key = "k0"
    located = Slices.collecting(f"k{len(comparison.keys)}", "NOT is_close") if slice else "[[], [0], [0]]"
    comparison = replace(comparison, keys=[*comparison.keys, slice]) if slice else comparison
    frugal = "".join(f", {name} = {value}" for name, value in engine.frugal_settings.items())
    keys, differing, by_chance, surplus, slices, samples = engine.rows(
        "SELECT count(), countIf(NOT is_close), countIf(is_exact AND NOT is_close), "
        f"countIf(NOT has_e AND NOT is_close), {located}, "
        f"groupArraySortedIf({_SAMPLES})(tuple({shown_key}, has_e, has_s, "
        f"{shown('e')}::Array(String), {shown('s')}::Array(String)), NOT is_close) "
        f"FROM ({by_key(comparison, expected, stored)}) "
        f"SETTINGS date_time_output_format = 'iso'{frugal}"
    )[0]

    def named(present: int, values: list[str]) -> dict[str, str] | None:
        return dict(zip((each.name for each in comparison.measures), values, strict=True)) if present else None

    differences = tuple(
        Difference(key=dict(zip(key_names, key, strict=True)), expected=named(has_e, e), stored=named(has_s, s))
        for key, has_e, has_s, e, s in samples
    )
    return Outcome(keys, differing, by_chance, differences, surplus, Slices.of(slices))


def stored_rows(table: Table, read_from: Name, types: Mapping[str, str], shard: int = 0) -> str:
    """Return a query for the rows of `table`, which `read_from` holds, with the columns in `types` widened."""
    stored, where = [column.name for column in table.stored], f" WHERE _shard_num = {shard}" if shard else ""
    rest = f" FINAL{where} SETTINGS do_not_merge_across_partitions_select_final = 1" if table.is_replacing else where
    return as_stored(table, stored, f"SELECT {quote_all(stored)} FROM {read_from.sql}{rest}", types)


def by_key(comparison: Comparison, expected: str, stored: str) -> str:
    """Return a query with one row for each key of either side.

    Its columns are the key `k0, k1, ...`; the expected values `e0, ...` and the stored ones `s0, ...`; `has_e` and
    `has_s`, for whether each side has the key; `is_exact`, if all but sampled estimates agree; and `is_close`, if those
    agree too.
    """
    keys = [f"__k{n}" for n in range(len(comparison.keys))]
    grouping = f"GROUP BY {', '.join(keys)}" if keys else "HAVING count() > 0"
    values = [
        *(f"{key.sql} AS __k{n}" for n, key in enumerate(comparison.keys)),
        *(f"ifNull(toString({each.sql}), 'NULL') AS __v{n}" for n, each in enumerate(comparison.measures)),
        f"{comparison.may_vanish} AS __vanishes",
    ]
    sides = " UNION ALL ".join(
        f"SELECT {side} AS __side, {', '.join(values)} FROM ({query}) {grouping}"
        for side, query in enumerate((expected, stored))
    )
    agree = {
        each: "ifNull({}, 0)".format(each.agrees.replace("{e}", f"e{n}").replace("{s}", f"s{n}"))
        for n, each in enumerate(comparison.measures)
    }
    exact = " AND ".join(["1", *(sql for each, sql in agree.items() if not each.is_sampled)])
    close = " AND ".join(["1", *(sql for each, sql in agree.items() if each.is_sampled)])
    merged = [
        *(f"{key} AS {key[2:]}" for key in keys),
        *(
            f"anyIf(__v{n}, __side = 0) AS e{n}, anyIf(__v{n}, __side = 1) AS s{n}"
            for n in range(len(comparison.measures))
        ),
        "max(__side = 0) AS has_e, max(__side = 1) AS has_s, min(__vanishes) AS vanishes",
    ]
    return (
        f"SELECT *, if(has_e AND has_s, {exact}, vanishes) AS is_exact, "
        f"is_exact AND if(has_e AND has_s, {close}, 1) AS is_close "
        f"FROM (SELECT {', '.join(merged)} FROM ({sides}) {grouping})"
    )
