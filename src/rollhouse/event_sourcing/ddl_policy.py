"""The `ddl` setting: before commits are written, an aggregate's tables are checked, and created if it allows."""

import logging
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from rollhouse.change.apply import applier
from rollhouse.change.plan.differences import is_same
from rollhouse.errors import ChangeRefusedError, RollhouseError, WarehouseError
from rollhouse.event_sourcing import wow_catalog
from rollhouse.event_sourcing.tables import Aggregate
from rollhouse.ingest.sources.reporting import Faults
from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.project.catalog import build_pipeline
from rollhouse.project.schema import normalize
from rollhouse.project.settings import Settings
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement
from rollhouse.targets.target import Target

log = logging.getLogger("rollhouse")


class DdlPolicy:
    """Checks again whenever the warehouse's objects or an aggregate's declaration may have changed."""

    def __init__(self, target: Target, folder: Path, faults: Faults) -> None:
        self._target, self._folder, self._faults = target, folder, faults
        self._lock = threading.Lock()
        self._approved: dict[Name, tuple[Pipeline, Aggregate]] = {}
        self._logged: dict[Name, str] = {}

    def prepare(self, settings: Settings, table: Name, *, rereading: bool = False) -> Pipeline | None:
        """Return a Pipeline in which `table` can take commits, or raise WarehouseError. None if it is no aggregate's.

        With `rereading`, the state's schema is read again even if the settings are the same.
        """
        declared = settings.aggregate(table)
        if declared is None:
            return None
        known = self._approved.get(table)
        if known and known[0] is self._target.pipeline and known[1].settings == declared and not rereading:
            return known[0]
        aggregate = next(each for each in Aggregate.all(self._folder, settings) if each.base == table)
        with self._lock:
            while self._approved.get(table) != (self._target.pipeline, aggregate):
                pipeline = self._target.pipeline
                if declared.ddl != "none":
                    self._validate_or_create(settings, aggregate)
                if table not in self._target.pipeline.tables:
                    raise WarehouseError(f"{table} is missing; `rollhouse apply` restores it")
                if not known or known[1] != aggregate:
                    wow_catalog.write(self._target, aggregate, may_create=declared.ddl == "auto")
                self._approved[table] = known = pipeline, aggregate
            return self._approved[table][0]

    def prepare_all(self, settings: Settings) -> None:
        """Prepare every aggregate. A fault is recorded for `status`, and logged once."""
        for each in settings.aggregates:
            table = Name(settings.database, each.base)
            try:
                self.prepare(settings, table, rereading=True)
                self._logged.pop(table, None)
            except RollhouseError as error:
                self._faults.record(table, error)
                if self._logged.get(table) != str(error):
                    log.error("%s: cannot take commits now, and none is skipped: %s", table, error)
                self._logged[table] = str(error)

    def _validate_or_create(self, settings: Settings, aggregate: Aggregate) -> None:
        target = self._target
        expected = normalize(target.engine, aggregate.generate(target.engine, settings).statements)
        live = target.deployed().definitions
        altered = [name for name, each in expected.items() if name in live and not _is_compatible(live[name], each)]
        flat = aggregate.tables["state_flat"]
        due = [name for name in expected if name not in live or (name == flat and name in altered)]
        if complaints := list(_complaints(altered, due, live, aggregate.settings.ddl == "auto")):
            raise WarehouseError(f"{'; '.join(complaints)}; `rollhouse apply` restores what the aggregate needs")
        if not due:
            return
        lost = [name for name in due if expected[name].kind is Kind.TABLE and name != aggregate.tables.get("events")]
        if lost and aggregate.settings.history_ttl and aggregate.base in live:
            raise WarehouseError(f"{lost[0]} is missing, and history has expired; `apply` and `replay` restore it")
        if aggregate.base in lost and target.journal.managed.has(aggregate.base):
            log.error("%s was dropped, and starts empty; `rollhouse replay` rebuilds it", aggregate.base)
        if not target.change_lock.acquire(blocking=False):
            raise WarehouseError(f"{due[0]} is missing or out of date, and another change is under way")
        try:
            managed = target.managed()
            wanted = build_pipeline(
                {**managed.definitions, **expected, **_kept(live, expected, due)}, managed.destinations
            )
            # A user's view below it that does not add up is for `verify` to report, and must not stop the commits.
            for step in applier.apply(target, settings, wanted, lambda *_: None, verify=False).steps:
                log.info("%s %s: %s", step.action, step.name, step.reason)
        except ChangeRefusedError as error:
            raise WarehouseError(f"{due[0]} cannot be restored by itself: {error}") from None
        finally:
            target.change_lock.release()


def _kept(live: Mapping[Name, Statement], expected: Mapping[Name, Statement], due: list[Name]) -> dict[Name, Statement]:
    return {name: live[name] for name in expected if name not in due}


def _complaints(
    altered: list[Name], due: list[Name], live: Mapping[Name, Statement], may_create: bool
) -> Iterator[str]:
    yield from (f"{name} has been altered" for name in altered if name not in due)
    if not may_create:
        yield from (f"{name} is {'out of date' if name in live else 'missing'}" for name in due)


def _is_compatible(live: Statement, expected: Statement) -> bool:
    """Compare two definitions without their TTLs, indexes and settings, which differ between versions of a project."""
    if {live.kind, expected.kind} != {Kind.TABLE}:
        return is_same(live, expected)
    a, b = Table.of(live), Table.of(expected)
    return (a.columns, a.engine, a.key, a.version) == (b.columns, b.engine, b.key, b.version)
