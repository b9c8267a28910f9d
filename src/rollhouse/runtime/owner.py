"""`Owner`: the object that has a warehouse open. Every command ends up as a call to one of its methods."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollhouse.change import pause, replaced_tables, replay
from rollhouse.change.corrections import erase
from rollhouse.change.corrections.replace import replace_range
from rollhouse.change.repair import resume, verify_and_repair
from rollhouse.change.statements import user_sql
from rollhouse.errors import InputError
from rollhouse.event_sourcing.plugin import EventSourcing
from rollhouse.ingest import dead_letters
from rollhouse.ingest.converters import Converters
from rollhouse.ingest.dead_letters import Filter
from rollhouse.ingest.sources import dead_letter_retry, kafka_config, python
from rollhouse.ingest.sources.files.exports import Export
from rollhouse.ingest.sources.files.load import load_file
from rollhouse.ingest.sources.load_options import Load, Loaded
from rollhouse.ingest.sources.readers import Sources
from rollhouse.ingest.sources.registry import SOURCE_KINDS
from rollhouse.ingest.sources.reporting import Faults
from rollhouse.ingest.sources.request_log import log_path
from rollhouse.ingest.writer import Writer
from rollhouse.monitor.graph import Graph
from rollhouse.monitor.status import StatusReader
from rollhouse.monitor.trace import trace
from rollhouse.project.overrides import settings_for
from rollhouse.project.project import Origin, Project
from rollhouse.project.settings import Settings, TargetSettings
from rollhouse.query.client_sql.statements import ClientSql
from rollhouse.query.client_sql.trees import Trees
from rollhouse.query.datasets import Datasets
from rollhouse.query.request import read_request
from rollhouse.query.rewriting import Rewriter
from rollhouse.query.routing.rollups import Rollups
from rollhouse.query.scope import Caller
from rollhouse.query.selects import Selects
from rollhouse.query.suggest import Wanted, suggest
from rollhouse.query.time_axis import read_span
from rollhouse.query.usage import Usage
from rollhouse.reports import (
    BackupReport,
    CaseResult,
    DatasetInfo,
    DeadLetter,
    DeadLetterGroup,
    Erasure,
    Finding,
    LoadReport,
    Plan,
    Progress,
    Replacement,
    Status,
    Trace,
    Verification,
)
from rollhouse.result import Answer
from rollhouse.runtime.deployment import Deployment
from rollhouse.sql.allowlist import Allowlist
from rollhouse.sql.quoting import Name
from rollhouse.sql.stream import Reading
from rollhouse.targets.target import Target
from rollhouse.testing import cases
from rollhouse.testing.project_check import check_project, deploy_unchecked

if TYPE_CHECKING:
    from rollhouse.backup.manifest import Get, Manifest

Rows = Sequence[Mapping[str, Any]]


class Owner:
    """Makes the parts of a warehouse, and carries out each command with them. The caller holds the directory's lock.

    The commands' arguments and results can be sent between processes. A command that alone needs a library
    imports its module itself.
    """

    def __init__(self, folder: Path, settings: Settings, chosen: TargetSettings | None, target: Target) -> None:
        with ExitStack() as stack:
            self.target = target
            self.faults = faults = Faults(target)
            self._plugin = plugin = EventSourcing(target, folder, faults)
            self.project = project = Project(
                folder, settings, chosen, target.engine, plugin, kafka_config.check_formats
            )
            self._converters = converters = stack.enter_context(
                closing(Converters(target, project, plugin.event_rules))
            )
            self.writer = Writer(target, converters, lambda table: plugin.before_batch(project.settings, table))
            self.sources = Sources(self.writer, target, project, faults, [*SOURCE_KINDS, *plugin.source_kinds])
            self.allowlist, self._rollups = Allowlist(target.engine.local), Rollups(target)
            trees = Trees(target.engine.parser, self.allowlist)
            self.client_sql = ClientSql(target, project, self.allowlist, trees)
            rewriter = Rewriter(target, project, self._rollups, trees)
            self._usage = Usage(target, rewriter)
            stack.callback(self._usage.save)
            self.selects = Selects(target, rewriter, self._usage)
            self.datasets = Datasets(target, project, plugin, self._rollups, self._usage)
            self.request_log = log_path(folder, chosen)
            self.status_reader = StatusReader(target, project, self.sources, faults, self.datasets, self.request_log)
            self._deployment = Deployment(target, project, self.sources, self.datasets)
            stack.callback(self.sources.stop)
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def describe(self) -> tuple[int, bool]:
        """Return the process's id, and whether it is a `run`."""
        return os.getpid(), self.sources.is_running

    def refresh(self, *, to_restore: bool = False) -> None:
        """Read `rollhouse.toml` again, and catch up with what other processes have done."""
        settings = settings_for(self.project.folder, self.project.origin.target)
        self.target.refresh()
        self.target.check_settings(settings)
        if not to_restore:
            self.target.refuse_if_restoring()
        self.project.settings = settings

    def plan(self, offline_for: TargetSettings | None = None) -> Plan:
        """On a scratch project, `offline_for` is the target whose statements the plan shows."""
        return self.target.retrying(lambda: self._deployment.plan(offline_for))

    def apply(self, allow_drop: bool, verify: bool, *, progress: Progress) -> Plan:
        return self.target.retrying(lambda: self._deployment.apply(progress, allow_drop=allow_drop, verify=verify))

    def pull(self, databases: Sequence[str]) -> list[str]:
        from rollhouse.project.pull import pull

        target, chosen = self.target, databases or [self._settings.database]
        return pull(target.engine, target.pipeline, self.project, chosen, is_ours=bool(target.journal.managed.all()))

    def stand_for(self, project: Path, chosen: TargetSettings | None, paths: Sequence[str]) -> None:
        """Make a scratch project read the SQL of `project`, or else `paths`, as it is meant for `chosen`."""
        self.project.origin = Origin(project, chosen, paths)

    def check(self, with_proof: bool, accepts: bool, *, progress: Progress) -> list[Finding]:
        """For a scratch project only, as are `test` and `run_case`."""
        return check_project(self.target, self.project, self.datasets, progress, with_proof=with_proof, accepts=accepts)

    def test(self, names: Sequence[str], update: bool) -> list[CaseResult]:
        from rollhouse.testing.case_files import run_files

        deploy_unchecked(self.target, self.project)
        return list(run_files(self.writer, self.target, self.project, names, update=update))

    def run_case(self, insert: Mapping[str, Rows], query: str, expect: Rows, rejected: int) -> str | None:
        deploy_unchecked(self.target, self.project)
        return cases.run_case(self.writer, self.target, self.project, cases.Case(insert, query, expect, rejected))[1]

    def replay(self, source: str, allow_drop: bool, *, progress: Progress) -> Plan:
        target, settings, name = self.target, self._settings, self._name(source)
        self._plugin.before_batch(settings, name)
        with target.change_lock:
            schema = self.project.read_schema()
            sources = self.sources.declared(schema)
            log = replay.log_of(target, settings, sources, self._plugin, name, allow_drop=allow_drop)
            return replay.replay(self.writer, target, settings, schema, name, log, progress, allow_drop=allow_drop)

    def switch(self, name: str, on: bool) -> None:
        turn = resume if on else partial(pause.switch, on=False)
        with self.target.change_lock:
            self.target.retrying(lambda: turn(self.target, self._settings, self._name(name)))
            self.sources.follow()

    def load(self, table: str, load: Load, *, progress: Progress) -> Loaded:
        name = self._name(table)
        return load_file(self.writer, self.target, self._settings.source(name), name, load, progress)

    def replace(
        self,
        table: str,
        files: Sequence[Load],
        ends: tuple[object, object],
        column: str | None,
        dry_run: bool,
        *,
        progress: Progress,
    ) -> Replacement:
        target, settings, name = self.target, self._settings, self._name(table)
        export = Export(target.engine.local, settings.source(name), files)
        span = read_span(*ends, target.engine.timezone)
        with target.change_lock:
            return replace_range(
                target, settings, self._converters, name, export, span, column, progress, dry_run=dry_run
            )

    def erase(self, column: str, value: str, dry_run: bool, *, progress: Progress) -> Erasure:
        work = partial(erase.erase, self.target, self._settings, self._converters, self.request_log)
        with self.target.change_lock:
            return work(column, value, progress, dry_run=dry_run)

    def allow_again(self, column: str, value: str) -> bool:
        with self.target.change_lock:
            return erase.allow_again(self.target, column, value)

    def insert(self, table: str, block: python.Block, first_row: int) -> LoadReport:
        return python.insert(self.writer, self.target.engine.local, self._name(table), block, first_row)

    def sql(self, query: str, format: str, settings: Mapping[str, object] = {}, use_rollups: bool = False) -> bytes:
        if use_rollups:
            pieces: list[bytes] = []
            self.stream_sql(query, format, settings, use_rollups, write=pieces.append)
            return b"".join(pieces)
        started = time.perf_counter()
        output = user_sql.run(self.target, self._settings, query, format, settings)
        if query.lstrip("( \n").upper().startswith(("SELECT", "WITH")):
            self._usage.note_query(Reading(query, format, self._settings.database), time.perf_counter() - started)
        return output

    def stream_sql(
        self,
        query: str,
        format: str,
        settings: Mapping[str, object] = {},
        use_rollups: bool = False,
        explain: bool = False,
        *,
        write: Callable[[bytes], None],
    ) -> str:
        """Pass on the output of a single SELECT in pieces, as it is made. Return which tables answered, and why."""
        if not (reading := user_sql.as_reading(self.target, self._settings, query, format)):
            write(user_sql.run(self.target, self._settings, query, format, settings))
            return "only a single SELECT is answered from rollups"
        reading = replace(reading, settings={**settings, **reading.settings})
        with closing(self.selects.start(reading, use_rollups=use_rollups, explain=explain)) as output:
            while data := output.read():
                write(data)
        return "\n".join(output.rewriting.explained(self._settings.database)) if explain else ""

    def status(self) -> Status:
        return self.status_reader.status()

    def graph(self, format: str) -> str:
        schema = self.project.read_schema()
        graph = Graph.of(self.target.engine.parser, schema.pipeline, self._settings.database, schema)
        return json.dumps(asdict(graph)) if format == "json" else graph.render(format)

    def trace(self, event: bytes, table: str | None) -> Trace:
        """For a scratch project only."""
        return trace(self.writer, self.target, self.project, table, event)

    def describe_datasets(self) -> list[DatasetInfo]:
        return self.datasets.describe_all(Caller())

    def query(self, dataset: str, request: dict[str, Any], claims: dict[str, str], unmask: bool) -> Answer:
        declared = self.datasets.named(dataset)
        if unscoped := [claim for claim in claims if claim not in declared.scope]:
            raise InputError(f"the dataset {dataset} has no {unscoped[0]} in its scope")
        request["measures"] = request["measures"] or list(declared.measures)
        return self.datasets.answer(dataset, read_request(request), Caller(claims, may_unmask=unmask))

    def suggest(self, dataset: str, *wanted: Sequence[str]) -> str:
        """For a scratch project only, so that it follows the files."""
        deploy_unchecked(self.target, self.project)
        found = self.datasets.named(dataset)
        return suggest(self.target.engine, self.target.pipeline, self._settings.database, found, Wanted(*wanted))

    def suggest_from_usage(self) -> str:
        from rollhouse.query.suggest_from_usage import suggest_from_usage

        self._usage.save()
        return suggest_from_usage(self.target, self._rollups, self._settings.database)

    def verify(self, tables: Sequence[str], repair: bool, *, progress: Progress) -> Verification:
        names = [self._name(table) for table in tables]
        return verify_and_repair(self.target, self._settings, names, progress, repair=repair)

    def backup(self, place: str, *, progress: Progress, **repository: Callable[..., Any]) -> BackupReport:
        """`repository` has the methods that a `Destination` needs."""
        from rollhouse.backup.save import Destination, back_up

        return back_up(self.target, self.project, self.request_log, Destination(place, **repository), progress)

    def restore(self, manifest: "Manifest", place: str, *, get: "Get", progress: Progress) -> BackupReport:
        from rollhouse.backup.restore import restore

        if self.sources.is_running:
            raise InputError("`rollhouse run` is running on this warehouse; stop it, and then restore")
        return restore(self.target, self.project, self.request_log, manifest, place, get, progress)

    def maintain(self) -> None:
        """Do what has to be done from time to time while `run` is running."""
        self.target.maintain()
        self._usage.save(only_if_due=True)
        self._plugin.maintain(self._settings)
        if self.target.is_shared:
            self.sources.catch_up()
        if any(name.database == self.target.places.replaced for name in self.target.pipeline.tables):
            replaced_tables.drop_expired(self.target, self._settings.keep_replaced_days)

    def dead_letters(self, source: str | None, reason: str | None, after: int) -> list[DeadLetter]:
        if not self.target.journal.exists:
            return []
        found = dead_letters.page(self.target.engine, self._filter(source, reason, after))
        return [replace(each, source=self._short(each.source)) for each in found]

    def dead_letter_groups(self, source: str | None, reason: str | None) -> list[DeadLetterGroup]:
        if not self.target.journal.exists:
            return []
        found = dead_letters.groups(self.target.engine, self._filter(source, reason))
        return [replace(each, source=self._short(each.source)) for each in found]

    def retry_dead_letters(self, source: str | None, reason: str | None) -> LoadReport:
        return dead_letter_retry.retry(self.writer, self.target, self._filter(source, reason))

    def purge_dead_letters(self, source: str | None, reason: str | None) -> int:
        return dead_letters.purge(self.target, self._filter(source, reason))

    @property
    def _settings(self) -> Settings:
        return self.project.settings

    def _name(self, text: str) -> Name:
        return self.project.resolve(text, self.target.pipeline)

    def _short(self, text: str) -> str:
        return self._name(text).short(self._settings.database)

    def _filter(self, source: str | None, reason: str | None, after: int = 0) -> Filter:
        return Filter(self._name(source) if source else None, reason, after)
