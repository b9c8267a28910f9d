"""Verify the recent buckets of every table from time to time while `run` runs."""

import logging
import threading
import time

from rollhouse.errors import RollhouseError
from rollhouse.project.project import Project
from rollhouse.project.settings import Settings
from rollhouse.targets.target import Target
from rollhouse.verify.cutoffs import cutoff_at
from rollhouse.verify.verdicts import verify_and_record

log = logging.getLogger("rollhouse")


def verify_on_schedule(target: Target, project: Project, stop: threading.Event) -> None:
    """Verify whenever it is due, until `stop`. The journal has the last time, so workers on one server take turns."""
    while not stop.wait(1):
        try:
            _verify_if_due(target, project.settings)
        except Exception as error:
            log.warning("cannot verify now: %s", error, exc_info=not isinstance(error, RollhouseError))


def _verify_if_due(target: Target, settings: Settings) -> None:
    every, journal = settings.verify_every, target.journal
    if not every or time.time() < (journal.last_scheduled_verify.get() or 0) + every:
        return
    journal.commit([journal.last_scheduled_verify.set(time.time())])
    since = int(time.time()) - settings.verify_window
    tables = target.pipeline.without_internal().tables.values()
    recent = {table.name: found for table in tables if (found := cutoff_at(target.engine, table, since))}
    for each, *_ in verify_and_record(target, settings, [], lambda *_: None, recent).values():
        if each.status == "differing":
            log.error("%s differs from its rows; see `rollhouse verify`", each.table)
