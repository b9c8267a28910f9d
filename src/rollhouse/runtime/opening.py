"""Opening a warehouse so that the engine works while Python imports."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rollhouse.project.overrides import settings_for
from rollhouse.project.settings import TargetSettings
from rollhouse.targets.registry import open_target

if TYPE_CHECKING:
    from rollhouse.runtime.owner import Owner


@contextmanager
def open_owner(folder: Path, directory: Path, chosen: TargetSettings | None) -> Iterator["Owner"]:
    """Yield the Owner of the project in `folder`. The caller holds the lock on `directory`."""
    settings = settings_for(folder, chosen)
    with open_target(folder, settings, chosen, directory) as target:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(target.engine.parser.warm_up)  # If it fails, whatever needs the answer asks again.
            from rollhouse.runtime.owner import Owner
        with closing(Owner(folder, settings, chosen, target)) as owner:
            yield owner
