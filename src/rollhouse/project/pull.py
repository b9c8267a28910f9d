"""Writing a server's objects out as a project whose plan is empty."""

import re
from collections.abc import Sequence
from pathlib import Path

import tomlkit

from rollhouse.errors import InputError
from rollhouse.model.pipeline import FEEDER_PREFIX, Pipeline, stores_seen_keys
from rollhouse.project.catalog import read_as_written
from rollhouse.project.project import Project
from rollhouse.project.settings import FILE
from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement
from rollhouse.text_encoding import read_text


def pull(engine: Engine, pipeline: Pipeline, project: Project, databases: Sequence[str], *, is_ours: bool) -> list[str]:
    """Write a file for each object in `databases`, and return their names. `rollhouse.toml` is only added to.

    `is_ours` means that Rollhouse has deployed to this server before, so no other writers are assumed.
    """
    folder = project.folder
    if any((folder / "schema").glob("**/*.sql")):
        raise InputError(f"{folder / 'schema'} has files already; pull into an empty folder")
    found = read_as_written(engine, databases, with_secrets=False)
    statements = {name: each for name, each in found.items() if not project.is_reserved(name)}
    for name, each in found.items():
        if name.table.startswith(FEEDER_PREFIX) and not stores_seen_keys(name) and each.destination in statements:
            statements[each.destination] = statements[each.destination].as_view_without_to(each)
    if not statements:
        raise InputError(f"there are no tables in {', '.join(databases)}; name a database with --database")
    files: dict[str, str] = {}
    for name, each in statements.items():
        file = "schema/" + "/".join(re.sub(r"[^\w-]", "_", part) for part in name).lower() + ".sql"
        files[file] = files.get(file, "") + f"{each.as_declared().sql};\n"
    files[FILE] = _settings(engine, pipeline, folder, databases[0], statements, is_ours)
    for file, text in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text, errors="surrogateescape")
    return list(files)


def _settings(
    engine: Engine, pipeline: Pipeline, folder: Path, database: str, statements: dict[Name, Statement], is_ours: bool
) -> str:
    """Return the text of `rollhouse.toml`, with settings that leave each table to whatever writes to it already."""
    settings = tomlkit.parse(read_text(folder / FILE) if (folder / FILE).exists() else "")
    settings.setdefault("database", database)
    settings.setdefault("timezone", engine.timezone)
    for name, each in statements.items():
        table, source = pipeline.tables.get(name), tomlkit.table()
        if each.engine == "Kafka":
            source.update(reader="engine", dead_letters=False)
        elif table and (table.has_parts or table.is_null) and not (is_ours or pipeline.views_into(name)):
            source.update(other_writers=True)
        if source:
            sources = settings.setdefault("sources", tomlkit.table(is_super_table=True))
            sources.setdefault(name.short(str(settings["database"])), source)
    return tomlkit.dumps(settings)
