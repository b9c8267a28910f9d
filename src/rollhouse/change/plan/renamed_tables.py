"""Which entries of `[renamed_tables]` a warehouse has yet to get: those whose old name it still has."""

import difflib
from collections.abc import Iterator, Mapping

from rollhouse.errors import ChangeRefusedError
from rollhouse.model.pipeline import Pipeline, is_internal
from rollhouse.project.settings import FILE, Settings
from rollhouse.sql.quoting import Name
from rollhouse.targets.target import Target


def former_names(
    target: Target, settings: Settings, wanted: Pipeline, by_migrations: Mapping[Name, Name]
) -> dict[Name, Name]:
    """Return the deployed name of each object that the settings rename, and the migrations do not.

    Raise ChangeRefusedError where ignoring an entry would start a table anew.
    """
    deployed, managed = target.deployed(), target.journal.managed.all()
    olds = {old: settings.later_names(old)[-1] for old in map(settings.name, settings.renamed_tables.values())}
    found: dict[Name, Name] = {}
    for old, new in olds.items():
        # A plain view may stand in for the table under its old name.
        is_there = old in deployed.definitions and (_sort(deployed, old) or old not in wanted.definitions)
        if not is_there or new in by_migrations or old in by_migrations.values():
            continue
        if new in deployed.definitions or new in found:
            if old in managed and _sort(deployed, old):
                raise _refusal(settings, new, f"both {old} and {found.get(new, new)} exist; drop one, or the entry")
        elif old not in managed:
            raise _refusal(settings, new, f"{old} was not made by Rollhouse; first apply the files with the old name")
        elif _sort(deployed, old) != _sort(wanted, new):
            raise _refusal(settings, new, f"{old} is another sort of object")
        else:
            found[new] = old
    leaving = _leaving(target, wanted) - {*found.values(), *by_migrations.values()}
    for old, new in olds.items():
        if new in wanted.tables and not (new in found or new in by_migrations or new in deployed.definitions):
            near = [name for name in sorted(leaving) if difflib.get_close_matches(old.table, [name.table], 1, 0.8)]
            if meant := [*near, *_with_columns_of(new, wanted, deployed, leaving)]:
                raise _refusal(settings, new, f"there is no table {old}; did you mean {meant[0]}?")
    return found


def suggestions(target: Target, settings: Settings, wanted: Pipeline) -> Iterator[str]:
    """Yield a note for each new table that has the columns of one which would be dropped."""
    deployed, leaving, database = target.deployed(), _leaving(target, wanted), settings.database
    for new in (name for name in wanted.tables if name not in deployed.definitions and not is_internal(name)):
        for old in _with_columns_of(new, wanted, deployed, leaving)[:1]:
            yield (
                f"{new.short(database)} gets neither the rows nor the checkpoints of {old.short(database)}; if it is "
                f'that table, write {new.short(database)} = "{old.short(database)}" under [renamed_tables] in {FILE}'
            )


def _leaving(target: Target, wanted: Pipeline) -> set[Name]:
    """Return the managed tables that no file declares."""
    tables = target.deployed().tables.keys() & target.journal.managed.all()
    return {name for name in tables - wanted.tables.keys() if not is_internal(name)}


def _with_columns_of(new: Name, wanted: Pipeline, deployed: Pipeline, among: set[Name]) -> list[Name]:
    return [name for name in sorted(among) if deployed.tables[name].columns.keys() == wanted.tables[new].columns.keys()]


def _sort(pipeline: Pipeline, name: Name) -> str:
    """Return '' for an object that holds no rows and takes none, such as a plain view."""
    return "table" if name in pipeline.tables else "view" if name in pipeline.views else ""


def _refusal(settings: Settings, new: Name, cause: str) -> ChangeRefusedError:
    return ChangeRefusedError(f"nothing was changed: {FILE}: renamed_tables.{new.short(settings.database)}: {cause}")
