"""The file of findings that a project lives with, so that only new ones fail."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import Field

from rollhouse.check.findings import PROVED, STALE, can_be_silenced
from rollhouse.errors import SettingsError
from rollhouse.project.toml import Section, read_toml
from rollhouse.reports import Finding

FILE = "accepted-findings.toml"
_FORMAT = 1
_HEADING = "Written by `rollhouse check --accept`. Remove an entry to see its finding again."


class Entry(Section):
    rule: str
    object: str = ""
    message: str
    file: str = ""
    """Where it was when it was accepted. It may have moved since."""

    @classmethod
    def of(cls, finding: Finding) -> "Entry":
        return cls(rule=finding.rule, object=finding.object, message=finding.message, file=finding.file)

    def is_about(self, folder: Path, files: Collection[str]) -> bool:
        """Whether it is not about other SQL in the same folder, whose objects may have the same names."""
        return self.file in files or not (folder / self.file).is_file()

    @property
    def key(self) -> tuple[str, ...]:
        """A counterexample has other rows each time."""
        return self.rule, self.object, "" if self.rule == PROVED else self.message


class _Accepted(Section):
    format: int = Field(default=_FORMAT, ge=1)
    finding: list[Entry] = []


WasLookedFor = Callable[[Entry], bool]
"""Tells whether a run of `check` would have made an entry's finding, if its fault were still there."""


def marked(
    folder: Path, files: Collection[str], findings: Sequence[Finding], was_looked_for: WasLookedFor = lambda _: False
) -> list[Finding]:
    """Return the `findings` of `files` with `accepted` set, and then a warning for each entry whose finding is gone."""
    entries, found = _read(folder), {Entry.of(each).key for each in findings}
    accepted = {each.key for each in entries if each.is_about(folder, files)}
    text = (folder / FILE).read_bytes().splitlines() if entries else []
    lines = [n for n, line in enumerate(text, 1) if line.strip() == b"[[finding]]"]
    stale = (
        Finding(
            rule=STALE,
            severity="warning",
            file=FILE,
            line=lines[n] if len(lines) == len(entries) else 1,
            message=f"{each.rule} is no longer found in {each.object or each.file}: {each.message}",
            fix="rollhouse check --accept, or remove the entry",
            object=each.object,
        )
        for n, each in enumerate(entries)
        if each.key not in found and each.is_about(folder, files) and was_looked_for(each)
    )
    return [
        *(replace(each, accepted=Entry.of(each).key in accepted and can_be_silenced(each.rule)) for each in findings),
        *stale,
    ]


def accept(folder: Path, files: Collection[str], findings: Sequence[Finding], was_looked_for: WasLookedFor) -> None:
    """Write the file anew, with each of `findings` that can be accepted."""
    import tomlkit  # Not at the top, for it would delay the start of `run`.

    kept = [each for each in _read(folder) if not (each.is_about(folder, files) and was_looked_for(each))]
    new = (Entry.of(each) for each in findings if can_be_silenced(each.rule))
    entries = {(*each.key, each.file): each for each in (*kept, *new)}
    document = tomlkit.document().add(tomlkit.comment(_HEADING)).add("format", _FORMAT)
    if entries:
        document["finding"] = [entries[key].model_dump() for key in sorted(entries, key=lambda key: (key[1], key))]
    (folder / FILE).write_text(tomlkit.dumps(document), "utf-8", errors="replace")


def _read(folder: Path) -> list[Entry]:
    if not (folder / FILE).exists():
        return []
    content = read_toml(_Accepted, folder / FILE, f"{FILE}: ")
    if content.format > _FORMAT:
        raise SettingsError(
            f"{FILE} has format {content.format}, and this Rollhouse reads {_FORMAT}; upgrade Rollhouse"
        )
    return content.finding
