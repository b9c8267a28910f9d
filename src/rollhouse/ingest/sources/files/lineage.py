"""Deciding whether a file goes on from one that was taken, is a copy of one, or is new."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rollhouse.ingest.sources.files.prefixes import EXACT_LINES, may_be_start
from rollhouse.ingest.sources.files.survey import Survey, begins_with, still_has
from rollhouse.ingest.sources.load_options import is_in_a_bucket
from rollhouse.state.values import TakenFile


@dataclass(frozen=True)
class File:
    """A file as it is now."""

    place: str
    """Its absolute path, or its address in a bucket."""
    label: str
    """What to call it in messages."""
    path: Path
    """Where its bytes can be read."""
    inode: int = 0
    may_grow: bool = False
    """Whether it may still be written or copied."""
    is_still: bool = False
    """Whether it has not changed for some seconds."""
    is_finished: bool = True
    """Whether a last line without a line end is whole."""


class Lineage(NamedTuple):
    id: str | None = None
    """The record that the file goes on from."""
    is_copy: bool = False
    """Whether the file that the record was taken from is still there, and remains its file."""
    is_short_copy: bool = False
    """Whether it has only lines that were taken, and not all of those."""
    is_certain: bool = True
    twin: TakenFile | None = None
    """The record of another file, all of which this new one begins with."""
    longer: TakenFile | None = None
    """The record of a file that may begin with all of this new one."""


def trace(
    file: File, survey: Survey, records: Mapping[str, TakenFile], place_of: Callable[[int], str | None]
) -> Lineage:
    """`place_of` gives the present name of the file with an inode, if that is known."""

    def other_file(record: TakenFile) -> str | None:
        """Return where the record's own file is, unless it is this one, or no longer has those bytes."""
        place = place_of(record.inode) or record.place
        if place == file.place or (file.inode and record.inode == file.inode):
            return None
        return place if is_in_a_bucket(place) or still_has(Path(place), record.prefix) else None

    begun = [(id, each) for id, each in records.items() if each.prefix in survey.prefixes]
    begun.sort(key=lambda pair: (pair[1].inode == file.inode != 0, pair[1].prefix.length), reverse=True)
    if begun and (begun[0][1].inode == file.inode != 0):
        return Lineage(begun[0][0])
    longer = None
    # One line may be a header, which says nothing about the unfinished line after it.
    for id, record in records.items() if survey.all.lines > survey.ends_inside_a_line else ():
        if may_be_start(survey.all, record.prefix):
            is_certain, other = survey.all.lines <= EXACT_LINES and not survey.ends_inside_a_line, other_file(record)
            if not is_certain and other and not is_in_a_bucket(other):
                is_certain = begins_with(Path(other), survey.path)
                if not is_certain and other_file(record):
                    continue
            if file.may_grow:
                # A log that starts again with a long banner looks like the same file being copied, but stays as it is.
                is_copy = is_certain or not (record.place == file.place and file.is_still)
            else:
                is_copy = is_certain and record.place != file.place and not record.rest
            if is_copy:
                return Lineage(id, is_copy=True, is_short_copy=True, is_certain=is_certain)
            longer = record
    twin = None
    for id, record in begun:
        if not (other := other_file(record)):
            return Lineage(id)
        if record.prefix == survey.all or (not is_in_a_bucket(other) and begins_with(Path(other), survey.path)):
            return Lineage(id, is_copy=True)
        # The other is a copy of this log that was taken first, or it has been truncated just now.
        if other.startswith(file.place) or not other_file(record):
            return Lineage(id)
        twin = twin or record
    return Lineage(twin=twin, longer=longer)
