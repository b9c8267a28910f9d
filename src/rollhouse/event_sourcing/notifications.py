"""The notification log of an application that is built on the `eventsourcing` library. Each event is one commit."""

import logging
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from rollhouse.errors import SettingsError, WarehouseError
from rollhouse.event_sourcing.state_schema import import_object
from rollhouse.event_sourcing.tables import real_folder
from rollhouse.ingest.batch import BATCH_BYTES, Batch
from rollhouse.ingest.sources.source import PolledSource
from rollhouse.ingest.writer import Writer
from rollhouse.project.project import Project
from rollhouse.project.schema import Schema
from rollhouse.project.settings import AggregateSettings
from rollhouse.reports import Progress
from rollhouse.sql.quoting import Name
from rollhouse.state.records import Record, Records
from rollhouse.targets.target import Target

log = logging.getLogger("rollhouse")

ORIGIN = "notification "
"""Starts the origin of a dead letter from this source."""
_SMALL_BATCH = 1000
"""After fewer commits than this at the end of the log, the reader waits for more to gather."""
_NOT_BODY = ("originator_id", "originator_version", "originator_topic", "timestamp")


class NotificationSource(PolledSource[int]):
    """The log of one aggregate's `application`. The position is the id of the last notification that was read."""

    kind = "application"

    def __init__(self, target: Target, project: Project, aggregate: AggregateSettings) -> None:
        super().__init__(target, project, project.settings.name(aggregate.base))
        self._aggregate = aggregate
        self._has_warned = False

    @classmethod
    def declared(cls, target: Target, project: Project, schema: Schema) -> list["NotificationSource"]:
        return [cls(target, project, each) for each in project.settings.aggregates if each.application]

    @property
    def identity(self) -> object:
        return self._aggregate

    @property
    def description(self) -> str:
        return f"the notifications of {self._aggregate.application}"

    @property
    def checkpoints(self) -> Records[Name, int]:
        return self.target.journal.notifications

    def batches(self, after: int | None) -> Generator[tuple[Batch, int] | None, None, None]:
        position = after or 0
        with _open(self.project.folder, self._aggregate) as notifications:
            if (end := notifications.end) < position:
                raise WarehouseError(
                    f"the notification log ends at {end}, but was read up to {position}; is it the same database?"
                )
            while True:
                batch, reached = notifications.batch(self.table, position)
                if reached == position:
                    yield None
                    continue
                yield batch, reached
                position = reached
                if not (notifications.has_matched or self._has_warned):
                    self._has_warned = True
                    log.warning("%s: no aggregate class so far is named like %s", self.table, self._aggregate.name)
                if len(batch.messages) < _SMALL_BATCH and position >= notifications.end:
                    yield None


def read_again(
    writer: Writer,
    reached: Record[int],
    folder: Path,
    aggregate: AggregateSettings,
    table: Name,
    copy: Name,
    progress: Progress,
) -> None:
    """Write the log, after the position that was `reached`, to `copy`, a copy of the aggregate's `table`."""
    with _open(folder, aggregate) as notifications:
        position, end = reached.get() or 0, notifications.end
        while position < end:
            batch, position = notifications.batch(copy, position)
            writer.write(replace(batch, copy_of=table, marks=[reached.set(position)]))
            progress(f"replaying {aggregate.prefix}", position, end)


@contextmanager
def _open(folder: Path, aggregate: AggregateSettings) -> Iterator["_Notifications"]:
    assert aggregate.application
    try:
        import eventsourcing  # noqa: F401
    except ImportError:
        raise SettingsError("`application` needs the extra: pip install 'rollhouse[eventsourcing]'") from None
    make = import_object(real_folder(folder), aggregate.application)
    try:
        application = make()
    except Exception as error:
        raise WarehouseError(f"cannot open {aggregate.application}: {type(error).__name__}") from None
    with closing(application):
        if type(application.recorder).__module__ == "eventsourcing.popo":
            raise SettingsError(f"{aggregate.application} keeps its events in memory here; set PERSISTENCE_MODULE")
        yield _Notifications(application, aggregate)


class _Notifications:
    """Turns the events in an open application's log into commits."""

    def __init__(self, application: Any, aggregate: AggregateSettings) -> None:
        self._application, self._aggregate = application, aggregate
        self.has_matched = False

    @property
    def end(self) -> int:
        return int(self._application.recorder.max_notification_id() or 0)

    def batch(self, table: Name, position: int) -> tuple[Batch, int]:
        """Return the commits after `position`, and the position that they reach."""
        latest: dict[Any, Any] = {}
        numbers, messages, size = [], [], 0
        for notification in self._application.recorder.select_notifications(position + 1, self._aggregate.batch_size):
            try:
                message = self._commit(self._application.mapper.to_domain_event(notification), latest)
            except Exception as error:
                raise WarehouseError(f"cannot read notification {notification.id}: {error!r}") from None
            position = notification.id
            if message:
                numbers.append(position)
                messages.append(message)
                if (size := size + len(message)) >= BATCH_BYTES:
                    break
        return Batch(table, messages, lambda event: f"{ORIGIN}{numbers[event.message]}"), position

    def _commit(self, event: Any, latest: dict[Any, Any]) -> bytes | None:
        """Return an event as a commit, or None if it is another aggregate's. `latest` caches rebuilt states."""
        id, version, declared = event.originator_id, event.originator_version, self._aggregate
        if not hasattr(event, "mutate"):
            return None
        before, tenant = latest[id] if id in latest else (self._at(id, version - 1), self._first_tenant(id))
        after = event.mutate(before)
        latest[id] = after, tenant
        subject = before if after is None else after
        if _loose(declared.name) not in (_loose(each.__name__) for each in type(subject).__mro__):
            return None
        self.has_matched = True
        state = _public(subject)
        body = {name: value for name, value in vars(event).items() if name not in _NOT_BODY}
        payload = {
            "ref": {
                "type": {"context": declared.context, "name": declared.name},
                "tenantId": tenant,
                "id": id,
            },
            "version": version,
            "commitTime": event.timestamp,
            "events": [{"name": type(event).__name__, "revision": getattr(event, "class_version", 1), "body": body}],
            "state": {"state": state},
            "scope": {"ownerId": state.get("owner_id"), "spaceId": state.get("space_id")},
            "deleted": after is None,
        }
        commit = {"format": 1, "kind": "state-event", "id": f"{id}@{version}", "payload": payload}
        return to_json(commit, inf_nan_mode="strings", bytes_mode="base64", fallback=_plain)

    def _first_tenant(self, id: Any) -> Any:
        """Return the tenant at creation. It is part of the aggregate's identity, so a later change does not count."""
        [created] = self._application.events.get(id, limit=1)
        return getattr(created.mutate(None), "tenant_id", None)

    def _at(self, id: Any, version: int) -> Any:
        from eventsourcing.application import AggregateNotFoundError

        try:
            return self._application.repository.get(id, version=version) if version >= 0 else None
        except AggregateNotFoundError:
            return None


def _public(aggregate: Any) -> dict[str, Any]:
    """Return the attributes whose names have no leading underscore, and each property `x` that exposes a `_x`."""
    names = (name.removeprefix("_") for name in vars(aggregate))
    hidden = {"id", "version", "created_on", "modified_on", "pending_events"} - vars(aggregate).keys()
    return {
        name: getattr(aggregate, name)
        for name in names
        if name not in hidden and hasattr(aggregate, name) and name[0] != "_"
    }


def _loose(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _plain(value: Any) -> object:
    return vars(value) if hasattr(value, "__dict__") else str(value)
