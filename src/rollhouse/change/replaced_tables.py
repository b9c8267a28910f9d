"""Keep the tables that a change replaces or drops for some days, in case they are wanted back."""

import re
from datetime import UTC, datetime, timedelta

from rollhouse.sql.places import Places
from rollhouse.sql.quoting import Name
from rollhouse.targets.target import Target

_STAMP = "%Y%m%d_%H%M%S_%f"


def name_for(places: Places, table: Name) -> Name:
    """Return the name under which to keep `table`. It ends in the present time."""
    words = re.sub(r"\W", "_", f"{table.database}_{table.table}")
    return Name(places.replaced, f"{words}_{datetime.now(UTC):{_STAMP}}")


def drop_expired(target: Target, days: float) -> None:
    cutoff = f"{datetime.now(UTC) - timedelta(days=days):{_STAMP}}"
    engine, database = target.engine, target.places.replaced
    for (name,) in engine.rows(f"SELECT name FROM system.tables WHERE database = '{database}'"):
        if (stamp := re.search(r"\d{8}_\d{6}_\d{6}$", name)) and stamp[0] < cutoff:
            engine.execute(f"DROP TABLE IF EXISTS {Name(database, name).sql} {target.on_all_nodes()} SYNC")
