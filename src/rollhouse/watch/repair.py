"""Verifying tables, and rebuilding those that are wrong."""

from collections.abc import Sequence

from rollhouse.change import apply, plan, verify
from rollhouse.ingest.writer import Writer
from rollhouse.reports import Progress, Verification
from rollhouse.sql.text import Name
from rollhouse.watch import schedule


def verify_and_repair(writer: Writer, names: Sequence[Name], progress: Progress, *, repair: bool) -> Verification:
    verdicts = writer.persist(lambda: verify.verify(writer, names, progress))
    if verify.may_write(writer):
        schedule.remember(writer, verdicts)
    differing = {name: "it differs" for name, verdict in verdicts.items() if verdict.status == "differing"}
    if not (repair and differing):
        return Verification(tables=tuple(verdicts.values()))
    with writer.journal.lock("change"):
        wanted = plan.deployed_and_managed(writer)
        done = apply.apply(writer, wanted, progress, forced=differing, is_repair=True)
    verdicts = verify.verify(writer, names, progress)
    schedule.remember(writer, verdicts)
    return Verification(tables=tuple(verdicts.values()), repaired=tuple(sorted(step.name for step in done.steps)))
