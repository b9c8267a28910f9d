"""Rules about plain views, refreshable views and dictionaries that read a merging table without FINAL."""

from collections.abc import Iterator
from functools import lru_cache, partial

from rollhouse.check.rule import WARNING, Fault, Faults
from rollhouse.model.pipeline import Pipeline
from rollhouse.model.row_versions import Misreading, Mistake
from rollhouse.model.unmerged import UnmergedRead, read_without_final
from rollhouse.project.unique import never_replaces
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement


def counts_replaced_rows(pipeline: Pipeline, definition: Statement) -> Faults:
    """Find a plain view, refreshable view or dictionary that sums or counts replaced rows without FINAL."""
    for table, _, what in _misreadings(pipeline, definition, Mistake.COUNTS):
        message = (
            f"{what} also takes in the rows of {table.name.table} that are replaced or deleted but not merged away"
        )
        yield Fault(WARNING, message, f"FROM {table.name.table} FINAL")


def keeps_replaced_values(pipeline: Pipeline, definition: Statement) -> Faults:
    """Find a plain view, refreshable view or dictionary that sees or copies old versions without FINAL."""
    for table, _, what in _misreadings(pipeline, definition, Mistake.KEEPS):
        message = f"{what} also sees the old versions in {table.name.table}, until they are merged away"
        yield Fault(WARNING, message, f"FROM {table.name.table} FINAL")


def reads_partial_rows(pipeline: Pipeline, definition: Statement) -> Faults:
    """Find a plain view, refreshable view or dictionary that takes a rollup's unmerged rows for totals."""
    for table, _, what in _misreadings(pipeline, definition, Mistake.PARTS):
        message = f"{what} sees the partial rows that {table.name.table} has not merged yet, not its totals"
        yield Fault(WARNING, message, f"FROM {table.name.table} FINAL, or GROUP BY its key first")


@lru_cache(maxsize=4)
def reading_of(pipeline: Pipeline, name: Name) -> UnmergedRead:
    """Return how the object `name` reads unmerged rows. It is cached, since several rules ask in turn."""
    return read_without_final(pipeline, pipeline.definitions[name], partial(never_replaces, pipeline, for_good=False))


def _misreadings(pipeline: Pipeline, definition: Statement, mistake: Mistake) -> Iterator[Misreading]:
    if definition.kind not in (Kind.PLAIN_VIEW, Kind.REFRESHABLE, Kind.DICTIONARY):
        return
    reading = reading_of(pipeline, definition.name)
    found = list(reading.misreadings)
    # A plain view passes unmerged rows on to its reader. A refreshable view or a dictionary stores them.
    for rows in reading.left if definition.kind is not Kind.PLAIN_VIEW else ():
        destination = pipeline.tables.get(definition.destination or definition.name)
        engine = destination.engine if destination else definition.inner_engine
        is_merged_there = engine == rows.table.engine or (
            rows.table.is_rollup and destination and destination.is_rollup
        )
        if not (is_merged_there or rows.is_newest):
            found.append(
                rows.misread(Mistake.PARTS if rows.table.is_rollup else Mistake.KEEPS, f"this {definition.kind.value}")
            )
    yield from (each for each in found if each.mistake is mistake)
