"""Opening the kind of target that the settings name."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from rollhouse.project.settings import Settings, TargetSettings
from rollhouse.targets.ddl import DialectFor
from rollhouse.targets.embedded.engine import Embedded
from rollhouse.targets.embedded.journal import FileJournal
from rollhouse.targets.embedded.target import EmbeddedTarget
from rollhouse.targets.server.cluster import ClusterTarget
from rollhouse.targets.server.cluster_ddl import ClusterDialect
from rollhouse.targets.server.engine import Address, Server
from rollhouse.targets.server.journal import ServerJournal
from rollhouse.targets.server.target import ServerTarget
from rollhouse.targets.target import Target


@contextmanager
def open_target(project: Path, settings: Settings, chosen: TargetSettings | None, directory: Path) -> Iterator[Target]:
    """Open the embedded warehouse in `directory`, or the `chosen` server with its local engine there."""
    with ExitStack() as stack:
        target: Target
        if chosen is None:
            journal = stack.enter_context(closing(FileJournal(directory / "journal.db", fsync=settings.fsync)))
            zone = journal.timezone.get() or settings.timezone
            engine = stack.enter_context(closing(Embedded(directory / "engine", timezone=zone, fsync=settings.fsync)))
            target = EmbeddedTarget(engine, journal, fsync=settings.fsync)
        else:
            certificate = project / chosen.ca_cert if chosen.ca_cert else None
            password = os.environ.get("ROLLHOUSE_PASSWORD")
            address = Address(chosen.url, password, certificate, chosen.timeout_seconds, chosen.retry_seconds)
            server = stack.enter_context(closing(Server(address, directory / "engine")))
            shared = stack.enter_context(closing(ServerJournal(server, chosen.lease_seconds)))
            if chosen.cluster:
                target = ClusterTarget(server, shared, chosen.cluster, fsync=settings.fsync)
            else:
                target = ServerTarget(server, shared, fsync=settings.fsync)
        stack.callback(target.forget_schema)
        yield target


def offline_dialect(scratch: Target, chosen: TargetSettings | None) -> DialectFor:
    """Return how the `chosen` target would spell a change that is planned on `scratch`, without connecting to it."""
    if chosen and chosen.cluster:
        return partial(ClusterDialect, scratch.engine, chosen.cluster)
    return scratch.dialect
