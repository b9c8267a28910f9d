"""What a table requires of its events besides their types, such as a key for `unique`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rollhouse.project.settings import DELETED, VERSION, Settings, SourceSettings
from rollhouse.sql.quoting import Name, quote


@dataclass(frozen=True)
class Rules:
    """The settings for reading one table's events, and the conditions under which an event is a dead letter."""

    table: Name
    """The table that error messages name."""
    settings: SourceSettings
    required: frozenset[str] = frozenset()
    """Columns that an event has to give, unless they have a DEFAULT."""
    envelope: tuple[str, ...] = ()
    """Extra String columns that are read for the conditions below, and are not stored."""
    faults: Mapping[str, str] = field(default_factory=dict)
    """For each cause of a dead letter, an SQL condition on the columns. The first that holds counts."""
    elsewhere: str = ""
    """An SQL condition for skipping a Kafka message, because it is for another table that reads the same topic."""
    needs: frozenset[str] = frozenset()
    """Columns without which the table cannot take events."""
    columns: tuple[str, ...] | None = None
    """For the rows of an INSERT, the `columns` of their Layout."""

    def for_insert(self, columns: tuple[str, ...]) -> "Rules":
        return replace(self, settings=self.settings.model_copy(update={"fields": {}, "records": None}), columns=columns)


def rules_for(settings: Settings, table: Name) -> Rules:
    source = settings.source(table)
    if source.envelope != "none":  # So that a row's own `version` is no loose match for `_version`.
        exact = {name: name for name in (VERSION, DELETED) if name not in source.fields.values()}
        source = source.model_copy(update={"fields": exact | source.fields})
    if source.unique is None:
        return Rules(table, source)
    is_empty = " AND ".join(f"ifNull(toString({quote(name)}), '') = ''" for name in source.unique.key)
    return Rules(table, source, frozenset(source.unique.key), faults={"the key of `unique` is empty": is_empty})
