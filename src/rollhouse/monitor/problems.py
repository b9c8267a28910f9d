"""Decide what is wrong in a status. A problem's kind and subject stay the same while its text changes."""

from collections.abc import Iterator

from rollhouse.reports import SourceStatus, Status, StatusProblem


def problems_in(status: Status, max_lag_seconds: float, command: str = "apply") -> Iterator[StatusProblem]:
    """`command` is the one that began the change in progress, if there is any."""
    for source in status.sources:
        yield from _of_source(source, max_lag_seconds)
    for view in status.views:
        if view.state != "on":
            yield StatusProblem(view.state, view.name, f"{view.name} is {view.state}")
    for table in status.tables:
        if table.verification == "differing":
            text = f"{table.name} differed from its rows when it was last verified; see `rollhouse verify`"
            yield StatusProblem("differing", table.name, text)
        elif table.stale:
            text = f"{table.name} is stale: {table.stale}; datasets avoid it until `rollhouse verify --repair`"
            yield StatusProblem("stale", table.name, text)
    for disk in status.disks:
        if disk.is_low:
            text = f"the disk {disk.name} has only {disk.free_bytes >> 20:,} MiB free; intake stops when it is full"
            yield StatusProblem("low_disk", disk.name, text)
    if any(not each.is_running for each in status.backfills):
        text = f"a change was interrupted; `rollhouse {command}` goes on with it"
        yield StatusProblem("interrupted_change", "", text)
    elif status.drift and not status.backfills:
        text = f"the warehouse differs from the files: {status.drift[0]}; see `rollhouse plan`"
        yield StatusProblem("drift", "", text)


def _of_source(source: SourceStatus, max_lag_seconds: float) -> Iterator[StatusProblem]:
    name = source.name
    if source.state != "on":
        detail = f": {source.error}" if source.error else "; see `rollhouse resume`"
        yield StatusProblem(source.state, name, f"{name} is {source.state}{detail}")
    elif (source.lag_seconds or 0) > max_lag_seconds:
        yield StatusProblem("lag", name, f"{name} is {source.lag_seconds:,.0f} s and {source.lag:,} events behind")
    if source.is_silent:
        yield StatusProblem("silence", name, f"{name} has had no event for {duration(source.silence_seconds or 0)}")
    if source.dead_letters:
        text = f"{name} has dead letters ({source.dead_letters:,}); see `rollhouse dead-letters`"
        yield StatusProblem("dead_letters", name, text)


def duration(seconds: float) -> str:
    """Return a length of time in the largest unit of which it has two.

    >>> duration(90), duration(7300)
    ('90 s', '2 h')
    """
    size, unit = next(((n, u) for n, u in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= 2 * n), (1, "s"))
    return f"{seconds // size:.0f} {unit}"
