"""Cutting the part of a file that a table has yet to take into pieces."""

import codecs
import io
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from rollhouse.errors import InputError
from rollhouse.ingest.batch import Event, Layout, Rejection, excerpt
from rollhouse.ingest.field_matching import Matcher
from rollhouse.ingest.formats import registry as formats
from rollhouse.ingest.formats.base import Chunk, Format, Input
from rollhouse.ingest.formats.text import TextFormat, read_blocks, with_last
from rollhouse.ingest.sources.files.ledger import NO_MESSAGES, Ledger, Piece
from rollhouse.ingest.sources.files.lineage import File, Lineage, trace
from rollhouse.ingest.sources.files.patterns import before_rotation
from rollhouse.ingest.sources.files.prefixes import TAIL_BYTES, Growing, heads_of
from rollhouse.ingest.sources.files.survey import Survey, is_plain, is_wide, length_with_digest, unpacked
from rollhouse.state.values import FileProgress, TakenFile, Unfinished
from rollhouse.targets.target import Target

CUT_LINE = "a line was stored before it was finished, so its row may be wrong"


@dataclass(frozen=True)
class Options:
    format: Format | None = None
    encoding: str | None = None
    header: bool = True
    again: bool = False
    trusts_its_start: bool = False
    """Whether a file that has grown is known by its inode and its last taken bytes, and not read from its start."""


class Taking:
    """One look at one file. The caller holds the ledger while it is made, and until the first piece is committed."""

    def __init__(
        self,
        target: Target,
        ledger: Ledger,
        file: File,
        options: Options,
        cleanup: ExitStack,
        place_of: Callable[[int], str | None] = lambda _: None,
    ) -> None:
        """Raises InputError if the file cannot be read whole."""
        self._target, self._ledger, self._file, self._options = target, ledger, file, options
        self.notes: list[str] = []
        self.survey, self.lineage = self._appended() or self._surveyed(cleanup, place_of)
        self.record = ledger.records[self.lineage.id] if self.lineage.id else None
        """What has been taken of it, as far as the pieces have got."""
        self._known = target.journal.files.get((ledger.table, self.digest)) if self.digest else None
        self.was_loaded = self.is_loaded and not options.again and bool(self.survey.all.length or self._known)

    @property
    def is_loaded(self) -> bool:
        """Whether all of its content has been taken."""
        if self.record and self.record.rest and not self.lineage.is_short_copy:
            return False
        is_taken = self.record and self.record.prefix.length >= self.survey.all.length
        return bool(is_taken or (self._known and self._known["done"]))

    @property
    def bytes_left(self) -> int:
        """Those of an unfinished last line, once the pieces are used up."""
        return 0 if self.is_loaded else self.survey.all.length - (self.record.prefix.length if self.record else 0)

    @property
    def bytes_not_needed(self) -> int:
        """How much of its start a later look that `trusts_its_start` will not read."""
        record = self.record
        return max(0, record.prefix.length - TAIL_BYTES) if record and self._can_append(record) else 0

    def pieces(self, matcher: Matcher) -> Iterator[Piece]:
        record, file = self.record, self._file
        input = Input(io.BytesIO(), matcher, self._target.engine.local, self._encoding(), self._options.header)
        if self.lineage.is_short_copy:
            return
        if self.is_loaded and not self._options.again:
            if record and not self.lineage.is_copy and (record.place, record.inode) != (file.place, file.inode):
                yield self._piece(NO_MESSAGES, replace(record, place=file.place, inode=file.inode))
            return
        if record and record.rest:
            self.notes.append(f"resumed after the first {record.rest.messages:,} records")
            yield from self._split(record, input)
        elif self._options.again:
            record = None
        record = self.record if record else self._from_an_earlier_release(input)
        if claim := self._claim(record, input):
            yield from self._split(claim[0], input, claim[1])

    # Finding what it goes on from

    def _appended(self) -> tuple[Survey, Lineage] | None:
        file, self.digest = self._file, ""
        own = self._ledger.at(file.place, file.inode).items() if self._options.trusts_its_start else ()
        for id, record in sorted(own, key=lambda pair: -pair[1].prefix.length):
            if (record.place, record.inode) == (file.place, file.inode) and self._can_append(record):
                with unpacked(file.path) as stream:
                    if after := is_plain(stream) and Growing.after(record.prefix, stream):
                        return Survey(file.path, stream, lambda _: (), after), Lineage(id)
        return None

    def _can_append(self, record: TakenFile) -> bool:
        return bool(record.inode and record.prefix.lines > 2 and not (record.rest or record.open_line))

    def _surveyed(self, cleanup: ExitStack, place_of: Callable[[int], str | None]) -> tuple[Survey, Lineage]:
        file, records = self._file, dict[str, TakenFile]()

        def lengths(heads: list[str]) -> list[int]:
            records.update(self._ledger.at(file.place, file.inode) | self._ledger.like(heads))
            return [each.prefix.length for each in records.values()]

        with unpacked(file.path) as stream:
            survey = Survey(file.path, stream, lengths)
        self.digest, encoding = survey.digest, self._options.encoding or survey.encoding
        if survey.start.startswith(b"PK\x03\x04"):
            raise InputError("this is a zip archive or a workbook; unpack it, or save it as CSV")
        if is_wide(encoding) and self._format(survey).is_text:  # Its lines are found, and remembered, in UTF-8.
            self._note_encoding(encoding)
            copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rollhouse-")), "text")
            with unpacked(file.path) as stream, copy.open("wb") as text:
                text.writelines(read_blocks(stream, encoding))
            self._options = replace(self._options, encoding="utf-8", trusts_its_start=False)
            with unpacked(copy) as stream:
                survey = Survey(copy, stream, lengths)
        lineage = trace(replace(file, may_grow=file.may_grow and not self._options.again), survey, records, place_of)
        return survey, Lineage() if self._options.again and lineage.is_copy else lineage

    def _from_an_earlier_release(self, input: Input) -> TakenFile | None:
        """Return a record for a file that the first release took before it grew. It kept only a hash of the whole."""
        survey, file = self.survey, self._file
        digest = self._target.journal.file_hashes.get((self._ledger.table, file.place))
        if self._options.again or not digest or digest == self.digest:
            return None
        done = self._target.journal.files.get((self._ledger.table, digest))
        if not (done and done["done"]) or self._ledger.at(file.place, 0):
            return None
        if not (length := length_with_digest(survey.path, digest)):
            return None
        growing = Growing()
        with survey.between(0, length) as stream:
            while block := stream.read(1 << 20):
                growing.add(block)
        return TakenFile(growing.prefix, survey.heads, file.place, file.inode, self._layout(input).text, input.encoding)

    # Deciding what to take

    def _claim(self, record: TakenFile | None, input: Input) -> tuple[TakenFile, list[Rejection]] | None:
        """Return the record of all that can be taken now, none of which is committed yet."""
        survey, file, rejections = self.survey, self._file, []
        start, lines = (record.prefix.length, record.prefix.lines) if record else (survey.zeros, 0)
        if record and record.open_line and start < survey.all.length:
            with survey.between(record.open_line - 1, survey.all.length) as stream:
                line = stream.readline(1 << 26)
            if line[start - record.open_line + 1 :].strip():
                if not (line.endswith(b"\n") or file.is_finished):
                    return None
                start = record.open_line - 1 + len(line) * record.is_open_line_stored
                lines += record.is_open_line_stored
                rejections += [Rejection(Event(0, b""), CUT_LINE, excerpt(line.strip()))] * record.is_open_line_stored
        whole = self._whole_length(record, input)
        # An archive of a log ends where the log did, which may be inside a line.
        end = survey.all.length if file.is_finished or not (survey.is_plain or record) else whole
        if end <= start and not rejections:
            return None
        line_start = survey.window_start + survey.window.rfind(b"\n", 0, end - survey.window_start) + 1
        place, inode = (record.place, record.inode) if record and self.lineage.is_copy else (file.place, file.inode)
        self._note_start(record)
        begun = self._known if self._known and not self._known["done"] and not record else FileProgress(done=True)
        claim = TakenFile(
            survey.prefix_at(end),
            heads_of(survey.start[:end]) if survey.digest or not record else record.heads,
            place,
            inode,
            record.layout if record else "",
            input.encoding,
            rest=Unfinished(start, lines, begun.get("messages", 0), begun.get("layout", ""), bool(record)),
            open_line=line_start + 1 if whole < end and line_start < end else 0,
        )
        self.notes += [f"resumed after the first {begun['messages']:,} records"] if "messages" in begun else []
        return claim, rejections

    def _whole_length(self, record: TakenFile | None, input: Input) -> int:
        """Return where its last whole record ends."""
        survey, first = (
            self.survey,
            max(record.prefix.length if record and not record.open_line else 0, self.survey.window_start),
        )
        text = survey.window[first - survey.window_start :]
        if not (record or self._format(survey).is_text):
            return survey.all.length
        if self._file.is_finished and text.endswith(b"\n"):
            return survey.all.length
        layout = Layout.of(record.layout) if record else self._layout(input)
        format = formats.of_layout(layout)
        length = format.whole_length(text, layout, input.matcher) if isinstance(format, TextFormat) else len(text)
        return first + length if length else 0

    def _layout(self, input: Input) -> Layout:
        survey = self.survey
        with survey.between(survey.zeros, min(survey.all.length, survey.zeros + TAIL_BYTES)) as stream:
            start = stream.read()
        if start.lstrip(codecs.BOM_UTF8 + b" \t\r\n")[:1] in b"{[" and not self._options.format:
            start = start.partition(b"\n")[0][:1000]  # What it wraps does not matter here.
        chunk = next(self._format(survey, start).split(replace(input, stream=io.BytesIO(start))), NO_MESSAGES)
        return chunk.layout

    def _format(self, survey: Survey, start: bytes = b"") -> Format:
        return formats.of_file(before_rotation(self._file.label), start or survey.start, self._options.format)

    def _encoding(self) -> str:
        known = self.record.encoding if self.record and self.record.encoding != "utf-8" else None
        return self._options.encoding or known or self.survey.encoding

    def _note_start(self, record: TakenFile | None) -> None:
        file, twin = self._file, self.lineage.twin
        if record:
            self.notes += ["its start was loaded before, so only the rest is now"] * (not file.may_grow)
        elif self._options.again:
            pass
        elif twin:
            self.notes.append(f"it begins with all of {twin.place}, which is another file; those rows now count twice")
        elif (
            not file.may_grow
            and self._target.journal.file_hashes.get((self._ledger.table, file.place), self.digest) != self.digest
        ):
            self.notes.append("this file was loaded before with other content; rows that are in both now count twice")

    def _note_encoding(self, encoding: str) -> None:
        if not self._options.encoding and codecs.lookup(encoding).name != "utf-8":
            self.notes.append(f"read as {encoding}")

    # Taking it

    def _split(self, claim: TakenFile, input: Input, rejections: list[Rejection] | None = None) -> Iterator[Piece]:
        assert claim.rest
        survey, rest, end, count = self.survey, claim.rest, claim.prefix.length, 0
        layout = Layout.of(claim.layout) if rest.goes_on else None
        format = formats.of_layout(layout) if layout else self._format(survey)
        if format.is_text:
            self._note_encoding(input.encoding)
        path = survey.path if survey.is_plain and (rest.start, end) == (0, survey.all.length) else None
        with survey.between(rest.start, end) as stream:
            chunks = format.split(replace(input, stream=stream, path=path, layout=layout))
            for chunk, is_last in with_last(chain([next(chunks, NO_MESSAGES)], chunks)):
                if rest.layout not in ("", repr(chunk.layout.stored)):
                    raise InputError("part of this file was loaded with other options; use the same ones to finish")
                skipped, count = max(0, rest.messages - count), count + len(chunk.messages)
                reached = None if is_last else rest._replace(messages=count, layout=repr(chunk.layout.stored))
                if skipped < len(chunk.messages) or (is_last and (count or self.record)):
                    after = replace(claim, rest=reached, layout=claim.layout if layout else chunk.layout.text)
                    share = chunk.done or (1 if stream.closed else stream.tell() / max(1, end - rest.start))
                    yield self._piece(chunk, after, skipped, rest.lines, rejections or [], share)
                    rejections = None
        if not (count or self.record) and end == survey.all.length:
            self._known = {"done": True}

    def _piece(
        self,
        chunk: Chunk,
        after: TakenFile,
        skipped: int = 0,
        lines: int = 0,
        rejections: Sequence[Rejection] = (),
        share: float = 1,
    ) -> Piece:
        self.lineage = self.lineage._replace(id=(id := self.lineage.id or uuid.uuid4().hex[:16]))
        piece = Piece(self._file.label, chunk, id, self.record, after, skipped, lines, rejections, share)
        self.record = after
        return self._ledger.note(piece)
