"""`plan` and `apply` for a whole project: its files, the engine's Kafka tables, the plug-in and the running sources."""

from dataclasses import replace

from rollhouse.change.apply import applier, kafka_engine, other_writers
from rollhouse.change.plan import planner
from rollhouse.check import findings
from rollhouse.errors import Problem, SchemaError
from rollhouse.ingest.debezium import notes as debezium_notes
from rollhouse.ingest.sources.readers import Sources
from rollhouse.project.project import Project
from rollhouse.project.schema import Schema
from rollhouse.project.settings import TargetSettings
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
        schema = self._project.read_schema()
        if offline_for and offline_for.cluster:
            other_writers.refuse_final_views(target, settings, schema.pipeline, is_cluster=True)
        change = planner.plan_change(target, settings, schema.pipeline)
        plan = applier.show(target, settings, change, offline_dialect(target, offline_for))
        return self._with_notes(kafka_engine.with_steps(target, settings, schema, plan), schema)

    def apply(self, progress: Progress, *, allow_drop: bool, verify: bool) -> Plan:
        target, journal = self._target, self._target.journal
        with target.change_lock:
            settings, schema = self._project.settings, self._project.read_schema()
            errors = self._check(schema)
            target.commit([journal.timezone.set(target.engine.timezone), journal.database.set(settings.database)])
            with kafka_engine.stopped(target, settings, schema) as steps:
                done = applier.apply(target, settings, schema.pipeline, progress, allow_drop=allow_drop, verify=verify)
            self._project.plugin.after_apply(settings)
            self._sources.follow(schema)
        return self._with_notes(replace(done, steps=(*done.steps, *steps), notes=(*map(str, errors),)), schema)

    def _check(self, schema: Schema) -> list[Problem]:
        """Raise SchemaError for the errors that `check` finds, or only return them if the schema is deployed already.

        A service that applies and then runs must not be stopped by a rule that is newer than its pipeline.
        """
        found = (each for each in findings.check(schema) if each.severity == "error")
        errors = [Problem(each.file, each.line, _explain(each)) for each in found]
        if errors and not planner.is_deployed(self._target, schema.pipeline):
            raise SchemaError(errors)
        return errors

    def _with_notes(self, plan: Plan, schema: Schema) -> Plan:
        notes = [f"{source.table}: {note}" for source in self._sources.declared(schema) for note in source.notes()]
        notes += self._target.notes_on(schema.pipeline) if plan.steps else []
        notes += debezium_notes.notes(self._project.settings, schema)
        notes += self._project.plugin.notes(self._project.settings)
        for each in findings.of_scopes(schema, self._datasets.declared_scopes(schema.pipeline)):
            notes.append(f"{each.file}:{each.line}: {_explain(each)}")
        return replace(plan, notes=(*plan.notes, *notes))


def _explain(finding: Finding) -> str:
    fix = f"; fix: {finding.fix}" if finding.fix else ""
    if_meant = f"; if it is meant, write `-- rollhouse: ignore {finding.rule}`"
    return f"{finding.message}{fix}{if_meant * findings.can_be_silenced(finding.rule)}"
