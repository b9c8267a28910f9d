"""The list of rules, and running them on a schema.

A rule is a function that yields faults. Its name is the function's, with hyphens, and never changes. The first
paragraph of its docstring is its entry in docs/reference/rules.md. To add one, name it in the list for its arguments.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from rollhouse.check import (
    chains,
    final_views,
    lookups,
    merging,
    per_insert,
    results,
    scopes,
    tables,
    types,
    without_final,
    zones,
)
from rollhouse.check.rule import WARNING, Fault, Faults, Link, for_each_branch
from rollhouse.model.aggregates import TypeOf
from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.project.files import GENERATED
from rollhouse.project.schema import Schema
from rollhouse.reports import Finding
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement

_FOR_VIEWS: list[Callable[[Link], Faults]] = [
    merging.key_misses_group,
    merging.dimension_summed,
    merging.aggregate_in_key,
    results.unused_result,
    results.unfilled_column,
    merging.not_additive,
    merging.merged_another_way,
    merging.aggregate_not_merged,
    merging.aggregate_replaced,
    merging.partial_rows,
    merging.arbitrary_value,
    merging.empty_aggregate_default,
    merging.zero_rows_vanish,
    per_insert.having_per_insert,
    per_insert.limit_per_insert,
    per_insert.distinct_per_insert,
    per_insert.window_per_insert,
    per_insert.aggregate_of_aggregate,
    per_insert.depends_on_clock,
    per_insert.alias_shadows_column,
    per_insert.union_in_view,
    per_insert.reads_own_source,
    per_insert.join_per_insert,
    per_insert.join_unmerged,
    lookups.lookup_per_insert,
    chains.reads_partial_rows,
    chains.counted_twice,
    chains.counts_replaced_rows,
    chains.keeps_replaced_values,
    chains.counts_duplicates,
    chains.update_not_passed_on,
    types.narrowing_type,
    zones.day_in_another_zone,
    types.sum_overflows,
    types.null_into_required,
    tables.deduplication_differs,
    final_views.cannot_take_back,
    final_views.forgets_versions,
    final_views.leaves_a_residue,
]
_FOR_FINAL_VIEWS: list[Callable[[Link], Faults]] = [
    final_views.cannot_follow,
    final_views.cannot_take_back,
    final_views.forgets_versions,
    final_views.not_repeatable,
    final_views.leaves_a_residue,
    merging.key_misses_group,
    merging.dimension_summed,
    results.unused_result,
    results.unfilled_column,
    merging.arbitrary_value,
    per_insert.alias_shadows_column,
    chains.counted_twice,
    types.narrowing_type,
    zones.day_in_another_zone,
    types.sum_overflows,
    types.null_into_required,
]
_FOR_VIEWS, _FOR_FINAL_VIEWS = ([*map(for_each_branch, rules)] for rules in (_FOR_VIEWS, _FOR_FINAL_VIEWS))
_FOR_TABLES: list[Callable[[Table], Faults]] = [
    tables.version_in_key,
    tables.versions_across_partitions,
    tables.stale_projection,
    tables.sum_overflows,
    tables.ttl_omits_column,
    tables.ttl_ignores_key,
]
_FOR_TYPED_TABLES: list[Callable[[Table, TypeOf], Faults]] = [
    tables.stale_computed_column,
    tables.not_additive,
]
_FOR_ALL: list[Callable[[Pipeline, Statement], Faults]] = [
    tables.never_fires,
    tables.arbitrary_value,
    tables.refresh_forgets_history,
    tables.refresh_appends_again,
    without_final.counts_replaced_rows,
    without_final.keeps_replaced_values,
    without_final.reads_partial_rows,
    types.unreadable_type,
]


def _name(rule: Callable[..., Any]) -> str:
    return rule.__name__.replace("_", "-")


SCOPED = _name(scopes.key_misses_scope)
_NEVER_SILENT = (_name(final_views.cannot_follow), _name(final_views.cannot_take_back))
_EVERY: list[Callable[..., Any]] = [
    *dict.fromkeys([*_FOR_VIEWS, *_FOR_FINAL_VIEWS]),
    *_FOR_TABLES,
    *_FOR_TYPED_TABLES,
    *_FOR_ALL,
    scopes.key_misses_scope,
]
RULES = {_name(rule): [each for each in _EVERY if _name(each) == _name(rule)] for rule in _EVERY}
"""Each rule's name and its functions. A mistake that several kinds of object can have has a function for each."""
PROVED = "counterexample"
"""The rule under which `check --prove` reports."""


def check(schema: Schema, scoped: Iterable[scopes.Scope] = ()) -> list[Finding]:
    """Run every rule on each object that the user's files declare, and return the findings in the files' order."""
    written = (name for name in schema.pipeline.definitions if schema.places[name] is not GENERATED)
    found = (finding(schema, name, *each) for name in written for each in _faults(schema, name))
    every = [*filter(None, found), *of_scopes(schema, scoped)]
    return sorted(dict.fromkeys(every), key=lambda each: (each.file, each.line))


def of_scopes(schema: Schema, scoped: Iterable[scopes.Scope]) -> list[Finding]:
    """Return one finding for each key that lacks a scope, however many datasets have that scope."""
    faults: dict[tuple[Name, str | None], Fault] = {}
    for scope in scoped:
        for name, fault in scopes.key_misses_scope(schema.pipeline, scope):
            if schema.places[name] is not GENERATED:
                faults.setdefault((name, fault.fix), fault)
    return [found for (name, _), fault in faults.items() if (found := finding(schema, name, SCOPED, fault))]


def finding(schema: Schema, name: Name, rule: str, fault: Fault) -> Finding | None:
    """Place a fault at the statement that creates `name`. Return None if a comment there silences the rule."""
    place = schema.places[name]
    if rule in place.silenced and can_be_silenced(rule):
        return None
    return Finding(
        rule=rule, severity=fault.severity, file=place.file, line=place.line, message=fault.message, fix=fault.fix
    )


def can_be_silenced(rule: str) -> bool:
    return rule not in _NEVER_SILENT


def _faults(schema: Schema, name: Name) -> Iterator[tuple[str, Fault]]:
    pipeline = schema.pipeline
    for unknown in sorted(schema.places[name].silenced - {*RULES, PROVED}):
        yield "unknown-rule", Fault(WARNING, f"a comment silences {unknown}, which is not a rule")
    yield from ((_name(rule), fault) for rule in _FOR_ALL for fault in rule(pipeline, pipeline.definitions[name]))
    if table := pipeline.tables.get(name):
        yield from ((_name(rule), fault) for rule in _FOR_TABLES for fault in rule(table))
        type_of = partial(schema.type_of, table)
        yield from ((_name(rule), fault) for rule in _FOR_TYPED_TABLES for fault in rule(table, type_of))
    if (view := pipeline.views.get(name)) and (source := pipeline.tables.get(view.source)):
        link = Link(pipeline, view, source, pipeline.tables[view.destination], partial(schema.type_of, source))
        rules = _FOR_FINAL_VIEWS if view.is_final else _FOR_VIEWS
        yield from ((_name(rule), fault) for rule in rules for fault in rule(link))
