"""Cutting the part of a file that a table has yet to take into pieces."""

import codecs
import io
import re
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
from rollhouse.ingest.formats import json_so_far
from rollhouse.ingest.formats import registry as formats
from rollhouse.ingest.formats.base import SAMPLE_BYTES, Chunk, Format, Input, Unwrapped
from rollhouse.ingest.formats.text import TextFormat, read_blocks, with_last
from rollhouse.ingest.sources.files.ledger import NO_MESSAGES, Ledger, Piece
from rollhouse.ingest.sources.files.lineage import File, Lineage, trace
from rollhouse.ingest.sources.files.patterns import before_rotation
from rollhouse.ingest.sources.files.prefixes import TAIL_BYTES, Growing, heads_of
from rollhouse.ingest.sources.files.survey import Survey, is_plain, is_wide, length_with_digest, still_has, unpacked
from rollhouse.state.values import FileProgress, TakenFile, Unfinished
from rollhouse.targets.target import Target

CUT_LINE = "a line was stored before it was finished, so its row may be wrong"
_REWRITTEN = "this file was loaded before with other content; rows that are in both now count twice"
_UNDECIDED = "ascii"
"""The encoding of a record whose text so far is the same in UTF-8 and in Windows-1252."""
_JSON = formats.of_layout(Layout())
_LONGEST_LINE, _LONGEST_DOCUMENT = 1 << 26, 1 << 28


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
        self._open_end = b""
        """What follows the last whole record, if that is taken too."""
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
            if record and (shortened := self._shortened(record, input)):
                yield from self._split(shortened, input)
            return
        if self.is_loaded and not self._options.again:
            if record and not self.lineage.is_copy and (record.place, record.inode) != (file.place, file.inode):
                yield self._piece(NO_MESSAGES, replace(record, place=file.place, inode=file.inode))
            return
        if record and record.rest:
            self.notes.append(f"resumed after the first {record.rest.messages:,} records")
            self._open_end = self.survey.read(record.open_line - 1, record.prefix.length) if record.open_line else b""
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
                        return Survey(file.path, stream, lambda _: (), after, is_finished=file.is_finished), Lineage(id)
        return None

    def _can_append(self, record: TakenFile) -> bool:
        return bool(record.inode and record.prefix.lines > 2 and not (record.rest or record.open_line))

    def _surveyed(self, cleanup: ExitStack, place_of: Callable[[int], str | None]) -> tuple[Survey, Lineage]:
        file, records = self._file, dict[str, TakenFile]()

        def lengths(heads: list[str]) -> list[int]:
            records.update(self._ledger.at(file.place, file.inode) | self._ledger.like(heads))
            return [each.prefix.length for each in records.values()]

        with unpacked(file.path) as stream:
            survey = Survey(file.path, stream, lengths, is_finished=file.is_finished)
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
        return TakenFile(
            growing.prefix, survey.heads, file.place, file.inode, self._layout(input).text, self._to_keep(input)
        )

    # Deciding what to take

    def _shortened(self, record: TakenFile, input: Input) -> TakenFile | None:
        """Return the record of a log that was truncated while it was taken, for what its rotated copy has of it."""
        file, rest = self._file, record.rest
        if not (rest and file.is_still and file.place != record.place == before_rotation(file.place)):
            return None
        if rest.start >= self.survey.all.length or still_has(Path(record.place), record.prefix):
            return None
        if not (end := self._whole_length(rest.start, Layout.of(record.layout), input)):
            return None
        return replace(record, prefix=self.survey.prefix_at(end), place=file.place, inode=file.inode, open_line=0)

    def _claim(self, record: TakenFile | None, input: Input) -> tuple[TakenFile, list[Rejection]] | None:
        """Return the record of all that can be taken now, none of which is committed yet."""
        survey, file = self.survey, self._file
        if not (found := self._start_after(record) if record else (survey.zeros, 0, [])):
            return None
        start, lines, rejections = found
        # If only a dead letter has come of it so far, its start has yet to show how it is written.
        goes_on = bool(
            record and (start > len(survey.start) or survey.start[:start].strip(codecs.BOM_UTF8 + b" \t\r\n"))
        )
        if record or self._format(survey).is_text:
            layout = Layout.of(record.layout) if record and goes_on else None
            first = record.open_line - 1 if record and _may_be_cut(record) else start
            whole = self._whole_length(first, layout, input)
        else:
            first = whole = survey.all.length
        # An archive of a log ends where the log did, which may be inside a line.
        end = survey.all.length if file.is_finished or not (survey.is_plain or record) else whole
        if (end <= start and not rejections) or end < (record.prefix.length if record else start):
            return None
        if (
            not record
            and end < survey.all.length
            and survey.all.lines == 1
            and self._ledger.has_first_line(survey.heads)
        ):
            return None  # Its second line will show whether it is a copy.
        self._open_end = survey.window[max(whole, first, survey.window_start) - survey.window_start :] * (whole < end)
        line_start = survey.window_start + max(survey.window.rfind(each) for each in (b"\n", b"\r")) + 1
        place, inode = (record.place, record.inode) if record and self.lineage.is_copy else (file.place, file.inode)
        self._note_start(record)
        begun = self._known if self._known and not self._known["done"] and not record else FileProgress(done=True)
        claim = TakenFile(
            survey.prefix_at(end),
            heads_of(survey.start[:end]) if survey.digest or not record else record.heads,
            place,
            inode,
            record.layout if record else "",
            self._to_keep(input),
            rest=Unfinished(start, lines, begun.get("messages", 0), begun.get("layout", ""), goes_on),
            open_line=line_start + 1 if whole < end and line_start < end else 0,
        )
        self.notes += [f"resumed after the first {begun['messages']:,} records"] if "messages" in begun else []
        return claim, rejections

    def _start_after(self, record: TakenFile) -> tuple[int, int, list[Rejection]] | None:
        """Return where to go on, the lines before that, and a dead letter if a stored line has become longer."""
        survey, start, lines = self.survey, record.prefix.length, record.prefix.lines
        if not record.open_line or start >= survey.all.length:
            return start, lines, []
        with survey.between(start, survey.all.length) as stream:
            more = re.split(rb"(?<=\r)(?!\n)", stream.readline(_LONGEST_LINE), maxsplit=1)[0]
        begun = survey.read(record.open_line - 1, start)
        is_unfinished = _is_json(record) and json_so_far.starts_unfinished(begun + more)
        if not record.is_open_line_stored and (more.strip() or is_unfinished or b"\n" in begun):
            return record.open_line - 1, lines - begun.count(b"\n"), []
        if not (_may_be_cut(record) and more.strip()):
            return start, lines, []
        if not (more.endswith((b"\n", b"\r")) or self._file.is_finished):
            return None
        return start + len(more), lines + 1, [Rejection(Event(0, b""), CUT_LINE, excerpt((begun + more).strip()))]

    def _whole_length(self, start: int, layout: Layout | None, input: Input) -> int:
        """Return where its last whole record after `start` ends, or 0 if there is none near its end."""
        survey, first = self.survey, max(start, self.survey.window_start)
        text = survey.window[first - survey.window_start :]
        if self._file.is_finished and text.endswith(b"\n") and not layout and not _looks_like_json(survey.start):
            return survey.all.length
        format = formats.of_layout(layout := layout or self._layout(input))
        if not isinstance(format, TextFormat):
            return survey.all.length
        is_document = format.name == _JSON.name and start < first and not self._file.is_finished
        is_document = is_document and not json_so_far.starts_with_a_whole_line(survey.read(start, start + SAMPLE_BYTES))
        if is_document and survey.all.length - start <= _LONGEST_DOCUMENT:  # Its last lines may look like events.
            first, text = start, survey.read(start, survey.all.length)
        text = re.sub(rb"\r(?!\n)", b"\n", text) if b"\r" in text else text
        length = format.whole_length(text, layout, input.matcher)
        return first + length if length and first + length >= survey.window_start else 0

    def _layout(self, input: Input) -> Layout:
        """Return a layout that shows where its records end, going by the same signs as splitting it does."""
        survey, format, may_be_lines = self.survey, self._format(self.survey), bool(input.matcher.text_field)
        start = survey.read(survey.zeros, survey.zeros + (SAMPLE_BYTES if may_be_lines else TAIL_BYTES))
        looks_like_json = format not in formats.FORMATS and _looks_like_json(start)
        if format.name == _JSON.name or (looks_like_json and not may_be_lines):
            return Layout()
        if format not in formats.FORMATS and not self._file.is_finished and json_so_far.starts_unfinished(start):
            return Layout()
        try:
            return next(format.split(replace(input, stream=io.BytesIO(start))), NO_MESSAGES).layout
        except InputError:
            if looks_like_json:  # What it wraps does not matter here.
                return Layout()
            raise

    def _format(self, survey: Survey) -> Format:
        return formats.of_file(before_rotation(self._file.label), survey.start, self._options.format)

    def _encoding(self) -> str:
        """Windows-1252 is only ever a guess for text that is not UTF-8, so one stray byte does not settle it."""
        known = self.record.encoding if self.record else _UNDECIDED
        return self._options.encoding or (self.survey.encoding if known in (_UNDECIDED, "cp1252") else known)

    def _to_keep(self, input: Input) -> str:
        """Return the encoding for its record."""
        known = self.record.encoding if self.record else _UNDECIDED
        return self._options.encoding or (input.encoding if known == _UNDECIDED and not self.survey.is_ascii else known)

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
            self.notes.append(_REWRITTEN)
        elif longer := self.lineage.longer:
            self.notes.append(
                f"it begins as {longer.place} did, which was longer; rows that are in both now count twice"
            )
        elif self.survey.heads[1:] and any(
            (each.place, each.heads) == (file.place, self.survey.heads)
            for each in self._ledger.at(file.place, 0).values()
        ):
            self.notes.append(_REWRITTEN)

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
                    after = replace(claim, rest=reached, layout=claim.layout if layout else _for_the_rest(chunk).text)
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
        piece = replace(piece, open_end=self._open_end) if self._open_end and not after.rest else piece
        self.record = after
        return self._ledger.note(piece)


def _for_the_rest(chunk: Chunk) -> Layout:
    """Return the layout of whatever is appended to the text that `chunk` is from."""
    return replace(chunk.layout, records=chunk.path) if isinstance(chunk, Unwrapped) else chunk.layout


def _looks_like_json(start: bytes) -> bool:
    return isinstance(_JSON, TextFormat) and _JSON.recognizes(start.removeprefix(codecs.BOM_UTF8))


def _is_json(record: TakenFile) -> bool:
    return Layout.of(record.layout).format == _JSON.name


def _may_be_cut(record: TakenFile) -> bool:
    """Tell whether its last line was stored and may yet go on. A JSON object that was stored was whole."""
    return bool(record.open_line and record.is_open_line_stored and not _is_json(record))
