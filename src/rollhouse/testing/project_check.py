"""All that `rollhouse check` looks at: the SQL, the rules, the datasets and, with `--prove`, sample rows."""

from collections.abc import Iterable

from rollhouse.change.apply import applier, functions
from rollhouse.check import accepted, findings
from rollhouse.errors import Problem, SchemaError
from rollhouse.project.project import Project
from rollhouse.project.schema import Schema
from rollhouse.query.datasets import Datasets
from rollhouse.query.declaration import dataset_files
from rollhouse.reports import Finding, Progress
from rollhouse.targets.target import Target
from rollhouse.testing import prove


def check_project(
    target: Target, project: Project, datasets: Datasets, progress: Progress, *, with_proof: bool, accepts: bool
) -> list[Finding]:
    """Return the findings, the accepted ones too. If it `accepts`, all that can be are accepted first.

    `target` is a scratch warehouse, because a dataset is checked against deployed tables.
    """
    schema, root, files = project.read_with_problems(is_isolated=True), project.origin.root, project.sql_files.find()
    found = _errors(findings.INVALID_SQL, schema.problems)
    found += findings.check(schema, datasets.declared_scopes(schema.pipeline))
    found.sort(key=lambda each: ([*files, each.file].index(each.file), each.line))
    if not schema.problems:
        found += prove.prove(target, project.settings, schema, progress) if with_proof else []
        for name in dataset_files(project.folder):
            try:
                deploy_unchecked(target, project, schema)
                datasets.named(name)
            except SchemaError as error:
                found += _errors(findings.INVALID_DATASET, error.problems)

    def was_looked_for(entry: accepted.Entry) -> bool:
        is_left_out = any(
            entry.object == schema.hiding(str(name)) for _, gone in schema.unchecked.values() for name in gone
        )
        return not (schema.problems or is_left_out) and (with_proof or entry.rule != findings.PROVED)

    if accepts:
        accepted.accept(root, files, found, was_looked_for)
    return accepted.marked(root, files, found, was_looked_for)


def deploy_unchecked(target: Target, project: Project, schema: Schema | None = None) -> None:
    """Deploy the files to a scratch warehouse if it is still empty, even if they break a rule."""
    if not target.pipeline.without_internal().definitions:
        schema = schema or project.read_schema()
        applier.apply(target, project.settings, schema.pipeline, lambda *_: None)
        functions.apply(target, schema.functions)


def _errors(rule: str, problems: Iterable[Problem]) -> list[Finding]:
    return [Finding(rule=rule, severity="error", **vars(each)) for each in problems]
