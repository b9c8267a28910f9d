"""The other projects on a server: what each owns, and the pipeline that is left without that.

A project is known by its `database`. Each reads the others' journals, so there is no shared record that could be wrong.
"""

from collections.abc import Collection, Iterator, Set
from dataclasses import replace

from rollhouse.errors import ChangeRefusedError, RollhouseError
from rollhouse.model.pipeline import Pipeline, declared_name
from rollhouse.sql.faults import is_transient
from rollhouse.sql.places import STATE_PREFIX, Places
from rollhouse.sql.quoting import Name
from rollhouse.state.journal import refuse_newer
from rollhouse.targets.server.commits import Commits
from rollhouse.targets.server.engine import Server


def journals(engine: Server) -> dict[Places, int]:
    """Return the format version of each journal on the server."""
    rows = engine.rows(
        f"SELECT database, comment FROM system.tables WHERE match(database, '^{STATE_PREFIX}(_\\\\w+)?$') "
        "AND name = 'journal' AND match(comment, '^rollhouse-format:[0-9]+$')"
    )
    return {Places(name.removeprefix(STATE_PREFIX)): int(comment.partition(":")[2]) for name, comment in rows}


class Neighbours:
    def __init__(self, engine: Server) -> None:
        self._engine = engine
        self._known: dict[Places, Commits] = {}

    def databases(self) -> list[str]:
        return sorted(_database(each) for _, each in self._read(is_strict=False))

    def hidden_from(self, pipeline: Pipeline, managed: Set[Name]) -> Pipeline:
        """Return `pipeline` without the others' objects.

        What a view, even a hand-made one, feeds from a table in `managed` stays, since each batch has to reach it.
        """
        if not (others := list(self._read(is_strict=False))):
            return pipeline
        databases = {each for places, _ in others for each in (places.change, places.replaced, places.paused)}
        hidden = {name for name in pipeline.definitions if name.database in databases}
        for places, journal in others:
            hidden |= {*journal.managed.all(), places.dead_letter_log, places.dead_letters}
        fed = set(pipeline.below(managed & pipeline.tables.keys()))
        hidden |= {
            name for name, view in pipeline.views.items() if view.source in hidden and view.destination not in fed
        }
        hidden -= {*managed, *fed, *(view.name for name in fed for view in pipeline.views_from(name))}
        return replace(
            pipeline,
            definitions={name: each for name, each in pipeline.definitions.items() if name not in hidden},
            tables={name: each for name, each in pipeline.tables.items() if name not in hidden},
            views={name: each for name, each in pipeline.views.items() if name not in hidden},
        )

    def refuse(self, names: Collection[Name], functions: Collection[str], advice: str) -> None:
        """Raise ChangeRefusedError if another project owns one of them. A name without a table is a whole database."""
        for _, journal in self._read(is_strict=True):
            claim = journal.claim.get() or {"objects": [], "functions": []}
            objects = {*journal.managed.all(), *(Name(*each) for each in claim["objects"])}
            found = [str(declared_name(n)) for n in sorted(objects) if n in names or Name(n.database, "") in names]
            found += [f"the function {n}" for n in (*journal.functions.all(), *claim["functions"]) if n in functions]
            if found:
                raise ChangeRefusedError(
                    f"{found[0]} belongs to another project on this server, the one with database = "
                    f'"{_database(journal)}", so nothing was changed; {advice}'
                )

    def _read(self, *, is_strict: bool) -> Iterator[tuple[Places, Commits]]:
        """Yield each other journal, up to date. Unless it `is_strict`, one that cannot be read is left out."""
        engine, found = self._engine, journals(self._engine)
        self._known = known = {each: self._known.get(each) or Commits(engine, each) for each in found}
        for places, journal in known.items():
            if places == engine.places:
                continue
            try:
                refuse_newer(f"{places.state} on {engine.name}", found[places])
                journal.catch_up()
            except RollhouseError as error:
                if is_strict or is_transient(error):
                    raise
                continue
            if places in (Places(), Places.of(_database(journal))):  # Otherwise it is someone's copy of a journal.
                yield places, journal


def _database(journal: Commits) -> str:
    """The first release recorded the database only at the first `apply`. An aggregate makes its tables without one."""
    return journal.database.get() or min((name.database for name in journal.managed.all()), default="default")
