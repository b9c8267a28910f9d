"""Loading a file exactly once. The journal keeps how many of its messages are committed, under its content's hash."""

import codecs
import hashlib
import lzma
import threading
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO
from weakref import WeakValueDictionary

from xopen import xopen

from rollhouse.errors import InputError
from rollhouse.ingest.batch import Batch, Event, report_of
from rollhouse.ingest.formats import registry as formats
from rollhouse.ingest.formats.base import Chunk, Format, Input
from rollhouse.ingest.sources.load_options import STDIN, Load
from rollhouse.ingest.writer import Writer
from rollhouse.reports import LoadReport, Progress, total
from rollhouse.sql.quoting import Name
from rollhouse.state.values import FileProgress
from rollhouse.targets.target import Target
from rollhouse.text_encoding import encoding_of, encoding_sample

_START_BYTES = 16
_loading: WeakValueDictionary[tuple[Name, str], threading.Lock] = WeakValueDictionary()
"""A lock for each content that is being loaded."""
_loading_lock = threading.Lock()


@dataclass(frozen=True)
class _Content:
    """What one pass over a file, after decompression, has found."""

    digest: str
    size: int
    start: bytes
    encoding: str


def load_file(writer: Writer, target: Target, table: Name, load: Load, progress: Progress) -> LoadReport:
    """Load a file into `table`, unless its content has been loaded. A load that was interrupted goes on."""
    chosen = formats.named(load.format) if load.format else None
    with ThreadPoolExecutor(1) as pool:
        inspecting = pool.submit(_inspect, load.path)
        writer.get_ready(table)
    try:
        content = inspecting.result()
        key = table, content.digest
        with _loading_lock:
            lock = _loading.setdefault(key, threading.Lock())
        with lock:
            return _load_once(writer, target, table, load, chosen, content, progress)
    except InputError as error:
        raise InputError(f"{load.label}: {error}") from None


def _inspect(path: Path) -> _Content:
    """Read the file to its end, so that a damaged one is refused before any of it is stored."""
    digest, size, start = hashlib.sha256(), 0, b""

    def blocks(stream: IO[bytes]) -> Iterator[bytes]:
        nonlocal size, start
        while block := stream.read(1 << 20) + stream.readline(1 << 16):
            while block[-1] >= 0x80 and len(block) < 2 << 20 and (more := stream.readline(61)):
                block += more  # In a long line, a character that was cut in two would seem to be stray bytes.
            digest.update(block)
            size, start = size + len(block), start or block[:_START_BYTES]
            yield block

    try:
        with xopen(path, "rb", threads=0) as stream:
            sample = encoding_sample(unread := blocks(stream))
            for _ in unread:
                pass
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        raise InputError(getattr(error, "strerror", None) or f"the file is damaged: {error}") from None
    if start.startswith(b"PK\x03\x04"):
        raise InputError("this is a zip archive or a workbook; unpack it, or save it as CSV")
    return _Content(digest.hexdigest(), size, start, encoding_of(sample))


def _load_once(
    writer: Writer,
    target: Target,
    table: Name,
    load: Load,
    chosen: Format | None,
    content: _Content,
    progress: Progress,
) -> LoadReport:
    journal, key = target.journal, (table, content.digest)
    checkpoint = journal.files.get(key)
    if checkpoint and checkpoint["done"]:
        if not load.again:
            return LoadReport(already_loaded=True, notes=_deletions(target, table))
        checkpoint = None
    notes = [f"resumed after the first {checkpoint['messages']:,} records"] if checkpoint else []
    place = table, str(load.path)
    if load.label != STDIN and journal.file_hashes.get(place, content.digest) != content.digest:
        notes.append("this file was loaded before with other content; rows that are in both now count twice")
    format, encoding = formats.of_file(load.label, content.start, chosen), load.encoding or content.encoding
    if format.is_text and not load.encoding and codecs.lookup(encoding).name != "utf-8":
        notes.append(f"read as {encoding}")

    def batches(input: Input) -> Iterator[Batch]:
        count, previous = 0, journal.files.get(key)
        for chunk in format.split(input):
            layout = repr(chunk.layout.stored)
            if checkpoint and checkpoint["layout"] != layout:
                raise InputError("part of this file was loaded with other options; use the same ones to finish")
            skip = max(0, checkpoint["messages"] - count) if checkpoint else 0
            is_first, count = count == 0, count + len(chunk.messages)
            if skip < len(chunk.messages):
                reached = FileProgress(messages=count, layout=layout, done=False)
                yield Batch(
                    table,
                    chunk.messages[skip:],
                    partial(_origin, load.label, chunk, skip),
                    chunk.layout,
                    [journal.files.set(key, reached)],
                    expects=[journal.files.set(key, previous)],
                    fit_required=is_first,
                )
                previous = reached
            progress(load.label, _bytes_read(input, chunk, content.size), content.size)

    with xopen(load.path, "rb", threads=0) as stream:
        path = load.path if load.path.stat().st_size == content.size else None
        input = Input(stream, writer.matcher(table), target.engine.local, encoding, load.header, path)
        with closing(writer.write_all(batches(input))) as written:
            report = total(report_of(*each) for each in written)
    seen = [journal.file_hashes.set(place, content.digest)] if load.label != STDIN else []
    journal.commit([journal.files.set(key, {"done": True}), *seen])
    return replace(report, notes=tuple(notes))


def _deletions(target: Target, table: Name) -> tuple[str, ...]:
    """Return a note if rows of a loaded file may be gone."""
    if not (changed := [str(name) for name in target.pipeline.below([table]) if target.journal.rows_removed.has(name)]):
        return ()
    return (
        f"rows have been deleted from {', '.join(changed)} since some load; --again loads the file again, "
        "also those of its rows that are still there",
    )


def _bytes_read(input: Input, chunk: Chunk, size: int) -> int:
    if chunk.done is not None:
        return int(size * chunk.done)
    return size if input.stream.closed else input.stream.tell()


def _origin(label: str, chunk: Chunk, skipped: int, event: Event) -> str:
    number = chunk.line(event._replace(message=event.message + skipped))
    return f"{label}:{number}" if chunk.unit == "line" else f"{label} {chunk.unit} {number}"
