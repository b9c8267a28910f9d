"""When a problem counts as started or ended, and what the webhook has yet to be told. No input or output."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from rollhouse.project.service_settings import AlertSettings

Event = Literal["started", "ended"]


class Sighting(NamedTuple):
    """A problem as one look at the status found it."""

    kind: str
    subject: str
    text: str
    newest: float | None = None
    """For dead letters, the time of the newest. They alert while this rises, and not for as long as they wait."""


@dataclass(frozen=True)
class Alert:
    """One occurrence of a problem. It is stored in `journal.alerts`, so its fields are part of the stored format."""

    kind: str
    subject: str
    text: str
    since: float
    phase: Literal["pending", "started", "ended"] = "pending"
    told: Event | None = None
    """The last event that the webhook has taken."""
    gone: float | None = None
    """When it was first missed. Any worker that sees it again clears this."""
    newest: float | None = None
    claimed_until: float = 0
    """Until then, one worker is posting its event, and the others leave it alone."""

    @property
    def due(self) -> Event | None:
        """The event that the webhook has to be told next."""
        if self.phase == "pending" or self.told == self.phase:
            return None
        return "ended" if self.told else "started"


def advance(
    alerts: Mapping[str, Alert], seen: Mapping[str, Sighting], unknown: Set[str], now: float, settings: AlertSettings
) -> dict[str, Alert | None]:
    """Return the alerts that a look changes, with None for those to forget. It could not judge those in `unknown`."""
    after = {key: _next(alerts.get(key), seen.get(key), now, settings) for key in {*alerts, *seen} - unknown}
    return {key: alert for key, alert in after.items() if alert != alerts.get(key)}


def _next(alert: Alert | None, seen: Sighting | None, now: float, settings: AlertSettings) -> Alert | None:
    is_present = seen is not None and (seen.newest is None or alert is None or seen.newest > (alert.newest or 0))
    if alert and alert.phase == "ended" and alert.due:
        return alert  # While the webhook is down, a problem that comes and goes queues no more than two events.
    if seen and is_present:
        if alert is None or alert.phase == "ended":
            alert = Alert(seen.kind, seen.subject, seen.text, now)
        if alert.phase == "pending" and (seen.newest or now - alert.since >= settings.start_after_seconds):
            alert = replace(alert, phase="started", text=seen.text)
        return replace(alert, gone=None, newest=seen.newest)
    if alert is None or alert.phase == "ended":
        return alert if seen else None  # It is kept for as long as it knows which dead letters are old.
    gone = now if alert.gone is None else alert.gone
    if now - gone < settings.end_after_seconds:
        return replace(alert, gone=gone)
    return replace(alert, gone=gone, phase="ended") if alert.phase == "started" else None
