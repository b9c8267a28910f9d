"""The source that follows the files of `files`, as they arrive and grow."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from weakref import WeakKeyDictionary

from rollhouse.errors import InputError, SettingsError
from rollhouse.ingest.batch import BATCH_BYTES, Batch
from rollhouse.ingest.formats import registry as formats
from rollhouse.ingest.formats.base import Format
from rollhouse.ingest.sources.files.backlog import Backlog
from rollhouse.ingest.sources.files.ledger import Ledger, Piece
from rollhouse.ingest.sources.files.lineage import File
from rollhouse.ingest.sources.files.stores import Listed, UnreachableError
from rollhouse.ingest.sources.files.survey import ChangedError
from rollhouse.ingest.sources.files.taking import Options, Taking
from rollhouse.ingest.sources.reporting import SourceLogger, log
from rollhouse.ingest.sources.source import Source
from rollhouse.ingest.writer import Writer
from rollhouse.project.project import Project
from rollhouse.project.schema import Schema
from rollhouse.project.settings import FILE, SourceSettings
from rollhouse.reports import PartitionLag
from rollhouse.sql.quoting import Name
from rollhouse.state.records import Mark
from rollhouse.targets.target import Target

_FILES_IN_A_BATCH = 2000
_ROUND_SECONDS = 5
"""After so long, a round starts no further file, so that `load` gets its turn and new changes are seen."""
_STILL_SECONDS = 5
_backlogs: WeakKeyDictionary[Target, dict[Name, Backlog]] = WeakKeyDictionary()
"""Those that this process is following, which `lag` need not list again."""


class FollowedFiles(Source):
    kind = "files"

    @classmethod
    def declared(cls, target: Target, project: Project, schema: Schema) -> Iterable[Source]:
        settings = project.settings
        tables = (settings.name(text) for text, source in settings.sources.items() if source.files)
        return [cls(target, project, table) for table in tables if table in schema.pipeline.tables]

    @property
    def identity(self) -> object:
        return self._settings.files

    @property
    def description(self) -> str:
        return ", ".join(self._settings.files)

    def lag(self) -> list[PartitionLag]:
        if following := _backlogs.get(self.target, {}).get(self.table):
            return following.lag()
        with closing(self._backlog()) as backlog:
            backlog.list_all()
            return backlog.lag()

    def read(self, writer: Writer, logger: SourceLogger, stopping: threading.Event) -> None:
        ledger, settings = Ledger.of(self.target.journal, self.table), self._settings
        with closing(self._backlog()) as backlog, ExitStack() as cleanup:
            backlog.begin()
            _backlogs.setdefault(self.target, {})[self.table] = backlog
            cleanup.callback(_backlogs[self.target].pop, self.table)
            while not stopping.is_set() and settings == self._settings:
                if not (due := backlog.due()):
                    continue
                with ledger.held():
                    try:
                        batches = self._batches(writer, ledger, backlog, due, logger, stopping)
                        with closing(writer.write_all(batches)) as written:
                            for batch, receipt in written:
                                logger.receipt(batch, receipt)
                                backlog.committed(batch.marks)
                                if stopping.is_set():
                                    ledger.doubt()
                                    return
                    except BaseException:
                        ledger.doubt()
                        raise

    @property
    def _settings(self) -> SourceSettings:
        return self.project.settings.source(self.table)

    def _backlog(self) -> Backlog:
        return Backlog(self.target.journal, self.table, self._settings.files, self.project.folder)

    def _batches(
        self,
        writer: Writer,
        ledger: Ledger,
        backlog: Backlog,
        due: list[tuple[str, Listed]],
        logger: SourceLogger,
        stopping: threading.Event,
    ) -> Iterator[Batch]:
        """Small files share a batch, as long as their layout is the same."""
        waiting, marks, size = list[Piece](), backlog.forgotten(), 0
        layout, deadline = None, time.monotonic() + _ROUND_SECONDS
        for place, listed in due:
            for each in self._pieces(writer, ledger, backlog, place, listed, logger):
                if isinstance(each, Mark):
                    marks.append(each)
                    continue
                if each.messages and layout not in (None, each.chunk.layout):
                    yield ledger.batch(waiting, marks)
                    waiting, marks, size = [], [], 0
                waiting.append(each)
                layout = each.chunk.layout if each.messages else layout
                before = each.before.prefix.length if each.before and not each.before.rest else 0
                size += each.after.prefix.length - before
                if size >= BATCH_BYTES or len(waiting) >= _FILES_IN_A_BATCH:
                    yield ledger.batch(waiting, marks)
                    waiting, marks, size, layout = [], [], 0, None
            if stopping.is_set() or time.monotonic() > deadline:
                break
        if waiting or marks:
            yield ledger.batch(waiting, marks)

    def _pieces(
        self, writer: Writer, ledger: Ledger, backlog: Backlog, place: str, listed: Listed, logger: SourceLogger
    ) -> Iterator[Piece | Mark]:
        """Yield a file's new pieces, and then the mark which says that it has been looked at as it is."""
        settings, store, age = self._settings, backlog.store_of(place), time.time() - listed.modified
        label = place.removeprefix(f"{self.project.folder}/")
        is_finished = not store.may_grow or age >= (settings.finished_after or float("inf"))
        options = Options(self._format(), settings.encoding, settings.header, trusts_its_start=True)
        matcher = writer.matcher(self.table)
        try:
            with ExitStack() as cleanup:
                path = cleanup.enter_context(store.fetched(place))
                file = File(place, label, path, listed.inode, store.may_grow, age >= _STILL_SECONDS, is_finished)
                taking = Taking(self.target, ledger, file, options, cleanup, backlog.place_of)
                if not taking.record and backlog.was_rotated_before_following(place, listed):
                    yield backlog.looked_at(place, listed, 0)
                    return
                yield from taking.pieces(matcher)
        except InputError as error:
            again_at = time.time() + _STILL_SECONDS if isinstance(error, ChangedError | UnreachableError) else None
            backlog.failed(place, listed, f"{label}: {error}", again_at)
            return
        notes = [*taking.notes]
        if not taking.lineage.is_certain and taking.record and file.is_still:
            notes.append(f"it is taken for a shorter copy of {taking.record.place}, as their lines agree")
        for note in notes:
            if logger.is_due((place, note), every=3600):
                log.warning("%s: %s: %s", self.table, label, note)
        if not (taking.lineage.is_certain or file.is_still):
            backlog.look_again(place, listed, listed.modified + _STILL_SECONDS)
        elif taking.bytes_left and settings.finished_after:
            backlog.look_again(place, listed, listed.modified + settings.finished_after)
        yield backlog.looked_at(
            place, listed, taking.bytes_left or int(not (taking.lineage.is_certain or file.is_still))
        )

    def _format(self) -> Format | None:
        try:
            return formats.named(self._settings.format) if self._settings.format else None
        except InputError as error:
            raise SettingsError(f"{FILE}: sources.{self.table.table}.format: {error}") from None
