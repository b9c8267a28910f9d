"""Writing the files of a new project, such as one of the folders in `templates/`."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from rollhouse.errors import InputError, UnknownNameError

_FOLDER = Path(__file__).parent / "templates"
TEMPLATES = sorted(path.name for path in _FOLDER.iterdir())


def create_project(directory: Path, template: str) -> list[str]:
    """Copy a template into `directory`, and return the names of its files. Nothing is overwritten."""
    if template not in TEMPLATES:
        raise UnknownNameError.among("template", template, TEMPLATES, "")
    root = _FOLDER / template
    paths = (path for path in sorted(root.rglob("*")) if path.is_file())
    return write_project(directory, {str(path.relative_to(root)): path.read_bytes() for path in paths})


def check_room(directory: Path, names: Iterable[str]) -> None:
    """Raise InputError if `directory` has a project, or any of these files."""
    if taken := [name for name in ("schema", *names) if os.path.lexists(directory / name)]:
        raise InputError(f"{directory / taken[0]} exists already; choose an empty folder")


def write_project(directory: Path, files: Mapping[str, bytes]) -> list[str]:
    """Write all of a new project's files or none, and return their names."""
    check_room(directory, files)
    try:
        with ExitStack() as undo:
            for name, content in files.items():
                path = directory / name
                for folder in reversed(path.parents):
                    if not folder.exists():
                        folder.mkdir()
                        undo.callback(folder.rmdir)
                with path.open("xb") as file:
                    undo.callback(path.unlink)
                    file.write(content)
            with (directory / ".gitignore").open("a") as ignored:
                ignored.write(("\n" if ignored.tell() else "") + ".rollhouse/\n")
            undo.pop_all()
    except OSError as error:
        raise InputError(f"cannot write {error.filename or directory}: {error.strerror}") from None
    return [*files, ".gitignore"]
