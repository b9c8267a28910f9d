"""What a replay of an aggregate reads: its Kafka topic, its application's notification log, or both."""

from pathlib import Path

from rollhouse.errors import ChangeRefusedError, InputError
from rollhouse.event_sourcing import notifications
from rollhouse.event_sourcing.tables import Aggregate
from rollhouse.ingest.sources.kafka_replay import KafkaLog
from rollhouse.ingest.sources.source import Log
from rollhouse.ingest.writer import Writer
from rollhouse.model.pipeline import SEEN_PREFIX
from rollhouse.project.settings import Settings
from rollhouse.reports import Progress
from rollhouse.sql.quoting import Name
from rollhouse.targets.target import Target


class CommitLog(Log):
    """Each log is read to its present end, past the checkpoint, because a commit that comes again is dropped."""

    dead_letters = f"{KafkaLog.dead_letters} OR startsWith(origin, '{notifications.ORIGIN}')"
    rebuilds_table = True

    def __init__(
        self, target: Target, folder: Path, settings: Settings, aggregate: Aggregate, *, allow_drop: bool
    ) -> None:
        table, topic = aggregate.base, aggregate.subscription
        if not (topic or aggregate.settings.application or allow_drop):
            raise InputError(
                f"{table} has no topic or application; --allow-drop empties it, for commits to be sent again"
            )
        self._engine, self._folder, self._aggregate, self._allow_drop = target.engine, folder, aggregate, allow_drop
        self._topic = topic and KafkaLog(
            target.journal, settings.source(table), topic, allow_drop=allow_drop, past_checkpoint=True
        )

    def mark_end(self) -> None:
        if self._topic:
            self._topic.mark_end()

    def read_again(self, writer: Writer, copy: Name, progress: Progress) -> None:
        aggregate = self._aggregate
        if self._topic:
            self._topic.read_again(writer, copy, progress)
        if aggregate.settings.application:
            notifications.read_again(writer, self._folder, aggregate.settings, aggregate.base, copy, progress)
        if not self._allow_drop:
            self._refuse_lost_commits(aggregate.base)

    def _refuse_lost_commits(self, table: Name) -> None:
        """Refuse if the table has taken commits that the logs lack, such as those that came over HTTP."""
        seen = Name(table.database, SEEN_PREFIX + table.table)
        replayed = self._engine.places.shadow(seen)
        query = f"SELECT count() FROM {seen.sql} WHERE __key NOT IN (SELECT __key FROM {replayed.sql})"
        if lost := self._engine.value(query):
            raise ChangeRefusedError(
                f"{lost:,} commits of {table} are not in its log; --allow-drop accepts losing them"
            )
