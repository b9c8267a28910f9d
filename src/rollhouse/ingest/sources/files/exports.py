"""`Export`: files that are read whole, whatever has been loaded before."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from rollhouse.errors import InputError
from rollhouse.ingest.batch import Batch, Event
from rollhouse.ingest.converters import Converters
from rollhouse.ingest.formats import registry as formats
from rollhouse.ingest.formats.base import Chunk, Input
from rollhouse.ingest.sources.files.survey import Survey, unpacked
from rollhouse.ingest.sources.load_options import Load
from rollhouse.project.settings import SourceSettings
from rollhouse.reports import Progress
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.quoting import Name


@dataclass(frozen=True)
class Export:
    engine: LocalEngine
    settings: SourceSettings
    files: Sequence[Load]
    digests: set[str] = field(default_factory=set)
    """Those of the files that have been read. The same content counts once."""

    def batches(self, table: Name, converters: Converters, progress: Progress) -> Iterator[Batch]:
        self.digests.clear()
        for file in self.files:
            try:
                yield from self._batches(file, table, converters, progress)
            except InputError as error:
                raise InputError(f"nothing was changed: {file.label}: {error}") from None

    def _batches(self, file: Load, table: Name, converters: Converters, progress: Progress) -> Iterator[Batch]:
        with unpacked(file.path) as stream:
            survey = Survey(file.path, stream, lambda _: ())
        if survey.digest in self.digests:
            return
        self.digests.add(survey.digest)
        named, size = file.format or self.settings.format, survey.all.length
        format = formats.of_file(file.label, survey.start, formats.named(named) if named else None)
        encoding, header = (
            file.encoding or self.settings.encoding or survey.encoding,
            file.header and self.settings.header,
        )
        with survey.between(0, size) as stream:
            path = file.path if survey.is_plain else None
            for chunk in format.split(Input(stream, converters.of(table).matcher, self.engine, encoding, header, path)):
                yield Batch(table, chunk.messages, partial(_origin, file.label, chunk), chunk.layout)
                progress(file.label, size if stream.closed else stream.tell(), size)


def _origin(label: str, chunk: Chunk, event: Event) -> str:
    return f"{label}: {chunk.unit} {chunk.line(event)}"
