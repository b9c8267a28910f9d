"""The caller's side of `load`: turning a path, a folder, an address or a stream into files that the owner can read."""

import io
import os
import select
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, cast

from rollhouse.errors import InputError
from rollhouse.ingest.sources.files.stores import UnreachableError, open_store
from rollhouse.ingest.sources.load_options import STDIN, Load, Loaded, UnreadableError, is_in_a_bucket
from rollhouse.reports import LoadReport, total

Loadable = str | os.PathLike[str] | IO[bytes]
Send = Callable[[Load], Loaded]

_ROUND_SECONDS = 0.5
_SPARE_BYTES = 256 << 20
"""How much of a stream that is no longer needed may stay on disk."""


def has_many(file: Loadable) -> bool:
    return isinstance(file, str | os.PathLike) and (is_in_a_bucket(os.fspath(file)) or Path(file).is_dir())


def load_each(send: Send, file: Loadable, how: Load) -> Iterator[tuple[str, LoadReport | UnreadableError]]:
    """Yield the name of each file, in the order of their last changes, with its report or what is wrong with it."""
    label = os.fspath(file) if isinstance(file, str | os.PathLike) else STDIN
    if not has_many(file):
        yield label, _attempt(lambda: _load_one(send, file, replace(how, path=Path(label).resolve(), label=label)))
        return
    in_bucket, top = is_in_a_bucket(label), Path(label).resolve()
    with closing(open_store(label if in_bucket else "*", top)) as store:
        if not (listed := store.list()):
            yield label, UnreadableError(f"{label}: there is no file there")
        for place in sorted(listed, key=lambda place: (listed[place].modified, place)):
            name = place if in_bucket else str(Path(label) / Path(place).relative_to(top))
            try:
                with store.fetched(place) as path:
                    own = replace(how, path=path, label=name, address=place if in_bucket else None)
                    yield name, _attempt(lambda: send(own).report)  # noqa: B023
            except UnreachableError as error:
                yield name, UnreadableError(f"{name}: {error}")


@contextmanager
def gathered(files: Sequence[Loadable], how: Load) -> Iterator[list[Load]]:
    """Yield every file that `files` name, all on this machine at once."""
    with ExitStack() as stack:
        found = []
        for file in files:
            label = os.fspath(file) if isinstance(file, str | os.PathLike) else STDIN
            in_bucket, path = is_in_a_bucket(label), Path(label).resolve()
            if has_many(file):
                store = stack.enter_context(closing(open_store(label if in_bucket else "*", path)))
                found += [(stack.enter_context(store.fetched(place)), place) for place in sorted(store.list())]
            elif isinstance(file, str | os.PathLike) and not path.is_fifo():
                found.append((path, label))
            else:
                copy = stack.enter_context(tempfile.NamedTemporaryFile(buffering=0))
                stream = stack.enter_context(Path(file).open("rb")) if isinstance(file, str | os.PathLike) else file
                shutil.copyfileobj(stream, copy)
                found.append((Path(copy.name), label))
        yield [replace(how, path=path, label=label) for path, label in found]


def _attempt(load: Callable[[], LoadReport]) -> LoadReport | UnreadableError:
    try:
        return load()
    except UnreadableError as error:
        return error


def _load_one(send: Send, file: Loadable, load: Load) -> LoadReport:
    if not isinstance(file, str | os.PathLike):
        return _load_stream(send, file, load)
    if not (Path(file).is_fifo() or Path(file).is_char_device()):
        return send(load).report
    with Path(file).open("rb") as stream:
        return _load_stream(send, stream, load)


def _load_stream(send: Send, stream: IO[bytes], how: Load) -> LoadReport:
    """Copy a stream to a file, since it is read twice and maybe by another process. A pipe is loaded as it comes."""
    with tempfile.NamedTemporaryFile(buffering=0) as copy:
        load, reports = replace(how, path=Path(copy.name), label=STDIN), list[LoadReport]()
        if isinstance(stream, io.BufferedReader) and _is_pipe(stream):
            load = _load_as_it_comes(send, stream, cast(IO[bytes], copy), load, reports)
        shutil.copyfileobj(stream, copy)
        last = send(load).report
    if not reports:
        return last
    notes = dict.fromkeys(note for each in reports for note in each.notes)
    return replace(total([*reports, last]), notes=tuple(notes))


def _is_pipe(stream: io.BufferedReader) -> bool:
    return isinstance(stream.raw, io.FileIO) and not stat.S_ISREG(os.fstat(stream.fileno()).st_mode)


def _load_as_it_comes(
    send: Send, pipe: io.BufferedReader, copy: IO[bytes], load: Load, reports: list[LoadReport]
) -> Load:
    """Return how to load the rest, once the pipe has ended or has turned out not to be lines."""
    due, trimmed, failures = None, 0, 0
    while True:
        try:
            if select.select([pipe], [], [], None if due is None else max(0, due - time.monotonic()))[0]:
                if not (data := pipe.read1(1 << 20)):
                    return load
                copy.write(data)
                due = due or time.monotonic() + _ROUND_SECONDS * 2**failures
        except KeyboardInterrupt:
            send(replace(load, may_grow=True))
            raise
        if due is None or time.monotonic() < due:
            continue
        try:
            due, (report, not_needed, can_stream) = None, send(replace(load, may_grow=True))
        except InputError:
            # An archive, or a header, may be incomplete. Each attempt reads all of it, so they become rarer.
            if reports:
                raise
            due, failures = None, failures + 1
            continue
        if report.stored or report.rejected or report.duplicates:
            reports.append(report)
            load = replace(load, again=False, is_streamed=True)
        if not can_stream:
            return load
        if not_needed - trimmed > _SPARE_BYTES:
            _give_up_start(copy, trimmed := not_needed)
            load = replace(load, is_trimmed=True)


def _give_up_start(copy: IO[bytes], length: int) -> None:
    """Make the start of a file a hole, which takes no room on disk."""
    copy.seek(length)
    rest = copy.read()
    copy.truncate(0)
    copy.seek(length)
    copy.write(rest)
