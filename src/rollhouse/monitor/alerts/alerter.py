"""The thread of `run` that looks at the status, and tells the webhook what has started and ended."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from rollhouse.errors import RollhouseError
from rollhouse.monitor.alerts import webhook
from rollhouse.monitor.alerts.lifecycle import Alert, Sighting, advance
from rollhouse.monitor.alerts.message import body_of, text_of
from rollhouse.monitor.alerts.store import Changes, InJournal, InMemory, Store
from rollhouse.project.project import Project
from rollhouse.reports import Status, StatusProblem
from rollhouse.targets.target import Target

log = logging.getLogger("rollhouse")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 10
_LONGEST_BACK_OFF = 60
_CLAIM_SECONDS = 6 * webhook.TIMEOUT_SECONDS
_PASSING_FAILURES = 3


class Alerter:
    """It holds no lock while it posts, so a slow webhook delays nothing but other alerts."""

    def __init__(
        self, target: Target, project: Project, status: Callable[[], Status], has_masks: Callable[[], bool]
    ) -> None:
        self._project, self._status, self._has_masks = project, status, has_masks
        self._stored, self._own = InJournal(target), InMemory()
        self._hides_events = True
        self._failures, self._next_try = 0, 0.0
        self._warehouse_error: str | None = None
        self._unrecorded: dict[Store, Callable[[dict[str, Alert]], Changes]] = {}
        """The outcome of a post, until its store has taken it. Nothing more of that store's is posted before."""
        self.failure: str | None = None
        """Why the webhook takes no messages, if it has refused several in a row."""
        webhook.address_of(project.settings.alerts)  # A wrong one keeps `run` from starting.

    def watch(self, stop: threading.Event) -> None:
        while not stop.wait(self._pause):
            if not (address := webhook.address_of(self._project.settings.alerts)):
                self.failure = None
                continue
            try:
                self._look()
                self._tell(self._stored, address, stop)
            except Exception as error:
                if self._warehouse_error is None:
                    log.warning("cannot look for problems: %s", error, exc_info=not isinstance(error, RollhouseError))
                self._warehouse_error = str(error)
            else:
                self._warehouse_error = None
            self._note_warehouse_error()
            self._tell(self._own, address, stop)

    @property
    def _pause(self) -> float:
        settings = self._project.settings.alerts
        shortest = min(settings.start_after_seconds, settings.end_after_seconds)
        return max(_SHORTEST_PAUSE, min(shortest / 3, _LONGEST_PAUSE))

    def _look(self) -> None:
        status, self._hides_events = self._status(), self._has_masks()
        newest = {each.name: each.last_dead_letter.timestamp() for each in status.sources if each.last_dead_letter}
        seen = {
            _key(each.kind, each.subject): self._sighting(each, newest.get(each.subject))
            for each in reversed(status.problem_details)
            if each.kind != "webhook"
        }
        # The status does not judge the lag of a source that has stopped, which is far from having caught up.
        unknown = {_key("lag", each.name) for each in status.sources if each.state != "on"}
        self._stored.update(lambda alerts: advance(alerts, seen, unknown, time.time(), self._project.settings.alerts))

    def _note_warehouse_error(self) -> None:
        problem = StatusProblem("unreachable", "", f"the warehouse cannot be used: {self._warehouse_error}")
        seen = {} if self._warehouse_error is None else {problem.kind: self._sighting(problem, None)}
        self._own.update(lambda alerts: advance(alerts, seen, set(), time.time(), self._project.settings.alerts))

    def _sighting(self, problem: StatusProblem, last_dead_letter: float | None) -> Sighting:
        text = text_of(problem, hides_events=self._hides_events)
        return Sighting(
            problem.kind, problem.subject, text, last_dead_letter if problem.kind == "dead_letters" else None
        )

    def _tell(self, store: Store, address: str, stop: threading.Event) -> None:
        """Post the events that are due, the oldest first, until one is not taken."""
        self._record_outcome(store)
        while not stop.is_set() and time.monotonic() >= self._next_try:
            claimed = store.update(_claim_oldest) if store.is_shared else _claim_oldest(store.all())
            if not claimed:
                return
            [(key, alert)] = claimed.items()
            assert alert
            self._post(store, address, key, alert)

    def _post(self, store: Store, address: str, key: str, alert: Alert) -> None:
        assert alert.due
        told = alert.told
        try:
            name = self._project.settings.alerts.name or self._project.folder.name
            webhook.post(address, body_of(alert, alert.due, name))
        except webhook.WebhookError as error:
            self._back_off(error)
        else:
            log.info("told the webhook that a problem has %s: %s", alert.due, key)
            told, self._failures, self.failure = alert.due, 0, None

        def release(alerts: dict[str, Alert]) -> Changes:
            now = alerts.get(key)
            is_ours = now and (now.since, now.told) == (alert.since, alert.told)
            return {key: replace(now, told=told, claimed_until=0)} if now and is_ours else {}

        self._unrecorded[store] = release
        self._record_outcome(store)

    def _record_outcome(self, store: Store) -> None:
        if store in self._unrecorded:
            store.update(self._unrecorded[store])
            del self._unrecorded[store]

    def _back_off(self, error: webhook.WebhookError) -> None:
        self._failures += 1
        self._next_try = time.monotonic() + min(2 ** (self._failures - 2), _LONGEST_BACK_OFF)
        if self._failures % 10 == 1:
            log.warning("the webhook has not taken an alert, which is sent again: %s", error)
        if self._failures >= _PASSING_FAILURES:
            self.failure = f"the webhook takes no alerts: {error}"


def _claim_oldest(alerts: dict[str, Alert]) -> Changes:
    now = time.time()
    due = [(each.since, key) for key, each in alerts.items() if each.due and each.claimed_until < now]
    return {key: replace(alerts[key], claimed_until=now + _CLAIM_SECONDS) for _, key in sorted(due)[:1]}


def _key(kind: str, subject: str) -> str:
    return f"{kind} {subject}".strip()
