"""Scratch projects, on which `check`, `test` and the like run without touching the user's data."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rollhouse.errors import InputError
from rollhouse.runtime.access import Access

if TYPE_CHECKING:
    from rollhouse.project.settings import TargetSettings
    from rollhouse.runtime.owner import Owner


@contextmanager
def scratch_owner(project: Path, target: "TargetSettings | None", paths: Sequence[str] = ()) -> Iterator["Owner"]:
    """Yield the commands of an empty embedded warehouse that reads the files of `project` as it would for `target`.

    With `paths`, which start at `project`, it reads that SQL instead, and `project` may be any folder.
    """
    if not (paths or any((project / name).exists() for name in ("schema", "rollhouse.toml"))):
        raise InputError(f"{project / 'schema'} does not exist; start a project with `rollhouse init`")
    with tempfile.TemporaryDirectory(prefix="rollhouse-") as folder:
        Path(folder, ".rollhouse").mkdir(mode=0o700)
        for name in ("rollhouse.toml",) if paths else ("datasets", "tests", "rollhouse.toml"):
            Path(folder, name).symlink_to(project.resolve() / name)
        with closing(Access(Path(folder), "embedded")) as access:
            access.commands.stand_for(project.resolve(), target, paths)
            yield access.commands
