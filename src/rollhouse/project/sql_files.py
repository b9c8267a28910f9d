"""Finding a project's SQL files, putting them in order, and cutting them into statements as migration tools do."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from rollhouse.errors import InputError, Problem
from rollhouse.project import placeholders
from rollhouse.project.settings import FILE, Placeholders, read_settings
from rollhouse.sql.parser import Parser
from rollhouse.text_encoding import read_text

_LINE_END = re.compile(r";[ \t]*(--|#).*")
_SILENCE = re.compile(r"(?:--|/\*|#)\s*rollhouse:\s*ignore +([\w-]+(?: *, *[\w-]+)*)", re.IGNORECASE)
# The markers of goose, sql-migrate and dbmate; and those of bun, Uptrace, Drizzle and Liquibase.
_DIRECTION = re.compile(r"\s*--\s*(?:\+goose\s+|\+migrate\s+|migrate:\s*)(up|down)\b", re.IGNORECASE)
_BREAK = re.compile(
    r"\s*--\s*((bun|migration|gopg):split\s*$|> statement-breakpoint|\+(goose|migrate) statementend|changeset \S+:\S)",
    re.IGNORECASE,
)
_CHANGING = re.compile(r"\b(DROP|RENAME|EXCHANGE|MODIFY|REPLACE)\s", re.IGNORECASE)
_VERSION = re.compile(r"v?(\d+(?:[._]\d+)*)")
_UNDOING = {
    r"(?<![a-z])down(?![a-z])": "up",
    r"(?<![^/])u(?=[\d._]+__)": "v",
    r"\.undo\.": ".do.",
    r"\.rollback\.": ".",
}
"""How the path of a file that undoes a migration differs from that of the migration."""


@dataclass(frozen=True)
class Place:
    """Where a statement is in the project's files."""

    file: str
    line: int
    silenced: frozenset[str] = frozenset()
    """The rules that a comment switches off for the statement."""
    number: int = 0
    """Its position among the statements of all files."""

    def problem(self, message: str) -> Problem:
        return Problem(self.file, self.line, message)


GENERATED = Place(FILE, 1)
"""The place of the objects that settings declare."""


@dataclass(frozen=True)
class Written:
    """One statement, with its placeholders filled."""

    text: str
    place: Place
    lines: Sequence[int] = field(repr=False)
    """For each line of the text, its number in the file."""

    def problem(self, message: str, line: int = 0) -> Problem:
        return Problem(self.place.file, self.lines[min(line, len(self.lines) - 1)], message)


@dataclass(frozen=True)
class SqlFiles:
    """Files, and folders of them. `paths` and the names in findings start at `root`."""

    root: Path
    paths: Sequence[str]

    @property
    def missing(self) -> list[Path]:
        return [self.root / each for each in self.paths if not (self.root / each).exists()]

    def find(self) -> dict[str, Path]:
        """Return each file by its name, in the order in which they are played."""
        found: dict[str, Path] = {}
        for each in self.paths:
            top = self.root / each
            names = [PurePath()] if top.is_file() else _without_undoing(top, _sql_below(top))
            if not (top.is_file() and _is_down(top)):
                found |= {(each / name).as_posix(): top / name for name in sorted(names, key=_natural_order)}
        return found

    def statements(self, parser: Parser, values: Placeholders) -> list[Written]:
        files = {name: _lines_to_play(_read(path), values) for name, path in self.find().items()}
        contents = ["\n".join(line for _, line in lines) for lines in files.values()]
        found: list[Written] = []
        for (file, lines), content, texts in zip(files.items(), contents, parser.split_all(contents), strict=True):
            end = 0
            for first, text in texts:
                # A statement's comments start where the last one's end, and go to the end of its last line.
                start, end = end, content.index(text, end) + len(text)
                end += len(rest[0]) if (rest := _LINE_END.match(content, end)) else 0
                silenced = " ".join(_SILENCE.findall(content, start, end)).lower().replace(",", " ").split()
                numbers = [number for number, _ in lines[first - 1 : first + text.count("\n")]]
                found.append(Written(text, Place(file, numbers[0], frozenset(silenced), len(found) + 1), numbers))
        return found


def locate(paths: Sequence[Path], project: Path) -> tuple[Path, list[str]]:
    """Return the folder whose settings hold for `paths`, and the paths from there. None if they are its own schema."""
    whole = [each.resolve() for each in paths]
    if not (found := SqlFiles(Path(), [*map(str, paths)])).find() or found.missing:
        raise InputError(f"there is no SQL file in {(found.missing or paths or [project])[0]}")
    root = next((each for each in (whole[0], *whole[0].parents) if (each / FILE).is_file()), project.resolve())
    own = [(root / each).resolve() for each in read_settings(root).schema_paths]
    if (root / FILE).is_file() and whole in (own, [root]) and all(each.exists() for each in own):
        return root, []
    return root, [(each.relative_to(root) if each.is_relative_to(root) else each).as_posix() for each in whole]


def _read(path: Path) -> str:
    try:
        return read_text(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _sql_below(folder: Path) -> list[PurePath]:
    paths = (path for path in folder.rglob("*") if path.suffix.lower() == ".sql" and path.is_file())
    names = (path.relative_to(folder) for path in paths)
    # A repository's hidden folders hold other things, such as a warehouse's own metadata.
    return [n for n in names if not any(p.startswith(".") for p in ([n.name] if folder.name == "schema" else n.parts))]


def _is_down(name: PurePath) -> bool:
    return name.name.lower().endswith(".down.sql")


def _without_undoing(folder: Path, names: list[PurePath]) -> list[PurePath]:
    """Leave out each `*.down.sql`, and any other file that undoes one of `names`. Two files of CREATEs both stay."""
    named = {name.as_posix().lower(): name for name in names}

    def undoes(text: str) -> bool:
        found = ((each, other) for pattern, other in _UNDOING.items() for each in re.finditer(pattern, text))
        twins = [named[twin] for at, other in found if (twin := text[: at.start()] + other + text[at.end() :]) in named]
        return bool(twins) and any(_CHANGING.search(_read(folder / each)) for each in (named[text], *twins))

    return [name for name in names if not (_is_down(name) or undoes(name.as_posix().lower()))]


def _natural_order(name: PurePath) -> list[tuple[object, ...]]:
    """2 comes before 10, and `V1__a` before `V1_1__b`. Flyway's repeatable `R__` comes after every version."""

    def key(part: str) -> tuple[object, ...]:
        text = part.lower()
        version = _VERSION.match(text)
        numbers = [int(each) for each in re.findall(r"\d+", version[1])] if version else []
        pieces = [int(piece) if n % 2 else piece for n, piece in enumerate(re.split(r"(\d+)", text))]
        return not version, numbers, pieces, part

    return [key(part) for part in name.parts]


def _lines_to_play(content: str, values: Placeholders) -> list[tuple[int, str]]:
    """Return the lines with their numbers. A marker becomes a semicolon, and a down migration is left out."""
    return [(n, part) for n, line in _upward(content) for part in placeholders.fill(line, values).split("\n")]


def _upward(content: str) -> Iterator[tuple[int, str]]:
    is_down = False
    for number, line in enumerate(content.split("\n"), 1):
        if direction := _DIRECTION.match(line):
            is_down = direction[1].lower() == "down"
        if direction or not is_down:
            yield number, ";" if direction or _BREAK.match(line) else line
