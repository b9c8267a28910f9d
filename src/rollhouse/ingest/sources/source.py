"""`Source`: something that `rollhouse run` reads events from, such as a Kafka topic.

To add a kind of source, subclass `PolledSource` in a file of its own, and list the class in `registry.py`. It then has
a thread, a checkpoint, dead letters, `unique`, pause and status.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from typing import ClassVar, Generic, TypeVar

from rollhouse.ingest.batch import Batch
from rollhouse.ingest.sources.reporting import SourceLogger
from rollhouse.ingest.writer import Writer
from rollhouse.project.project import Project
from rollhouse.project.schema import Schema
from rollhouse.reports import PartitionLag, Progress
from rollhouse.sql.quoting import Name
from rollhouse.state.records import Mark, Records
from rollhouse.targets.target import Target

_Position = TypeVar("_Position")


class Log(ABC):
    """The events that a table has taken, as one replay reads them again."""

    dead_letters: str
    """An SQL condition for the table's dead letters that came from this log. The replay makes them anew."""
    rebuilds_table = False
    """Whether the table itself is rebuilt, besides those below it. It then takes no events during the replay."""

    @property
    @abstractmethod
    def identity(self) -> object:
        """Which events it has, and how they are read, as JSON. An interrupted replay resumes only if it is the same."""

    @abstractmethod
    def mark_end(self) -> list[Mark]:
        """Return marks that say how far the log has been read. The caller holds the fence, and commits them."""

    @abstractmethod
    def read_again(self, writer: Writer, copy: Name, progress: Progress) -> None:
        """Write the events to `copy`, a copy of the table. Raise ChangeRefusedError if some are gone.

        Each batch carries the position that it reaches, and a later call goes on from there.
        """


class Source(ABC):
    """One place from which one table gets events. Making a Source is cheap, and connects to nothing."""

    kind: ClassVar[str]
    """What `status` calls it."""
    needs_reader: ClassVar[bool] = True
    """False if something other than Rollhouse reads it."""

    def __init__(self, target: Target, project: Project, table: Name) -> None:
        self.target, self.project, self.table = target, project, table

    @classmethod
    @abstractmethod
    def declared(cls, target: Target, project: Project, schema: Schema) -> Iterable["Source"]:
        """Return the sources of this kind that the project's settings or schema declare."""

    @abstractmethod
    def read(self, writer: Writer, logger: SourceLogger, stopping: threading.Event) -> None:
        """Write batches from the checkpoint on, until `stopping` is set.

        If this raises or returns before then, it is called again after a wait.
        """

    @property
    def identity(self) -> object:
        """All that `read` depends on. When `apply` changes it, the source's reader is replaced."""
        return None

    @property
    def description(self) -> str:
        """What it reads, for the line that is logged when its reader starts."""
        return f"its {self.kind}"

    def notes(self) -> list[str]:
        """Return a sentence for each of its settings that has no effect."""
        return []

    def lag(self) -> list[PartitionLag]:
        """Return how far behind it is, if that can be known. Raises RollhouseError if it cannot be reached."""
        return []

    def log(self, *, allow_drop: bool) -> Log | None:
        """Return its events for a replay, if they can be read again. With `allow_drop`, some may be missing."""
        return None


class PolledSource(Source, Generic[_Position]):
    """A source that is read in order, so that one position says how far. A position is any JSON value but null."""

    poll_seconds = 0.2

    @abstractmethod
    def batches(self, after: _Position | None) -> Generator[tuple[Batch, _Position] | None, None, None]:
        """Yield each batch with the position that it reaches, and None whenever there is nothing to read yet.

        `after` is the position of the last committed batch, or None if there has been none.
        """

    @property
    def checkpoints(self) -> Records[Name, _Position]:
        return self.target.journal.positions(self.kind)

    def read(self, writer: Writer, logger: SourceLogger, stopping: threading.Event) -> None:
        start = self.checkpoints.get(self.table)
        before = self.checkpoints.set(self.table, start)
        with closing(self.batches(start)) as batches:
            for polled in batches:
                if polled is None:
                    stopping.wait(self.poll_seconds)
                else:
                    batch, after = polled[0], self.checkpoints.set(self.table, polled[1])
                    logger.receipt(batch, writer.write(replace(batch, marks=[after], expects=[before])))
                    before = after
                if stopping.is_set():
                    return
