"""Follow the project's files as they are edited, and say how the warehouse differs from them."""

from collections.abc import Set

from rollhouse.change.plan.differences import drift
from rollhouse.errors import RollhouseError, SchemaError, SettingsError
from rollhouse.model.pipeline import Pipeline, declared_name
from rollhouse.project.project import Project
from rollhouse.project.schema import Schema
from rollhouse.sql.quoting import Name


class SchemaFiles:
    """The schema that the files declare. Reading it is slow, so it is read again only when a file has changed."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._modified_times: object = None
        self._error: str | None = None
        self._schema: Schema | None = None

    def read(self) -> Schema | None:
        """Return the schema. If the files have an error, return the last one that could be read, if any."""
        folder = self._project.folder
        paths = [*self._project.sql_files.find().values(), *folder.glob("*.json"), folder / "rollhouse.toml"]
        times = [(path, path.stat().st_mtime_ns) for path in paths if path.exists()]
        if times != self._modified_times:
            self._modified_times, self._error = times, None
            try:
                self._schema = self._project.read_schema()
            except RollhouseError as error:
                self._error = f"the files cannot be read: {error}"
                if not isinstance(error, SchemaError | SettingsError):  # The fault is not in the files, and may pass.
                    self._modified_times = None
        return self._schema

    def describe_drift(self, deployed: Pipeline, managed: Set[Name]) -> list[str]:
        """Return a line for each object that differs from the files as they were last `read`, or else their error."""
        if self._error or not self._schema:
            return [str(self._error)]
        found, database = drift(deployed, self._schema.pipeline, managed), self._project.settings.database
        return list(dict.fromkeys(f"{declared_name(name).short(database)} {how}" for name, how in found))
