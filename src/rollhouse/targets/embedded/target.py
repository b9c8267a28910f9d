"""The embedded target: chDB and a SQLite journal in one directory, which one process owns."""

import threading
from contextlib import suppress

from rollhouse.errors import RollhouseError, WarehouseError
from rollhouse.model.pipeline import Pipeline
from rollhouse.project.catalog import build_pipeline, read_catalog
from rollhouse.sql.quoting import Name
from rollhouse.state import dead_letters
from rollhouse.state.journal import Journal
from rollhouse.targets import dictionaries
from rollhouse.targets.embedded.commit import EmbeddedCommitter
from rollhouse.targets.embedded.engine import Embedded
from rollhouse.targets.target import Fence, Target


class EmbeddedTarget(Target):
    def __init__(self, engine: Embedded, journal: Journal, *, fsync: bool) -> None:
        super().__init__(engine, journal, EmbeddedCommitter(engine, journal, fsync=fsync), Fence())
        self.change_lock, self.dead_letter_lock = threading.Lock(), threading.Lock()
        self._disk = engine.disk
        self._committer.settle()
        if not engine.value(f"EXISTS {self.places.dead_letters.sql}"):
            dead_letters.create_tables(engine)

    def warm_up(self, table: Name) -> None:
        with self.between_batches():
            try:
                self.batch_stage().prepare(table)
            except RollhouseError:
                self.forget_schema()
                raise

    def refresh(self) -> None:
        with suppress(WarehouseError):  # Whatever needs it settled will say so.
            self.settle()

    def maintain(self) -> None:
        self._disk.count_failures()
        self.settle()
        if self.pipeline.dictionaries:  # chDB ignores a dictionary's LIFETIME.
            dictionaries.reload(self, dictionaries.loaded(self.engine, only_expired=True))

    def _read_pipeline(self) -> Pipeline:
        return build_pipeline(*read_catalog(self.engine))

    def _is_unsettled(self) -> bool:
        return super()._is_unsettled() or self._disk.needs_healing

    def _recover(self) -> None:
        if self._disk.needs_healing:
            self.forget_schema()
            self._disk.heal()
