"""Search for inserts after which a pipeline's tables differ from one computation over all of the rows."""

import random
from collections.abc import Iterator
from contextlib import suppress

from rollhouse.change.apply import applier
from rollhouse.change.statements import staged_inserts
from rollhouse.check.findings import PROVED, check, finding
from rollhouse.check.rule import ERROR, Fault
from rollhouse.errors import EngineError
from rollhouse.model.pipeline import Pipeline, View
from rollhouse.project.catalog import build_pipeline
from rollhouse.project.schema import Schema
from rollhouse.project.settings import Settings
from rollhouse.reports import Finding, Progress, TableVerdict
from rollhouse.sql.quoting import Name, quote_all
from rollhouse.targets import dictionaries
from rollhouse.targets.target import Target
from rollhouse.testing import scratch_tables
from rollhouse.testing.sample_rows import Row, make_rows
from rollhouse.verify import tables

_ROUNDS = 6
_INSERTS = 4
_MOST_SHRINK_RUNS = 60

Inserts = list[tuple[Name, list[Row]]]


def prove(target: Target, settings: Settings, schema: Schema, progress: Progress) -> list[Finding]:
    """Deploy `schema` to an empty scratch warehouse, and return a finding for each table that can be made to differ."""
    declared = schema.pipeline
    roots = [
        name
        for name, table in declared.tables.items()
        if not declared.views_into(name) and (table.is_null or table.has_parts)
        if any(name in each.reads for each in declared.definitions.values())
    ]
    # A Null source keeps its rows here, so that there is something to compute from.
    keeping = {
        name: declared.definitions[name].with_engine("MergeTree ORDER BY tuple()")
        for name in roots
        if declared.tables[name].is_null
    }
    applier.apply(target, settings, build_pipeline({**declared.definitions, **keeping}), progress)
    _remove_ttls(target)
    pipeline, rng = target.pipeline.without_internal(), random.Random(0)
    found: dict[Name, Finding | None] = {}
    for round in range(_ROUNDS):
        progress("proving", round, _ROUNDS)
        texts = "123" if round % 2 else "abc"  # A view may read a text as a number.
        rows = {name: make_rows(pipeline, pipeline.tables[name], rng, 3 * _INSERTS, texts=texts) for name in roots}
        inserts = [(name, rows[name][n::_INSERTS]) for n in range(_INSERTS) for name in rng.sample(roots, len(roots))]
        while refusing := _insert(target, pipeline, inserts):
            inserts = [each for each in inserts if each[0] != refusing]
        for name, verdict in _differing(target, settings, None).items():
            if name not in found:
                message = _describe(*_shrink(target, settings, pipeline, inserts, name, verdict))
                found[name] = finding(schema, _suspect(schema, name).name, PROVED, Fault(ERROR, message))
    return list(filter(None, found.values()))


def _remove_ttls(target: Target) -> None:
    """Let no row expire, so that each difference is a proof."""
    for name, table in target.pipeline.without_internal().tables.items():
        if table.ttl_rules:
            target.engine.execute(f"ALTER TABLE {name.sql} REMOVE TTL")
    target.forget_schema()


def _suspect(schema: Schema, table: Name) -> View:
    """Return the last view into `table` that breaks a rule, or else the last one."""
    views = schema.pipeline.views_into(table)
    faulty = {(each.file, each.line) for each in check(schema) if each.severity == ERROR}
    return max(
        reversed(views), key=lambda view: (schema.places[view.name].file, schema.places[view.name].line) in faulty
    )


def _insert(target: Target, pipeline: Pipeline, inserts: Inserts) -> Name | None:
    """Empty the tables and run the inserts. Return the table that refuses one, if any, which proves nothing."""
    scratch_tables.empty(target.engine, [name for name, table in pipeline.tables.items() if table.has_parts])
    for name, rows in inserts:
        values = ", ".join(f"({', '.join(row.values())})" for row in rows)
        try:
            sql = f"INSERT INTO {name.sql} ({quote_all(rows[0])}) VALUES {values}"
            if pipeline.final_views_below([name]):
                staged_inserts.insert(target, name, sql, "Null", name.database, {})
            else:
                target.engine.execute(sql)
        except EngineError:
            return name
        dictionaries.reload(target, pipeline.dictionaries_over({name}))
    stored = [name for name in pipeline.below({name for name, _ in inserts}) if pipeline.tables[name].has_parts]
    with suppress(EngineError):
        scratch_tables.merge(target.engine, stored)
    return None


def _differing(target: Target, settings: Settings, only: Name | None) -> dict[Name, TableVerdict]:
    verdicts = tables.verify(target, settings, [only] if only else [], lambda *_: None)
    return {name: verdict for name, verdict in verdicts.items() if verdict.status == "differing"}


def _shrink(
    target: Target, settings: Settings, pipeline: Pipeline, inserts: Inserts, table: Name, verdict: TableVerdict
) -> tuple[Inserts, TableVerdict]:
    """Leave out tables, then inserts, and then rows, for as long as the table still differs."""
    tried = 0
    for smaller in (_without_a_table, _without_an_insert, _without_a_row):
        position = 0
        while tried < _MOST_SHRINK_RUNS and (
            candidate := next((c for n, c in enumerate(smaller(inserts)) if n == position), None)
        ):
            tried += 1
            if not _insert(target, pipeline, candidate) and (again := _differing(target, settings, table).get(table)):
                inserts, verdict, position = candidate, again, 0
            else:
                position += 1
    return inserts, verdict


def _without_a_table(inserts: Inserts) -> Iterator[Inserts]:
    names = dict.fromkeys(name for name, _ in inserts)
    return ([each for each in inserts if each[0] != name] for name in names if len(names) > 1)


def _without_an_insert(inserts: Inserts) -> Iterator[Inserts]:
    return (inserts[:n] + inserts[n + 1 :] for n in range(len(inserts)))


def _without_a_row(inserts: Inserts) -> Iterator[Inserts]:
    for n, (name, rows) in enumerate(inserts):
        for m in range(len(rows)) if len(rows) > 1 else ():
            yield [*inserts[:n], (name, rows[:m] + rows[m + 1 :]), *inserts[n + 1 :]]


def _describe(inserts: Inserts, verdict: TableVerdict) -> str:
    sample = verdict.samples[0]
    stored, expected = sample.stored or {}, sample.expected or {}
    names = [name for name in {**expected, **stored} if stored.get(name) != expected.get(name)]

    def values(found: dict[str, str]) -> str:
        return ", ".join(f"{name} = {found[name]}" for name in names if name in found) or "no row"

    key = f" for {', '.join(f'{name} = {value}' for name, value in sample.key.items())}" if sample.key else ""
    lines = [f"these inserts give {values(stored)} in {verdict.table}{key}; the right answer is {values(expected)}"]
    for name, rows in inserts:
        tuples = ", ".join(f"({', '.join(row.values())})" for row in rows)
        lines.append(f"INSERT INTO {name.table} ({', '.join(rows[0])}) VALUES {tuples};")
    return "\n".join(lines)
