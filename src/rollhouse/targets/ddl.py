"""The DDL statements of a change, and how a target spells them."""

from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

from rollhouse.model.pipeline import Pipeline
from rollhouse.sql.quoting import Name


class Ddl(NamedTuple):
    subject: Name
    """An object whose definition or identity `sql` changes, unless running `sql` twice does no harm."""
    sql: str


class Dialect:
    """Spells one change for a target. Changes are planned for a single node, so this one leaves them as they are."""

    def statements(self, planned: list[Ddl]) -> list[Ddl]:
        """Return the statements to run."""
        return planned

    def mutation(self, planned: Ddl) -> Ddl:
        """Return the ALTER that rewrites the parts of a table."""
        return planned

    def shown(self, name: str, planned: tuple[str, ...]) -> Iterable[str]:
        """Return the statements that a plan shows for the object with the short name `name`."""
        return planned


DialectFor = Callable[[Pipeline, Pipeline, Set[Name]], Dialect]
"""Takes the pipeline before and after a change, and the new tables that can start empty."""
