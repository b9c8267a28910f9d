"""Drafting a project from a sample, trying it on that sample in a scratch warehouse, and only then writing it."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from rollhouse.errors import InputError
from rollhouse.project.settings import FILE, SourceSettings
from rollhouse.project.template import check_room, write_project
from rollhouse.project.toml import complaints
from rollhouse.reports import Progress
from rollhouse.runtime.opening import open_owner
from rollhouse.runtime.owner import Owner
from rollhouse.sample import cells, names, project_files
from rollhouse.sample.conventions import Decision
from rollhouse.sample.design import design
from rollhouse.sample.fields import find_fields
from rollhouse.sample.reading import read_sample
from rollhouse.warehouse import Warehouse


@dataclass(frozen=True)
class Started:
    table: str
    rows: int
    files: list[str]
    warnings: list[str]


def start_project(
    directory: Path, sample: Path, name: str | None, options: Mapping[str, str], progress: Progress
) -> Started:
    """Write a project that loads all of `sample` into `directory`, or raise InputError and write nothing.

    `options` are the source's settings that the user has given, which are then not guessed.
    """
    try:
        given = SourceSettings.model_validate(dict(options))
    except ValidationError as error:
        raise InputError(f"--{complaints(error)[0].replace('_', '-')}") from None
    table = names.table_name(sample) if name is None else names.identifier(name, "data")
    check_room(directory, _paths(table))
    with tempfile.TemporaryDirectory(prefix="rollhouse-") as scratch:
        folder = Path(scratch)
        (folder / ".rollhouse").mkdir()
        with open_owner(folder, folder / ".rollhouse", None) as owner:
            try:
                files, rows, warnings = _draft(owner, sample, table, given, progress)
            except InputError as error:
                raise InputError(f"{sample}: {error}") from None
        _write(folder, files)
        _try(folder, table, sample, given.encoding, rows, progress)
    return Started(
        table, rows, write_project(directory, {path: text.encode() for path, text in files.items()}), warnings
    )


def _paths(table: str) -> tuple[str, str, str, str]:
    return f"datasets/{table}.toml", FILE, f"schema/{table}.sql", f"tests/{table}_by_day.toml"


def _draft(
    owner: Owner, path: Path, table: str, given: SourceSettings, progress: Progress
) -> tuple[dict[str, str], int, list[str]]:
    """Return the text of each file, the number of events in the sample, and the warnings."""
    engine = owner.target.engine.local
    sample = read_sample(engine, path, given, progress)
    fields = find_fields(engine, sample, given)
    cells.drop(engine)
    drafted = design(table, fields)
    decisions = {"date_order": fields.date_order, "decimal_mark": fields.decimal_mark}
    if sample.records:
        decisions["records"] = Decision(sample.records, "The sample is one object, whose other fields are left out")
    if given.encoding:
        decisions["encoding"] = Decision(given.encoding, "It was given on the command line")
    dataset, settings, schema, case = _paths(table)
    files = {
        dataset: project_files.dataset_toml(drafted),
        settings: project_files.settings_toml(engine, drafted, decisions),
        schema: project_files.table_sql(drafted),
        case: project_files.case_toml(drafted, f"{table}_by_day"),
    }
    _write(owner.project.folder, files)
    owner.refresh()
    measures = [each.name for each in drafted.rollup_measures]
    files[schema] += "\n" + owner.suggest(table, measures, drafted.rollup_dimensions, ["day"], [])
    return files, sample.rows, drafted.warnings


def _try(folder: Path, table: str, sample: Path, encoding: str | None, rows: int, progress: Progress) -> None:
    """Raise InputError unless the project in `folder` deploys, and stores every event of the sample."""
    with Warehouse(folder, target="embedded") as house:
        house.apply(verify=False)
        report = house.load(table, sample, encoding=encoding, progress=progress)
    if report.rejected:
        raise InputError(f"{next(iter(report.examples.values()))}; no project was written, as it would not store this")
    if report.stored != rows:
        raise InputError(f"{sample}: it has {rows:,} events, but a load finds {report.stored:,}; give one to a line")


def _write(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, "utf-8")
