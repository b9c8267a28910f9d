"""Which warehouse a command is for."""

import os
from pathlib import Path

from rollhouse.errors import SettingsError, UnknownNameError
from rollhouse.project.settings import FILE, TargetSettings, read_settings


def choose_target(project: Path, name: str | None) -> TargetSettings | None:
    """None for the embedded engine. `name` wins over ROLLHOUSE_TARGET, and either over ROLLHOUSE_URL."""
    name = name or os.environ.get("ROLLHOUSE_TARGET")
    if not name:
        return TargetSettings(url=url) if (url := os.environ.get("ROLLHOUSE_URL")) else None
    if name == "embedded":
        return None
    targets = read_settings(project).targets
    if name not in targets:
        raise SettingsError(str(UnknownNameError.among("target", name, targets, f"declare [targets.NAME] in {FILE}")))
    return targets[name]
