"""Verifying recent data from time to time while `run` runs, and keeping the verdicts."""

import logging
import threading
import time
from collections.abc import Mapping

from rollhouse.change import verify
from rollhouse.change.horizon import horizon_at
from rollhouse.errors import RollhouseError
from rollhouse.ingest.journal import Mark
from rollhouse.ingest.writer import Writer
from rollhouse.reports import TableVerdict
from rollhouse.sql.text import Name

log = logging.getLogger("rollhouse")


def remember(writer: Writer, verdicts: Mapping[Name, TableVerdict], *, is_partial: bool = False) -> None:
    """A verdict on recent rows does not clear a table that differed, nor cast doubt on one that has none."""
    journal, now = writer.journal, time.time()
    known = {name: status for name, (status, _) in journal.all("verification").items()} if is_partial else {}
    journal.commit(
        Mark("verification", str(name), [each.status, now])
        for name, each in verdicts.items()
        if str(name) not in known or (known[str(name)] != "differing" and each.status != "not checkable")
    )


def verify_on_schedule(writer: Writer, stop: threading.Event) -> None:
    """Workers that share a server take turns, for the time of the last run is in the journal."""
    while not stop.wait(1):
        every, journal = writer.settings.verify_every, writer.journal
        if not every or time.time() < journal.get("warehouse", "verified", 0) + every:
            continue
        try:
            journal.commit([Mark("warehouse", "verified", time.time())])
            since = int(time.time()) - writer.settings.verify_window
            tables = writer.pipeline.without_own().tables.values()
            after = {table.name: found for table in tables if (found := horizon_at(writer.engine, table, since))}
            verdicts = verify.verify(writer, [], lambda *_: None, after=after, with_edge=True)
            remember(writer, verdicts, is_partial=True)
        except RollhouseError as error:
            log.warning("cannot verify now: %s", error)
            continue
        for each in (each for each in verdicts.values() if each.status == "differing"):
            log.error("%s differs from its rows; see `rollhouse verify`", each.table)
