"""Deciding where a Kafka source resumes, and noticing when its checkpoint no longer fits the topic.

A checkpoint holds only for the topic that it was made from, which is known by its id and its cluster's id. It also
fails if a partition ends before it, or if retention has deleted the messages after it.
"""

import logging
from collections.abc import Mapping, Sequence

from confluent_kafka import KafkaError, KafkaException

from rollhouse.errors import WarehouseError
from rollhouse.ingest.batch import Batch, Event, Rejection
from rollhouse.ingest.sources.kafka_batches import Checkpoint, Offsets
from rollhouse.ingest.sources.kafka_client import Client, TopicAndPartition
from rollhouse.ingest.writer import OvertakenError, Writer
from rollhouse.project.kafka_tables import Subscription
from rollhouse.project.settings import SourceSettings
from rollhouse.state.records import Mark
from rollhouse.state.values import EarlyEnd, Partition, TopicId
from rollhouse.targets.target import Target

log = logging.getLogger("rollhouse")

_EARLIEST = -1
_SET_EARLIEST = "set on_log_reset = 'earliest' for this source in rollhouse.toml"


def replacement(checkpoint: Checkpoint, settings: SourceSettings, topic: str, found: TopicId) -> str | None:
    """If `found` is not the topic that the checkpoint was made from, return a message that says what to do."""
    stored = checkpoint.topic_ids.get(topic)
    if stored is None or not any(at for (name, _), at in checkpoint.next.items() if name == topic):
        return None
    if stored.cluster and found.cluster and stored.cluster != found.cluster:
        if found.cluster in settings.mirror_clusters:
            return None
        return (
            f"the topic {topic} was read on the Kafka cluster {stored.cluster}, and these brokers belong to "
            f"{found.cluster}. If it holds only new events there, {_SET_EARLIEST}. If it is a copy with the same "
            f"offsets, set mirror_clusters = ['{found.cluster}']"
        )
    if stored.topic and not found.topic:
        raise KafkaException(KafkaError(KafkaError.NOT_CONTROLLER, f"the brokers do not give the id of {topic} now"))
    if stored.topic and stored.topic != found.topic:
        return f"the topic {topic} was deleted and created again. If it holds only new events, {_SET_EARLIEST}"
    return None


class Resumption:
    """Brings a table's checkpoint in line with its topics, or raises WarehouseError if the user has to decide."""

    def __init__(
        self, client: Client, writer: Writer, target: Target, subscription: Subscription, settings: SourceSettings
    ) -> None:
        self._client, self._writer, self._target, self._journal = client, writer, target, target.journal
        self._subscription, self._table, self._settings = subscription, subscription.table, settings
        self.checkpoint = Checkpoint.stored(target.journal, self._table)

    def starts(self, partitions: Sequence[TopicAndPartition]) -> Offsets:
        """Return where to start: at the checkpoint, else at the group's offset. Others start from the earliest."""
        starts: Offsets = {}
        for topic in sorted({topic for topic, _ in partitions}):
            starts |= self._starts_in(topic, [each for each in partitions if each[0] == topic])
        return starts

    def _starts_in(self, topic: str, partitions: list[TopicAndPartition]) -> Offsets:
        client, checkpoint = self._client, self.checkpoint
        if isinstance(existing := client.partitions(topic), KafkaError):
            raise KafkaException(existing)
        id = client.topic_ids([topic])[topic]
        if message := replacement(checkpoint, self._settings, topic, id):
            self._start_over(topic, id, existing, message)
        unread = [each for each in partitions if each not in checkpoint.next]
        from_group, noted = ({}, []) if self._subscription.ignores_group_offsets else self._group_starts(unread, id)

        def starts() -> Offsets:
            return from_group | {each: checkpoint.next[each] for each in partitions if each in checkpoint.next}

        logs = {each: client.watermarks(each) for each in partitions if each in checkpoint.next or each in from_group}
        if client.topic_ids([topic])[topic] != id:
            raise OvertakenError(f"{topic} was created again just now")
        for each, (_, high) in logs.items():
            self._handle_early_end(each, id, starts()[each], high, existing)
        if noted or checkpoint.topic_ids.get(topic) != id:
            marks, expects = checkpoint.adopt(self._journal, self._table, topic, id)
            self._commit([*marks, *noted], expects)
        self._skip_deleted({each: (starts()[each], low) for each, (low, _) in logs.items() if starts()[each] < low})
        if self._target.is_shared and self._table in self._target.pipeline.tables:
            self._record_starts([each for each in existing if each not in checkpoint.next], from_group, id)
        return starts()

    def _record_starts(self, unread: list[TopicAndPartition], from_group: Offsets, id: TopicId) -> None:
        """Give each partition a checkpoint, also those that the group has given to other members.

        One of them may read for another warehouse. What it takes is then lag here, and is read once it has left.
        """
        offsets = dict(from_group)
        if not self._subscription.ignores_group_offsets:
            offsets = self._group_starts(unread, id)[0] | offsets
        logs = {each: self._client.watermarks(each) for each in unread}
        starts = {each: offsets.get(each, low) for each, (low, _) in logs.items()}
        if starts := {each: at for each, at in starts.items() if at <= logs[each][1]}:
            self._commit(*self.checkpoint.advance(self._journal, self._table, starts))

    def _group_starts(self, unread: list[TopicAndPartition], id: TopicId) -> tuple[Offsets, list[Mark]]:
        """Return the group's offsets for partitions without a checkpoint, and the marks that note them.

        A restored table lacks what the group has read since the backup, so it starts where the group was before.
        """
        records, is_restored = self._journal.group_starts, self._journal.restored_tables.has(self._table)
        keys = {each: Partition(self._table, *each) for each in unread}
        known = (each for each in unread if is_restored and self.checkpoint.topic_ids.get(each[0]) == id)
        before = {each: at for each in known if (at := records.get(keys[each])) is not None}
        found = self._client.group_offsets(keys.keys() - before.keys(), before_rollhouse=is_restored) | before
        marks = (records.set(key, found.get(each, _EARLIEST)) for each, key in keys.items())
        starts = {each: at for each, at in found.items() if at != _EARLIEST}
        return starts, [mark for mark in marks if not self._journal.holds(mark)]

    def _start_over(self, topic: str, id: TopicId, partitions: list[TopicAndPartition], message: str) -> None:
        """Move every partition of a new topic to offset 0, if the settings allow that."""
        if self._settings.on_log_reset == "stop":
            raise WarehouseError(message)
        gone = dict.fromkeys(each for each in self.checkpoint.next if each[0] == topic)
        marks, expects = self.checkpoint.advance(self._journal, self._table, gone | dict.fromkeys(partitions, 0))
        marks += self.checkpoint.adopt(self._journal, self._table, topic, id)[0]
        self._commit([*marks, *(self._journal.early_ends.remove(Partition(self._table, *e)) for e in gone)], expects)
        log.error("%s: %s; reading the topic from its start", self._table, message.partition(". If ")[0])

    def _handle_early_end(
        self, partition: TopicAndPartition, id: TopicId, start: int, high: int, existing: list[TopicAndPartition]
    ) -> None:
        """Deal with a partition that ends before `start`, or did when it was last looked at."""
        (topic, number), ends, key = partition, self._journal.early_ends, Partition(self._table, *partition)
        if (seen := ends.get(key)) and (seen.cluster, seen.topic) == id:
            high = min(high, seen.offset)
        if start <= high:
            return
        found = f"{topic}[{number}] ends at offset {high}, but was read up to {start}"
        is_same_topic = bool(id.topic) and topic in self.checkpoint.topic_ids
        if (is_same_topic or partition in self.checkpoint.next) and seen != (high, *id):
            self._commit(
                [ends.set(key, EarlyEnd(high, *id))], self.checkpoint.expected(self._journal, self._table, [partition])
            )
        if not is_same_topic:
            advice = f"If the topic was recreated and holds only new events, {_SET_EARLIEST}"
            self._start_over(topic, id, existing, f"{found}. {advice}")
        elif self._settings.on_log_reset == "stop":
            raise WarehouseError(f"{found}, so the broker has lost messages. To go on from its end, {_SET_EARLIEST}")
        else:
            cause = "the broker lost messages that had been read"
            detail = f"offsets {high} to {start - 1}; a message that took one of the offsets before {high} was not read"
            self._move({partition: high}, cause, {f"{topic}[{number}]@{high}": detail}, ends.remove(key))
            log.error("%s: %s; going on from there", self._table, found)

    def _skip_deleted(self, deleted: Mapping[TopicAndPartition, tuple[int, int]]) -> None:
        """Move past offsets that retention has deleted. `deleted` has the first of them, and the first that is left."""
        losses = {
            f"{topic}[{number}]@{start}": f"offsets {start} to {low - 1} (at most {low - start:,} messages)"
            for (topic, number), (start, low) in deleted.items()
        }
        if losses:
            cause = "messages were deleted from the topic before they were read"
            self._move({each: low for each, (_, low) in deleted.items()}, cause, losses)
        for origin, detail in losses.items():
            log.error("%s: DATA LOST to retention at %s: %s were never read", self._table, origin, detail)

    def _move(self, offsets: Offsets, cause: str, details: Mapping[str, str], *more: Mark) -> None:
        """Commit a checkpoint together with a dead letter for each origin in `details`."""
        origins = list(details)
        letters = [Rejection(Event(n, b""), cause, detail) for n, detail in enumerate(details.values())]
        marks, expects = self.checkpoint.advance(self._journal, self._table, offsets)
        self._writer.write(
            Batch(
                self._table,
                [],
                lambda e: origins[e.message],
                marks=[*marks, *more],
                rejections=letters,
                expects=expects,
            )
        )

    def _commit(self, marks: list[Mark], expects: list[Mark]) -> None:
        with self._target.between_batches():
            if not all(map(self._journal.holds, expects)):
                raise OvertakenError(f"another process has moved the checkpoint of {self._table}")
            self._journal.commit(marks)
