"""Knowing without a rehearsal that the warehouse's definitions are what the engine would make of the files."""

from rollhouse.change.plan.planner import is_deployed
from rollhouse.project.rehearsal import fingerprint
from rollhouse.project.schema import Schema
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement
from rollhouse.targets.target import Target


def definitions_for(target: Target, files: str) -> dict[Name, Statement] | None:
    """Return the managed objects, if files with this fingerprint made them and nothing has changed them since."""
    if not (applied := target.journal.applied.get()) or applied[0] != files:
        return None
    definitions = _managed(target)
    return definitions if fingerprint(definitions) == applied[1] else None


def remember(target: Target, schema: Schema) -> None:
    """Call it once `schema` is applied. Definitions with hidden secrets cannot stand for the files."""
    definitions = _managed(target)
    mark = target.journal.applied.set((schema.fingerprint, fingerprint(definitions)))
    is_whole = schema.fingerprint and not any(each.mentions_hidden for each in definitions.values())
    if is_whole and not target.journal.holds(mark) and is_deployed(target, schema.pipeline):
        target.commit([mark])


def _managed(target: Target) -> dict[Name, Statement]:
    managed = target.journal.managed.all()
    return {name: each for name, each in target.deployed().definitions.items() if name in managed}
