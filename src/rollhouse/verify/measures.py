"""Decide how two sets of rows for one table are compared: by which key, on which values, and how closely.

Each side is grouped by the table's key with the functions that a merge would use, so it does not matter which merges
have run.
"""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from rollhouse.model.aggregates import Accuracy, merging_function, traits, traits_of
from rollhouse.model.merges import SummedMap, summed_maps
from rollhouse.model.pipeline import Merge, Table
from rollhouse.model.signed import state_of, summed_type
from rollhouse.sql.columns import Column
from rollhouse.sql.expr import Expr, Ref, aggregates_of, columns_of, is_volatile, substitute
from rollhouse.sql.quoting import literal, quote, quote_all
from rollhouse.sql.types import Type

_NUMBER = literal(r"-?\d+\.?\d*(?:e[+-]?\d+)?")


@dataclass(frozen=True)
class Measure:
    """One value that is compared for each key."""

    name: str
    sql: str
    """An aggregate over the key's rows."""
    agrees: str = "{e} = {s}"
    """The condition that the expected value `{e}` and the stored value `{s}` agree. Both are text."""
    shown: str = "{v}"
    """SQL that turns such a text, `{v}`, into what a user is shown."""
    tolerance: str = ""
    is_sampled: bool = False
    """The value is computed from a random sample, so a difference may be chance."""


@dataclass
class Comparison:
    keys: list[Expr] = field(default_factory=list)
    measures: list[Measure] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)
    """Wider types for sums, so that an overflow in the table does not happen on both sides."""
    may_vanish: str = "0"
    """An aggregate condition on a key's rows under which a merge removes the key, so that one side may lack it."""
    left_out: list[str] = field(default_factory=list)
    """The columns that cannot be compared."""

    def key_determines(self, expr: Expr) -> bool:
        """Tell whether `expr` has the same value in all the rows of a key."""
        return expr in self.keys or all(Ref(name) in self.keys for name in columns_of(expr))

    def keys_and_version(self, table: Table) -> list[Expr]:
        """Return what a range of time can be selected by: the keys, and a Replacing table's version."""
        return [*self.keys, *([table.version] if table.version else [])]

    @property
    def has_all_columns(self) -> bool:
        """Whether no column is left out, or compared as an estimate."""
        return not (self.left_out or any(each.tolerance.endswith("%") for each in self.measures))

    @property
    def counts_rows(self) -> bool:
        """Whether the table is a plain copy of rows: every column is a key, and only the rows are counted."""
        return self.measures == [_ROWS]


_ROWS = Measure("rows", "count()")


def comparison_for(
    table: Table, lineages: Sequence[Mapping[str, Expr]], *, aggregated: bool, signed: Set[str] = frozenset()
) -> Comparison:
    """Return how to compare `table`. `lineages` say how each view fills it, and `aggregated` whether any groups.

    In the `signed` columns, values are taken back.
    """
    values_by_column = {c.name: [_value_of(c, table, lineage) for lineage in lineages] for c in table.stored}
    comparison = Comparison()
    comparison.left_out = [
        name for name, found in values_by_column.items() if any(map(_is_unrepeatable, filter(None, found)))
    ]
    comparison.left_out += [c.name for c in table.stored if c.ttl and c.name not in comparison.left_out]
    columns = [column for column in table.stored if column.name not in comparison.left_out]
    if not table.keeps_every_row:
        comparison.keys = [key for key in table.key if not columns_of(key) & set(comparison.left_out)]
    if table.is_replacing:
        return _latest_row(comparison, table, columns)
    sums, maps = [], summed_maps(table)
    for column in columns:
        merge, found = table.merges[column.name], list(filter(None, values_by_column[column.name]))
        is_aggregate = any(map(aggregates_of, found))
        is_shadow = any(column.name in lineage for lineage in lineages)
        combine = "sum" if merge is Merge.SUM else _combining_function(found) if merge is Merge.NEVER else None
        if function := column.type.merged_by:
            if (measure := _merged_measure(column, function)) is None:
                comparison.left_out.append(column.name)
            else:
                comparison.measures.append(measure)
        elif combine:
            if combine == "sum" and column.type.is_number:
                comparison.types[column.name] = _wider_type(column.type)
                sums.append(f"ifNull(sum({quote(column.name)}), 0) = 0")
            comparison.measures.append(_measure(column.name, f"{combine}({quote(column.name)})", combine, column.type))
        elif summed := maps.get(column.name):
            if column in summed.values:
                comparison.types[column.name] = f"Array({_wider_type(column.type.inner[0])})"
                entries = _map_entries(summed, column)
                comparison.measures.append(_measure(column.name, entries, "sum", column.type))
                sums.append(f"empty({entries})")
        elif is_aggregate and merge is not Merge.KEY and is_shadow:
            values = f"arraySort(groupUniqArray(toString({quote(column.name)})))"
            comparison.measures.append(Measure(column.name, f"arrayStringConcat({values}, ' and ')"))
        elif (aggregated and is_shadow) or (merge is Merge.NEVER and not is_aggregate):
            comparison.keys += [] if Ref(column.name) in comparison.keys else [Ref(column.name)]
        elif merge is not Merge.KEY:
            comparison.left_out.append(column.name)
    if table.engine == "SummingMergeTree" and sums:
        comparison.may_vanish = " AND ".join(sums)
    if table.keeps_every_row and not aggregated:
        comparison.measures.append(_ROWS)
    return _with_emptied_groups(comparison, table, signed)


def _with_emptied_groups(comparison: Comparison, table: Table, signed: Set[str]) -> Comparison:
    """Let a group from which all has been taken back equal no group. A sum over no value is then 0, and not NULL."""
    empty = []
    for n, each in enumerate(comparison.measures):
        if each.name in signed:
            column = table.columns[each.name]
            is_average = state_of(column) == "avg"
            value = f"{each.sql}.1" if each.sql.startswith("tuple(") else each.sql
            sql = f"ifNotFinite({value}, NULL)" if is_average else f"ifNull({value}, 0)"
            comparison.measures[n] = replace(each, sql=sql, shown="{v}")
            is_zero = f"abs({sql}) < 1e-6" if summed_type(column).is_float else f"{sql} = 0"
            empty.append(f"isNull({sql})" if is_average else is_zero)
    comparison.may_vanish = " AND ".join(empty) or comparison.may_vanish
    return comparison


def _value_of(column: Column, table: Table, lineage: Mapping[str, Expr]) -> Expr | None:
    """Return the expression that a view gives `column`, directly or through the column's default."""
    if column.name in lineage or column.default is None:
        return lineage.get(column.name)
    used = {
        name: _value_of(table.columns[name], table, lineage) for name in columns_of(column.default) & {*table.columns}
    }
    return substitute(column.default, {name: expr for name, expr in used.items() if expr})


def _is_unrepeatable(expr: Expr) -> bool:
    calls = aggregates_of(expr)
    return is_volatile(expr) or any(traits_of(call).by_arrival for call in calls)


def _combining_function(values_by_column: list[Expr]) -> str | None:
    """Return the function that combines the partial aggregates which views leave in a table that never merges them."""
    found = {merging_function(expr) for expr in values_by_column if aggregates_of(expr)}
    function = found.pop() if len(found) == 1 else None
    return function if function and traits(function).is_small else None


def _map_entries(summed: SummedMap, column: Column) -> str:
    """Return SQL for a summed map's totals by key. Zeros are left out, since any merge may drop them."""
    names = quote_all(key.name for key in summed.keys)
    keys = f"arrayMap(k -> toString(k), {f'arrayZip({names})' if summed.keys[1:] else names})"
    sums = f"sumMappedArrays({keys}, arrayMap(v -> ifNull(v, 0), {quote(column.name)}))"
    is_kept = "abs(e.2) > 1e-6" if column.type.inner[0].is_float else "e.2 != 0"
    return f"arrayFilter(e -> {is_kept}, arrayZip(({sums}).1, ({sums}).2))"


def _wider_type(type: Type) -> str:
    bare = type.bare
    if bare.is_decimal:
        wide = f"Decimal({38 if int(str(bare.parameters[0])) <= 38 else 76}, {bare.parameters[1]})"
    else:
        wide = "Float64" if bare.is_float else bare.sql if bare.name.endswith(("128", "256")) else "Int128"
    return f"Nullable({wide})" if type.nullable else wide


def _merged_measure(column: Column, function: Type) -> Measure | None:
    """Return the measure for a column whose type names its aggregate function, or None if that is not repeatable."""
    own = traits(function.name)
    if not own.is_repeatable(has_parameters=bool(function.parameters)):
        return None
    parameters = function.sql.removeprefix(function.name)
    is_state = column.type.name == "AggregateFunction"
    merge = function.name + ("Merge" if is_state else "")
    if is_state and own.picks_by:
        # Among equal arguments the first one wins, so two states tie if each survives merging in the other.
        e, s = (
            f"CAST({side}, {literal(column.type.sql)})" for side in ("if({e} = '', {s}, {e})", "if({s} = '', {e}, {s})")
        )
        wins = "toString(tuple(arrayReduce('{0}', [{1}, {2}]))) = toString(tuple(finalizeAggregation({1})))"
        agrees = f"{wins.format(merge, e, s)} AND {wins.format(merge, s, e)}"
        shown = f"ifNull(toString(finalizeAggregation(CAST({{v}}, {literal(column.type.sql)}))), 'NULL')"
        return Measure(column.name, f"{merge}State({quote(column.name)})", agrees, shown)
    value = f"{merge}{parameters}({quote(column.name)})"
    return _measure(column.name, f"arraySort({value})" if own.is_list else value, function.name, column.type)


def _measure(name: str, sql: str, function: str, type: Type) -> Measure:
    accuracy = traits(function).accuracy
    if accuracy is Accuracy.SAMPLED:
        return Measure(name, sql, _close_within(0.05), tolerance="5%", is_sampled=True)
    if accuracy is Accuracy.ESTIMATED:
        return Measure(name, sql, _close_within(0.02), tolerance="2%")
    if accuracy is Accuracy.EXACT or (accuracy is Accuracy.ADDED and "Float" not in type.sql):
        if re.search(r"DateTime|Nullable\((Fixed)?String", type.sql):
            # As bare text, an hour that daylight saving repeats is ambiguous, and so is NULL.
            return Measure(name, f"tuple({sql})", shown="substring({v}, 2, -1)")
        return Measure(name, sql)
    relative = 1e-4 if "Float32" in type.sql or "BFloat" in type.sql else 1e-9
    return Measure(name, sql, _close_within(relative), tolerance=f"{relative:.0e}".replace("e-0", "e-"))


def _close_within(relative: float) -> str:
    """Return the condition that two texts differ only slightly in their numbers. It serves arrays and maps too."""
    e, s = (f"arrayMap(n -> toFloat64(n), extractAll({side}, {_NUMBER}))" for side in ("{e}", "{s}"))
    alike = f"replaceRegexpAll({{e}}, {_NUMBER}, '0') = replaceRegexpAll({{s}}, {_NUMBER}, '0')"
    near = f"abs(p.1 - p.2) <= {relative} * greatest(abs(p.1), abs(p.2)) + 1e-6"
    return f"if({{e}} = {{s}}, 1, {alike} AND arrayAll(p -> {near}, arrayZipUnaligned({e}, {s})))"


def _latest_row(comparison: Comparison, table: Table, columns: list[Column]) -> Comparison:
    """Compare a Replacing table. Any row with the highest version is right, since their order is not recorded."""
    version = table.version.sql if table.version and not columns_of(table.version) & {*comparison.left_out} else "0"

    def latest(value: str) -> str:
        return f"arrayMap(r -> r.2, arrayFilter(r -> r.1 = max({version}), groupArray(({version}, {value}))))"

    rows = f"arrayDistinct({latest(f'toString(tuple({quote_all(column.name for column in columns)}))')})"
    agrees = "has(splitByChar('\\n', {e}), {s})"
    comparison.measures = [
        Measure("row", f"arrayStringConcat({rows}, '\\n')", agrees, "replaceAll({v}, '\\n', ' or ')")
    ]
    if table.deleted:
        comparison.may_vanish = f"has({latest(table.deleted.sql)}, 1)"
    return comparison
