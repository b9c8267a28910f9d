"""`plan` and `apply` for a whole project: its files, the engine's Kafka tables, the plug-in and the running sources."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from rollhouse.change.apply import applier, functions, kafka_engine, other_writers
from rollhouse.change.apply.table_renames import TableRenames
from rollhouse.change.plan import planner, renamed_tables, unchanged
from rollhouse.change.plan.renames import Renames, plan_renames
from rollhouse.check import accepted, findings
from rollhouse.errors import ChangeRefusedError, Problem, SchemaError
from rollhouse.ingest.debezium import notes as debezium_notes
from rollhouse.ingest.sources import request_log
from rollhouse.ingest.sources.readers import Sources
from rollhouse.project import overrides
from rollhouse.project.project import Project
from rollhouse.project.schema import Schema
from rollhouse.project.settings import Settings, TargetSettings
from rollhouse.query.datasets import Datasets
from rollhouse.reports import Finding, Plan, Progress
from rollhouse.targets.registry import offline_dialect
from rollhouse.targets.target import Target


class Deployment:
    """Both commands may be called again after a fault, and go on where they were."""

    def __init__(self, target: Target, project: Project, sources: Sources, datasets: Datasets) -> None:
        self._target, self._project, self._sources, self._datasets = target, project, sources, datasets

    def plan(self, offline_for: TargetSettings | None) -> Plan:
        target, settings = self._target, self._project.settings
        target.settle()
        schema = self._project.read_schema(partial(unchanged.definitions_for, target))
        if offline_for and offline_for.cluster:
            other_writers.refuse_final_views(target, settings, schema.pipeline, is_cluster=True)
        target.refuse_others_objects(schema.pipeline, [each.name for each in schema.functions])
        renames = self._renames(settings, schema)
        last_steps = [
            *TableRenames(target, settings, schema.pipeline, renames).steps(),
            *functions.steps(target, schema.functions),
        ]
        change = planner.plan_change(target, renames.settings, renames.interim)
        plan = applier.show(target, renames.settings, change, offline_dialect(target, offline_for))
        notes = *plan.notes, *renames.notes, *self._doubts(renames)
        plan = replace(plan, steps=(*plan.steps, *last_steps), notes=notes)
        return self._with_notes(kafka_engine.with_steps(target, settings, schema, plan), schema)

    def apply(self, progress: Progress, *, allow_drop: bool, verify: bool) -> Plan:
        target, journal = self._target, self._target.journal
        with target.change_lock, ExitStack() as stack:
            target.settle()
            settings = self._project.settings
            schema = self._project.read_schema(partial(unchanged.definitions_for, target))
            errors = self._check(schema)
            stack.enter_context(target.claiming(schema.pipeline, [each.name for each in schema.functions]))
            renames = self._renames(settings, schema)
            renaming = TableRenames(target, settings, schema.pipeline, renames)
            last_steps = [*renaming.steps(), *functions.steps(target, schema.functions)]
            doubts = self._doubts(renames)
            target.commit([journal.timezone.set(target.engine.timezone), journal.database.set(settings.database)])
            with _explaining_refusal(doubts), kafka_engine.stopped(target, settings, schema, renames) as steps:
                done = applier.apply(
                    target,
                    renames.settings,
                    renames.interim,
                    progress,
                    allow_drop=allow_drop,
                    verify=verify,
                    marks=renames.marks,
                )
                renaming.run()
            functions.apply(target, schema.functions)
            unchanged.remember(target, schema)
            self._project.plugin.after_apply(settings)
            self._sources.follow(schema)
        notes = *map(str, errors), *renames.notes, *doubts
        return self._with_notes(replace(done, steps=(*done.steps, *last_steps, *steps), notes=notes), schema)

    def _doubts(self, renames: Renames) -> list[str]:
        """Return the signs that the files may not mean what they would do to this warehouse."""
        target = self._target
        return [
            *target.notes_on_others(renames.interim),
            *renamed_tables.suggestions(target, self._project.settings, renames.interim),
        ]

    def _check(self, schema: Schema) -> list[Problem]:
        """Raise SchemaError for the errors that `check` finds, or only return them if the schema is deployed already.

        A service that applies and then runs must not be stopped by a rule that is newer than its pipeline.
        """
        found = (each for each in self._new(findings.check(schema)) if each.severity == "error")
        errors = [Problem(each.file, each.line, _explain(each)) for each in found]
        if errors and not planner.is_deployed(self._target, schema.pipeline):
            raise SchemaError(errors)
        return errors

    def _new(self, found: list[Finding]) -> list[Finding]:
        root, files = self._project.origin.root, self._project.sql_files.find() if found else ()
        return [each for each in accepted.marked(root, files, found) if not each.accepted]

    def _with_notes(self, plan: Plan, schema: Schema) -> Plan:
        notes = [f"{source.table}: {note}" for source in self._sources.declared(schema) for note in source.notes()]
        notes += self._target.notes_on(schema.pipeline) if plan.steps else []
        notes += overrides.unmoved(self._project.settings, schema.pipeline.definitions) if plan.steps else []
        notes += debezium_notes.notes(self._project.settings, schema)
        notes += self._project.plugin.notes(self._project.settings)
        found = findings.of_scopes(schema, self._datasets.declared_scopes(schema.pipeline))
        for each in self._new([*found, *(each for each in findings.of_migrations(schema) if each.severity != "error")]):
            notes.append(f"{each.file}:{each.line}: {_explain(each)}")
        hiding = partial(schema.hiding, only_secrets=True)
        steps = (replace(each, reason=hiding(each.reason), sql=tuple(map(hiding, each.sql))) for each in plan.steps)
        return replace(plan, steps=tuple(steps), notes=(*plan.notes, *notes))

    def _renames(self, settings: Settings, schema: Schema) -> Renames:
        """Events keep the names that they were sent with, so none may wait for a rename that has no setting."""
        renames, project = plan_renames(self._target, settings, schema), self._project
        columns = {
            table: {a: b for a, b in each.items() if b} for table, each in renames.interim.renamed_columns.items()
        }
        moved = (old for old in renames.former_names.values() if not settings.later_names(old))
        if tables := {*moved, *(table for table, each in columns.items() if each)}:
            for table, lag in request_log.lags(request_log.log_path(project.folder, project.origin.target)).items():
                is_taken = self._sources.is_running and not self._target.journal.paused_sources.has(table)
                if table in tables and lag.events and not is_taken:
                    raise ChangeRefusedError(
                        f"requests wait for {table}; let `rollhouse run` take them before a rename"
                    )
        for table in (each for each in columns if not renames.interim.views_into(each)):
            mapped = renames.settings.source(table).fields
            if lost := [f'{a} = "{b}"' for a, b in columns[table].items() if a not in mapped]:
                renames.notes.append(
                    f"{table}: for events that keep the old names, set fields = {{ {', '.join(lost)} }}"
                )
        return renames


@contextmanager
def _explaining_refusal(doubts: Sequence[str]) -> Iterator[None]:
    """Add `doubts` to a refusal, since its own advice may be --allow-drop."""
    try:
        yield
    except ChangeRefusedError as error:
        error.args = ("\n".join([str(error), *doubts]),)
        raise


def _explain(finding: Finding) -> str:
    fix = f"; fix: {finding.fix}" if finding.fix else ""
    if_meant = f"; if it is meant, write `-- rollhouse: ignore {finding.rule}` or run `rollhouse check --accept`"
    return f"{finding.message}{fix}{if_meant * findings.can_be_silenced(finding.rule)}"
