"""Where alerts are kept between two looks at the status."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, fields
from typing import Protocol

from rollhouse.monitor.alerts.lifecycle import Alert
from rollhouse.targets.target import Target

Changes = Mapping[str, Alert | None]
_FIELDS = {field.name for field in fields(Alert)}


class Store(Protocol):
    is_shared: bool

    def update(self, change: Callable[[dict[str, Alert]], Changes]) -> Changes:
        """Store and return what `change` makes of the alerts, with nobody else's change between. None removes one."""

    def all(self) -> dict[str, Alert]: ...


class InJournal:
    """The alerts that outlast a restart, and that the workers on one server share."""

    def __init__(self, target: Target) -> None:
        self._target, self.is_shared = target, target.is_shared

    def all(self) -> dict[str, Alert]:
        stored = self._target.journal.alerts.all()
        return {key: Alert(**{name: each[name] for name in _FIELDS & each.keys()}) for key, each in stored.items()}

    def update(self, change: Callable[[dict[str, Alert]], Changes]) -> Changes:
        if not change(self.all()):  # The fence is not taken for nothing.
            return {}
        journal = self._target.journal
        with self._target.between_batches(to_repair=True) if self.is_shared else nullcontext():
            changes = change(self.all())
            journal.commit(journal.alerts.set(key, asdict(each) if each else None) for key, each in changes.items())
        return changes


class InMemory:
    """For the alert that the warehouse, and so the journal, cannot be used."""

    is_shared = False

    def __init__(self) -> None:
        self._alerts: dict[str, Alert] = {}

    def all(self) -> dict[str, Alert]:
        return self._alerts

    def update(self, change: Callable[[dict[str, Alert]], Changes]) -> Changes:
        changes = change(self._alerts)
        self._alerts = {key: each for key, each in {**self._alerts, **changes}.items() if each}
        return changes
