"""Keep the tables that a change replaces or drops for some days, in case they are wanted back."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta

from rollhouse.sql.places import Places
from rollhouse.sql.quoting import Name
from rollhouse.targets.ddl import Ddl
from rollhouse.targets.target import Target

_STAMP = "%Y%m%d_%H%M%S_%f"


def name_for(places: Places, table: Name) -> Name:
    """Return the name under which to keep `table`. It ends in the present time."""
    return Name(places.replaced, f"{_words(table)}_{datetime.now(UTC):{_STAMP}}")


def is_copy_of(kept: Name, table: Name) -> bool:
    return bool(re.fullmatch(rf"{_words(table)}_\d{{8}}_\d{{6}}_\d{{6}}", kept.table))


def renames(target: Target, new_names: Mapping[Name, Name]) -> Iterator[Ddl]:
    """Yield the DDL after which the copies of renamed tables are known by the new names. One may expire meanwhile."""
    for kept in sorted(name for name in target.pipeline.tables if name.database == target.places.replaced):
        for old in [old for old in new_names if is_copy_of(kept, old)][:1]:
            new = Name(kept.database, _words(new_names[old]) + kept.table.removeprefix(_words(old)))
            if new != kept:
                yield Ddl(kept, f"RENAME TABLE IF EXISTS {kept.sql} TO {new.sql}")


def drop_expired(target: Target, days: float) -> None:
    cutoff = f"{datetime.now(UTC) - timedelta(days=days):{_STAMP}}"
    engine, database = target.engine, target.places.replaced
    for (name,) in engine.rows(f"SELECT name FROM system.tables WHERE database = '{database}'"):
        if (stamp := re.search(r"\d{8}_\d{6}_\d{6}$", name)) and stamp[0] < cutoff:
            engine.execute(f"DROP TABLE IF EXISTS {Name(database, name).sql} {target.on_all_nodes()} SYNC")


def _words(table: Name) -> str:
    return re.sub(r"\W", "_", f"{table.database}_{table.table}")
