"""Trying CREATE statements in scratch databases, to learn their mistakes and the definitions that the engine makes."""

import difflib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from graphlib import CycleError
from typing import NamedTuple

from rollhouse.errors import EngineError
from rollhouse.model.pipeline import creation_order
from rollhouse.project.catalog import read_definitions
from rollhouse.project.files import needs
from rollhouse.sql.engine import LENIENT, LENIENT_TABLES, Engine
from rollhouse.sql.faults import is_transient
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement

_SCRIPT, _CONNECTIONS = 16, 4
"""How many CREATE statements share a connection, and how many connections are used at once."""
_SETTINGS = {**LENIENT, "fsync_metadata": 0, "max_query_size": 1 << 24}
_SURPLUS_RESULT = "which is not found in the target table"
_SUMMED_KEY = "listed both in columns to sum and in"


class Rehearsed(NamedTuple):
    definitions: dict[Name, Statement]
    """An object that has a mistake is missing, and so are those that need it."""
    mistakes: dict[Name, str]


def rehearse(engine: Engine, declared: Mapping[Name, Statement]) -> Rehearsed:
    declared, mistakes = dict(declared), dict[Name, str]()
    failed: set[Name] = set()
    while True:
        try:
            order = creation_order({name: each for name, each in declared.items() if name not in failed})
            break
        except CycleError as error:
            mistakes[error.args[1][0]] = circle(error, "need")
            failed.update(error.args[1])
    with ExitStack() as stack:
        databases = {name.database for name in order}
        scratch = _Scratch(
            engine, declared, {each: stack.enter_context(engine.scratch("Atomic")) for each in databases}
        )
        for wave in _waves(order, declared):
            failed.update(name for name in wave if needs(declared[name]) & failed)
            wave = [name for name in wave if name not in failed]
            mistakes |= {name: each for name in wave if (each := _undeclared(engine, declared[name], declared))}
            mistakes |= scratch.create([name for name in wave if name not in mistakes])
            failed.update(mistakes)
        return Rehearsed(scratch.definitions([name for name in order if name not in failed]), mistakes)


def fingerprint(statements: Mapping[Name, Statement]) -> str:
    return hashlib.sha256(" ".join(sorted(each.digest for each in statements.values())).encode()).hexdigest()


def circle(error: CycleError, verb: str) -> str:
    return f"these {verb} each other in a circle: {' -> '.join(map(str, error.args[1]))}"


class _Scratch:
    """The declared objects' way into scratch databases, and back."""

    def __init__(self, engine: Engine, declared: Mapping[Name, Statement], scratch: Mapping[str, str]) -> None:
        """`scratch` has the database that stands for each real one."""
        self._engine, self._declared, self._scratch = engine, declared, scratch
        self._real = {copy: database for database, copy in scratch.items()}

    def create(self, names: Sequence[Name]) -> dict[Name, str]:
        """Create objects that do not need each other, side by side, and return the engine's complaints."""
        scripts = [names[n : n + _SCRIPT] for n in range(0, len(names), _SCRIPT)]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _CONNECTIONS)) as pool:
            failed = list(pool.map(lambda script: self._run([self._declared[name] for name in script]), scripts))
        # The engine does not say which statement failed, and tries none after it. So each now runs by itself.
        left = (name for script, error in zip(scripts, failed, strict=True) if error for name in script)
        missing = (name for name in left if not self._engine.value(f"EXISTS {self._to_scratch(name).sql}"))
        return {name: complaint for name in missing if (complaint := self._create_alone(self._declared[name]))}

    def definitions(self, names: Iterable[Name]) -> dict[Name, Statement]:
        made, found = read_definitions(self._engine, self._real) if self._real else {}, {}
        for name in names:
            each = made[self._to_scratch(name)]
            if each.mentions_hidden and self._engine.hides_secret_in(each.sql):
                each = each.with_secrets_of(self._declared[name])
            found[name] = each.renamed(lambda n: Name(self._real.get(n.database, n.database), n.table))
        return found

    def _create_alone(self, statement: Statement) -> str | None:
        """Lift a guard only once it has refused, since the same switch may turn off checks that are wanted."""
        complaint = self._run([statement])
        if complaint and statement.kind is Kind.VIEW and _SURPLUS_RESULT in complaint:
            return self._run([statement], {"allow_materialized_view_with_bad_select": 1})
        if complaint and statement.engine.endswith("MergeTree"):
            text = complaint + " allow_summing_columns_in_partition_or_order_key" * (_SUMMED_KEY in complaint)
            if guard := next(
                (each for each in LENIENT_TABLES if each in text and each not in statement.settings), None
            ):
                return self._create_alone(statement.with_settings({guard: 1}))
        return complaint

    def _run(self, statements: Sequence[Statement], settings: Mapping[str, object] = {}) -> str | None:
        engine = self._engine
        copies = (
            each.renamed(self._to_scratch).without_first_refresh().with_login(engine.login) for each in statements
        )
        try:
            engine.output_for_user(
                ";\n".join(Statement.sql_of_all(engine.parser, copies)), "Null", "default", {**_SETTINGS, **settings}
            )
        except EngineError as error:
            if is_transient(error):
                raise
            message = re.sub(r"[.:]? [Ii]n scope .*?(?=\. Maybe you meant|$)", "", str(error), flags=re.DOTALL)
            return re.sub(r"rollhouse_scratch_\w{20,}", lambda found: self._real.get(found[0], found[0]), message)
        return None

    def _to_scratch(self, name: Name) -> Name:
        return Name(self._scratch[name.database], name.table) if name in self._declared else name


def _waves(order: Iterable[Name], declared: Mapping[Name, Statement]) -> Iterator[list[Name]]:
    """Cut an order of creation into runs of objects that do not need each other."""
    wave: dict[Name, None] = {}
    for name in order:
        if any(other in wave for other in needs(declared[name])):
            yield list(wave)
            wave = {}
        wave[name] = None
    yield list(wave)


def _undeclared(engine: Engine, statement: Statement, declared: Mapping[Name, Statement]) -> str | None:
    """Complain of an unknown object. A statement may read any that exists, but may write only to a declared one."""
    for name in sorted(needs(statement) - declared.keys()):
        if name == statement.destination or not exists(engine, name):
            near = difflib.get_close_matches(str(name), map(str, declared.keys() - {statement.name}), 1, 0.8)
            return f"no file declares {name}" + (f"; did you mean {near[0]}?" if near else "")
    return None


def exists(engine: Engine, name: Name) -> bool:
    return all(name) and bool(engine.value(f"EXISTS {name.sql}"))
