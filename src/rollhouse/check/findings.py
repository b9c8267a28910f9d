"""The list of rules, and running them on a schema.

A rule is a function that yields faults. Its name is the function's, with hyphens, and never changes. The first
paragraph of its docstring is its entry in docs/reference/rules.md. To add one, name it in the list for its arguments.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rollhouse.check import (
    chains,
    final_views,
    lookups,
    merging,
    migrations,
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
from rollhouse.model.pipeline import Pipeline, Table, declared_name
from rollhouse.project.schema import Schema
from rollhouse.project.sql_files import GENERATED, Place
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
_FOR_FILES: list[Callable[[Schema], migrations.PlacedFaults]] = [
    migrations.data_not_moved,
    migrations.statement_not_run,
    migrations.orphaned_view,
    migrations.unfilled_placeholder,
    migrations.not_checked,
]


def _name(rule: Callable[..., Any]) -> str:
    return rule.__name__.replace("_", "-")


SCOPED = _name(scopes.key_misses_scope)
INVALID_SQL, INVALID_DATASET, STALE = "invalid-sql", "invalid-dataset", "stale-acceptance"
_NEVER_SILENT = (INVALID_SQL, INVALID_DATASET, _name(final_views.cannot_follow), _name(final_views.cannot_take_back))
_EVERY: list[Callable[..., Any]] = [
    *dict.fromkeys([*_FOR_VIEWS, *_FOR_FINAL_VIEWS]),
    *_FOR_TABLES,
    *_FOR_TYPED_TABLES,
    *_FOR_ALL,
    *_FOR_FILES,
    scopes.key_misses_scope,
]
RULES = {_name(rule): [each for each in _EVERY if _name(each) == _name(rule)] for rule in _EVERY}
"""Each rule's name and its functions. A mistake that several kinds of object can have has a function for each."""
PROVED = "counterexample"
"""The rule under which `check --prove` reports."""


def check(schema: Schema, scoped: Iterable[scopes.Scope] = ()) -> list[Finding]:
    """Run every rule on each object that the user's files declare, and return the findings in the files' order."""
    written = (name for name in schema.pipeline.definitions if schema.places[name] is not GENERATED)
    found = (
        finding(schema, name, _name(rule), fault, _cause(schema, name, rule, fault))
        for name in written
        for rule, fault in _faults(schema, schema.pipeline, name)
    )
    every = [*filter(None, found), *_of_unknown_rules(schema), *of_migrations(schema), *of_scopes(schema, scoped)]
    return sorted(dict.fromkeys(every), key=lambda each: (each.file, each.line))


def of_migrations(schema: Schema) -> list[Finding]:
    faults = ((_name(rule), *each) for rule in _FOR_FILES for each in rule(schema))
    return [
        _placed(schema, place, name, rule, fault) for rule, place, name, fault in faults if rule not in place.silenced
    ]


def of_scopes(schema: Schema, scoped: Iterable[scopes.Scope]) -> list[Finding]:
    """Return one finding for each key that lacks a scope, however many datasets have that scope."""
    faults: dict[tuple[Name, str | None], Fault] = {}
    for scope in scoped:
        for name, fault in scopes.key_misses_scope(schema.pipeline, scope):
            if schema.places[name] is not GENERATED:
                faults.setdefault((name, fault.fix), fault)
    return [found for (name, _), fault in faults.items() if (found := finding(schema, name, SCOPED, fault))]


def finding(schema: Schema, name: Name, rule: str, fault: Fault, cause: Place | None = None) -> Finding | None:
    """Place a fault at its `cause`, or else at the CREATE of `name`. Return None if a comment at either silences it."""
    place = cause or schema.places[name]
    if rule in place.silenced | schema.places[name].silenced and can_be_silenced(rule):
        return None
    return _placed(schema, place, str(declared_name(name)), rule, fault)


def can_be_silenced(rule: str) -> bool:
    return rule not in _NEVER_SILENT


def _placed(schema: Schema, place: Place, name: str, rule: str, fault: Fault) -> Finding:
    fault = fault._replace(message=schema.hiding(fault.message), fix=fault.fix and schema.hiding(fault.fix))
    return Finding(rule=rule, file=place.file, line=place.line, object=schema.hiding(name), **fault._asdict())


def _of_unknown_rules(schema: Schema) -> Iterator[Finding]:
    for name, place in schema.places.items():
        for unknown in sorted(place.silenced - {*RULES, PROVED}) if "unknown-rule" not in place.silenced else ():
            fault = Fault(WARNING, f"a comment silences {unknown}, which is not a rule")
            yield _placed(schema, place, str(declared_name(name)), "unknown-rule", fault)


def _faults(
    schema: Schema, pipeline: Pipeline, name: Name, only: object = None
) -> Iterator[tuple[Callable[..., Any], Fault]]:
    groups: list[tuple[Iterable[Callable[..., Faults]], tuple[object, ...]]] = [
        (_FOR_ALL, (pipeline, pipeline.definitions[name]))
    ]
    if table := pipeline.tables.get(name):
        groups += [(_FOR_TABLES, (table,)), (_FOR_TYPED_TABLES, (table, partial(schema.type_of, table)))]
    if (view := pipeline.views.get(name)) and (source := pipeline.tables.get(view.source)):
        link = Link(pipeline, view, source, pipeline.tables[view.destination], partial(schema.type_of, source))
        groups.append((_FOR_FINAL_VIEWS if view.is_final else _FOR_VIEWS, (link,)))
    for rules, arguments in groups:
        yield from ((rule, fault) for rule in rules if only in (None, rule) for fault in rule(*arguments))


def _cause(schema: Schema, name: Name, rule: object, fault: Fault) -> Place | None:
    """Return the later statement that brought a fault about. Changes to the tables are undone until it is gone."""
    pipeline, since = schema.pipeline, schema.places[name].number
    view = pipeline.views.get(name)
    changes = []
    for table in {view.source, view.destination} if view else {name}:
        declared = schema.migrations.objects.get(table)
        if table in pipeline.tables and declared and any(each.place.number > since for each in declared.versions):
            formers = [each for each in schema.former_tables(table) if view or not each.is_another]
            last = next((n for n, each in enumerate(formers) if each.is_another), len(formers))
            changes += [each for each in formers[: last + 1] if each.place.number > since]
    for place, before, _ in sorted(changes, key=lambda each: -each.place.number):
        if view and before.name == view.source and not view.select.columns <= before.columns.keys():
            return None  # The view could not run then.
        definitions = {**pipeline.definitions, before.name: before.definition}
        pipeline = replace(pipeline, definitions=definitions, tables={**pipeline.tables, before.name: before})
        if all(each.message != fault.message for _, each in _faults(schema, pipeline, name, rule)):
            return place
    return None
