"""`Project`: a project's folder and settings, as a running process sees them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rollhouse.errors import Problem, SchemaError
from rollhouse.model.fronts import table_for_inserts
from rollhouse.model.pipeline import Pipeline, is_internal
from rollhouse.project.plugin import ProjectPlugin
from rollhouse.project.schema import KnownDefinitions, Schema, read_schema
from rollhouse.project.settings import Settings, TargetSettings
from rollhouse.project.sql_files import SqlFiles
from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import Name


@dataclass(frozen=True)
class Origin:
    """Where the SQL is, and for which target it is read. A scratch project has those of the real one."""

    root: Path
    """The folder that paths start at."""
    target: TargetSettings | None
    paths: Sequence[str] = ()
    """The SQL, if it is not the project's own."""


class Project:
    """An object that lives longer than one command keeps this and not the Settings, so that it sees edits to them."""

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        target: TargetSettings | None,
        engine: Engine,
        plugin: ProjectPlugin,
        check: Callable[[Schema], Iterable[Problem]],
    ) -> None:
        """`check` finds the mistakes that this folder cannot know, such as an unknown format."""
        self.folder, self.plugin, self._engine, self._check = folder, plugin, engine, check
        self.origin = Origin(folder, target)
        self.settings = settings
        """The last valid content of `rollhouse.toml`, with the overrides of the target."""
        self.running_schema: Schema | None = None
        """The schema that this process's sources follow: the last that it applied, or read when they started."""

    @property
    def sql_files(self) -> SqlFiles:
        return SqlFiles(self.origin.root, self.origin.paths or self.settings.schema_paths)

    def read_schema(self, known: KnownDefinitions = lambda _: None) -> Schema:
        """Read what the files and the settings declare. Raises SchemaError with every mistake."""
        schema = self.read_with_problems(known)
        if schema.problems:
            raise SchemaError(schema.problems)
        return schema

    def read_with_problems(self, known: KnownDefinitions = lambda _: None, *, is_isolated: bool = False) -> Schema:
        settings = self.settings
        if self.origin.paths:  # The other settings are about the project's own tables.
            bare = Settings(database=settings.database, timezone=settings.timezone)
            settings = bare.model_copy(update={"placeholders": settings.placeholders})
        generated = self.plugin.generate(settings)
        schema = read_schema(self._engine, self.sql_files, settings, generated, is_isolated=is_isolated, known=known)
        problems = (*schema.problems, *self._check(schema))
        return replace(schema, problems=[replace(each, message=schema.hiding(each.message)) for each in problems])

    def resolve(self, text: str, pipeline: Pipeline) -> Name:
        """Return the object that a user means by `text`. A name in `pipeline` wins over an alias of the plug-in."""
        name = self.present_name(self.settings.name(text), pipeline)
        if name in pipeline.definitions:
            return table_for_inserts(pipeline, name)
        return self.plugin.table_for(self.settings, text) or name

    def present_name(self, name: Name, pipeline: Pipeline) -> Name:
        """Return the new name of a table that `renamed_tables` has renamed in `pipeline`, or else `name`."""
        return next((each for each in (name, *self.settings.later_names(name)) if each in pipeline.tables), name)

    def is_reserved(self, name: Name) -> bool:
        """Tell whether only Rollhouse writes to the object."""
        return is_internal(name) or name.table in self.plugin.reserved_tables
