"""The body that a webhook gets: `text` for Slack and its kin, and fields for programs."""

import hashlib
import html
import re
from datetime import UTC, datetime
from typing import Any

from rollhouse.monitor.alerts.lifecycle import Alert, Event
from rollhouse.monitor.problems import duration
from rollhouse.reports import StatusProblem

_LONGEST_TEXT = 1000
_ONLY_NAMES_AND_NUMBERS = {"lag", "silence", "dead_letters", "differing", "low_disk", "interrupted_change"}


def text_of(problem: StatusProblem, *, hides_events: bool) -> str:
    """Return a problem as one line. With `hides_events` it lacks the cause after the colon, which may quote one."""
    start, _, cause = problem.text.partition(": ")
    is_cut = hides_events and cause and problem.kind not in _ONLY_NAMES_AND_NUMBERS
    text = f"{start}; see `rollhouse status`" if is_cut else problem.text
    return " ".join("".join(each if each.isprintable() else " " for each in text[:_LONGEST_TEXT]).split())


def body_of(alert: Alert, event: Event, project: str) -> dict[str, Any]:
    ended = alert.gone if event == "ended" else None
    if ended is None:
        text = f"Problem in {project}: {alert.text}"
    elif alert.newest:
        text = f"Ended in {project}: {alert.subject} gets no new dead letters; see `rollhouse dead-letters`"
    else:
        text = f"Ended in {project}, after {duration(ended - alert.since)}: {alert.text.partition('; ')[0]}"
    return {
        "text": _for_chat(text),
        "mrkdwn": False,
        "id": hashlib.sha256(f"{alert.kind} {alert.subject} {alert.since}".encode()).hexdigest()[:16],
        "event": event,
        "project": project,
        "kind": alert.kind,
        "subject": alert.subject,
        "problem": alert.text,
        "started_at": _moment(alert.since),
        "ended_at": ended and _moment(ended),
    }


def _for_chat(text: str) -> str:
    """Keep a name or an error from becoming a link or calling a whole channel.

    >>> _for_chat("<!channel> & more")
    '&lt;!channel&gt; &amp; more'
    """
    return re.sub(r"@(?=(all|channel|everyone|here)\b)", "@\u200b", html.escape(text, quote=False), flags=re.I)


def _moment(second: float) -> str:
    return f"{datetime.fromtimestamp(second, UTC):%Y-%m-%dT%H:%M:%SZ}"
