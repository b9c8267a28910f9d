"""Reading a table's Kafka topics again from their start, for a replay."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from rollhouse.errors import ChangeRefusedError, WarehouseError
from rollhouse.ingest.batch import BATCH_BYTES, Batch
from rollhouse.ingest.sources.kafka_batches import POLL, Checkpoint, Offsets, batch_of
from rollhouse.ingest.sources.kafka_client import Client, KafkaUnavailableError, TopicAndPartition, connected
from rollhouse.ingest.sources.kafka_config import client_config
from rollhouse.ingest.sources.kafka_resume import replacement
from rollhouse.ingest.sources.source import Log
from rollhouse.ingest.writer import Writer
from rollhouse.project.kafka_tables import Subscription
from rollhouse.project.settings import SourceSettings
from rollhouse.reports import Progress
from rollhouse.sql.quoting import Name
from rollhouse.state.journal import Journal
from rollhouse.state.records import Mark
from rollhouse.state.values import TopicId

_TIMEOUT = 10
_LONGEST_SILENCE = 30


class KafkaLog(Log):
    """The messages up to the checkpoint, or with `past_checkpoint` up to the present end of each partition."""

    dead_letters = "virtual != ''"

    def __init__(
        self,
        journal: Journal,
        settings: SourceSettings,
        subscription: Subscription,
        *,
        allow_drop: bool,
        past_checkpoint: bool = False,
        schema: str = "",
    ) -> None:
        """`schema` tells apart the versions of the files that the messages are read with."""
        self._schema = schema
        self._journal, self._settings, self._subscription = journal, settings, subscription
        self._table, self._allow_drop, self._past_checkpoint = subscription.table, allow_drop, past_checkpoint
        self._checkpoint = Checkpoint()
        self._reached: Offsets = {}
        self._count = 0

    @property
    def identity(self) -> object:
        each = self._subscription
        return [each.topics, each.format, sorted(each.settings.items()), self._schema]

    def mark_end(self) -> list[Mark]:
        stored = Checkpoint.stored(self._journal, self._table)
        # Without the first offsets and the count, nothing is found to be missing from the start or the middle.
        self._checkpoint = Checkpoint(next=stored.next, topic_ids=stored.topic_ids) if self._allow_drop else stored
        return [self._position()]

    def read_again(self, writer: Writer, copy: Name, progress: Progress) -> None:
        self._load_position()
        with self._client() as client:
            consumer, partitions, checkpoint = client.consumer, self._partitions(client), self._checkpoint
            ends = checkpoint.next
            if self._past_checkpoint:
                ends = {each: max(client.watermarks(each)[1], ends.get(each, 0)) for each in partitions}
                checkpoint.topic_ids = client.topic_ids(topic for topic, _ in partitions) | checkpoint.topic_ids
                checkpoint.next = checkpoint.next | ends
            ends = {each: end for each, end in ends.items() if end > self._reached.get(each, 0)}
            ends = self._without_deleted_topics(client, ends)
            starts = self._starts(client, ends)
            left = {each: end for each, end in ends.items() if end > starts[each]}
            consumer.assign([TopicPartition(*each, starts[each]) for each in left])
            total = self._count + sum(left[each] - starts[each] for each in left)
            for _ in writer.write_all(self._batches(consumer, left, copy, total, progress)):
                pass
            self._partitions(client)  # A topic may have been created again meanwhile.
        if self._count < self._checkpoint.messages:
            raise ChangeRefusedError(
                f"the log has {self._count:,} of the {self._checkpoint.messages:,} messages that {self._table} "
                "has read; is it compacted?"
            )

    def _position(self) -> Mark:
        first, ends, ids = self._checkpoint.first, self._checkpoint.next, self._checkpoint.topic_ids
        return self._journal.replayed_topics.set(
            {
                "partitions": [(*each, first.get(each), end, self._reached.get(each)) for each, end in ends.items()],
                "topic_ids": dict(ids),
                "messages": self._checkpoint.messages,
                "replayed": self._count,
            }
        )

    def _load_position(self) -> None:
        if not (stored := self._journal.replayed_topics.get()):
            raise ChangeRefusedError(f"another command has ended the replay of {self._table}; try again")
        rows = {(topic, number): (first, end, at) for topic, number, first, end, at in stored["partitions"]}
        self._checkpoint = Checkpoint(
            {each: first for each, (first, _, _) in rows.items() if first is not None},
            {each: end for each, (_, end, _) in rows.items()},
            stored["messages"],
            topic_ids={topic: TopicId(*id) for topic, id in stored["topic_ids"].items()},
        )
        self._reached = {each: at for each, (_, _, at) in rows.items() if at is not None}
        self._count = stored["replayed"]

    def _batches(
        self, consumer: Consumer, left: Offsets, copy: Name, total: int, progress: Progress
    ) -> Iterator[Batch | None]:
        """Yield the messages before the offsets in `left`. A partition is removed from it once it has been read."""
        messages: list[Any] = []
        most, size, heard = self._settings.batch_size, 0, time.monotonic()
        while left:
            polled: list[Any] = consumer.consume(min(POLL, most - len(messages)), 0.1)
            for message in polled:
                heard, each, error = time.monotonic(), (message.topic(), message.partition()), message.error()
                if error and error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                end, offset = left.get(each, 0), message.offset()
                if not error and offset < end:
                    messages.append(message)
                    size += len(message)
                    self._reached[each] = offset + 1
                if error or offset >= end - 1:
                    left.pop(each, None)
            if time.monotonic() - heard > _LONGEST_SILENCE:
                raise WarehouseError(f"the broker has sent nothing for {_LONGEST_SILENCE} seconds")
            if messages and (not left or size >= BATCH_BYTES or len(messages) >= most):
                self._count += len(messages)
                batch = batch_of(self._subscription, copy, messages)
                yield replace(batch, copy_of=self._table, marks=[self._position()])
                messages, size, heard = [], 0, time.monotonic()
                progress(f"replaying {self._table}", self._count, total)
            yield None

    def _partitions(self, client: Client) -> list[TopicAndPartition]:
        """Return the partitions that exist. Refuse if a topic is not the one that the checkpoint was made from."""
        listed = client.topics(self._subscription)
        found = [each for partitions in listed.values() if isinstance(partitions, list) for each in partitions]
        for topic, id in client.topic_ids(topic for topic, _ in found).items():
            if message := replacement(self._checkpoint, self._settings, topic, id):
                raise ChangeRefusedError(f"{message}; `run` has to take that up before a replay")
        return found

    def _without_deleted_topics(self, client: Client, ends: Offsets) -> Offsets:
        """Return the `ends` of the topics that still exist. Refuse if messages were read from another."""
        listed = {topic: client.partitions(topic) for topic in sorted({topic for topic, _ in ends})}
        errors = {topic: found.code() for topic, found in listed.items() if isinstance(found, KafkaError)}
        deleted = {topic for topic, code in errors.items() if code == KafkaError.UNKNOWN_TOPIC_OR_PART}
        if lost := sorted(deleted & {topic for topic, _ in self._checkpoint.first}):
            raise ChangeRefusedError(
                f"{self._table} has read the topic {lost[0]}, which has been deleted; a replay would lose its messages"
            )
        return {each: end for each, end in ends.items() if each[0] not in deleted}

    def _starts(self, client: Client, ends: Offsets) -> Offsets:
        """Return the first offset that each partition has left to replay. Refuse if one has lost some of those."""
        starts = {}
        for (topic, partition), end in ends.items():
            low, high = client.watermarks((topic, partition))
            reached = self._reached.get((topic, partition), 0)
            first = max(self._checkpoint.first.get((topic, partition), end), reached)
            if low > first or high < end:
                raise ChangeRefusedError(
                    f"{self._table} has read offsets {first} to {end - 1} of {topic}[{partition}], "
                    f"and the log now holds {low} to {high - 1}; a replay would lose the rest"
                )
            starts[topic, partition] = max(low, reached)
        return starts

    @contextmanager
    def _client(self) -> Iterator[Client]:
        try:
            with connected(client_config(self._subscription, self._settings), _TIMEOUT) as client:
                yield client
        except KafkaUnavailableError as error:
            raise WarehouseError(f"cannot read the log of {self._table}: {error}") from None
