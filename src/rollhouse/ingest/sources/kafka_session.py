"""The life of one Kafka consumer: getting partitions, cutting their messages into batches, and telling the group."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition

from rollhouse.errors import RollhouseError
from rollhouse.ingest.batch import BATCH_BYTES, Batch
from rollhouse.ingest.sources.kafka_batches import POLL, Checkpoint, Offsets, checkpointed
from rollhouse.ingest.sources.kafka_client import (
    BEGAN_AT,
    Client,
    KafkaUnavailableError,
    TopicAndPartition,
    connected,
    describe,
)
from rollhouse.ingest.sources.kafka_config import has_incremental_rebalances
from rollhouse.ingest.sources.kafka_resume import Resumption
from rollhouse.ingest.sources.reporting import SourceLogger
from rollhouse.ingest.writer import OvertakenError, Writer
from rollhouse.project.kafka_tables import Subscription
from rollhouse.project.project import Project
from rollhouse.targets.target import Target

log = logging.getLogger("rollhouse")

_LONGEST_WAIT = 1.0
_METADATA_EVERY = 3.0
_LONGEST_SILENCE = 15.0
_TELL_GROUP_EVERY = 0.25
_TIMEOUT = 3.0


def _poll(consumer: Consumer, most: int, *, is_idle: bool) -> list[Any]:
    """Return the messages that are there. Only if the caller `is_idle`, wait more than a moment for the first."""
    if not is_idle:
        return consumer.consume(max(1, most), 0.002)
    first = consumer.poll(0.1)
    return [] if first is None else [first, *(consumer.consume(most - 1, 0) if most > 1 else ())]


class Session:
    """After a rebalance it starts over from the checkpoint.

    Only on a shared target does it join the group. An embedded warehouse has one reader, which takes all partitions.
    """

    def __init__(
        self,
        target: Target,
        project: Project,
        subscription: Subscription,
        writer: Writer,
        logger: SourceLogger,
        stopping: threading.Event,
    ) -> None:
        self._target, self._project, self._subscription, self._table = target, project, subscription, subscription.table
        self._writer, self._logger, self._stopping = writer, logger, stopping
        self._is_incremental = False
        self._assigned: list[TopicAndPartition] = []
        """What the group has given this member. Each rebalance makes it a new list."""
        self._subscribed: list[str] = []
        self._has_new_partitions = False
        self._sent = self._written = 0
        self._for_group: deque[Offsets] = deque()
        """Offsets that are in the journal, and have yet to be committed to the consumer group."""

    def run(self, config: Mapping[str, Any]) -> None:
        self._is_incremental = self._target.is_shared and has_incremental_rebalances(config)
        try:
            with connected({**config, "on_commit": self._on_commit}, _TIMEOUT, self._on_error) as client:
                if self._target.is_shared:
                    self._read_as_member(client)
                else:
                    self._read_alone(client)
        except KafkaUnavailableError as error:
            self._warn(str(error))

    def _read_alone(self, client: Client) -> None:
        """Read all partitions, and take up those that are added."""
        self._has_new_partitions = True
        while self._has_new_partitions and not self._stopping.is_set():
            self._has_new_partitions = False
            self._read(client, self._partitions(client))

    def _read_as_member(self, client: Client) -> None:
        """Join the group, and read the partitions that it assigns. Nothing is fetched until `_read` sets the offsets.

        If two workers read one partition for a moment, only the one whose checkpoint is current can commit.
        """
        consumer, checked = client.consumer, time.monotonic()
        self._subscribe(client)
        while not self._stopping.is_set():
            if time.monotonic() - checked > _METADATA_EVERY:
                with suppress(KafkaException):
                    self._subscribe(client)
                checked = time.monotonic()
            if not self._assigned:
                if (message := consumer.poll(0.1)) and (error := message.error()):
                    self._on_error(error)
                continue
            log.info("%s: reading the partitions %s", self._table, ", ".join(f"{t}[{p}]" for t, p in self._assigned))
            try:
                self._target.journal.refresh()
                self._read(client, self._assigned)
            except OvertakenError:
                continue
            except RollhouseError as fault:
                self._logger.fault(self._table, fault)
                self._fetch(consumer, [])
                consumer.poll(1)

    def _subscribe(self, client: Client) -> None:
        """Tell the group if the topics have changed. It is given no pattern, as it would match internal topics too."""
        topics = sorted(self._topics(client) if self._subscription.patterns else self._subscription.names)
        if topics and topics != self._subscribed:
            revoke = self._on_revoke
            client.consumer.subscribe(topics, on_assign=self._on_assign, on_revoke=revoke, on_lost=revoke)
            self._subscribed = topics

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._assigned = sorted({*self._assigned, *((each.topic, each.partition) for each in partitions)})
        # Without this call, the client would start to fetch from the group's offsets.
        (consumer.incremental_assign if self._is_incremental else consumer.assign)([])

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._assigned = sorted(set(self._assigned) - {(each.topic, each.partition) for each in partitions})
        if self._is_incremental:
            consumer.incremental_unassign(consumer.assignment())

    def _fetch(self, consumer: Consumer, starts: list[TopicPartition]) -> None:
        """Have the consumer drop what it has fetched, and fetch just these partitions from these offsets."""
        if self._is_incremental:
            consumer.incremental_unassign(consumer.assignment())
            consumer.incremental_assign(starts)
        else:
            consumer.assign(starts)

    def _read(self, client: Client, partitions: list[TopicAndPartition]) -> None:
        """Write batches until the reader is stopped, the partitions change, or the checkpoint no longer fits."""
        settings = self._project.settings.source(self._table)
        resumption = Resumption(client, self._writer, self._target, self._subscription, settings)
        starts, checkpoint = resumption.starts(partitions), resumption.checkpoint
        self._fetch(client.consumer, [TopicPartition(*each, starts.get(each, OFFSET_BEGINNING)) for each in partitions])
        self._for_group = deque([starts])
        tombstones, self._sent, self._written = checkpoint.tombstones, 0, 0
        with closing(self._writer.write_all(self._batches(client, partitions, starts, checkpoint))) as written:
            for batch, receipt in written:
                self._written += 1
                moved = self._target.journal.offsets.among(batch.marks)
                self._for_group.append({(key.topic, key.number): at for key, at in moved.items()})
                self._logger.receipt(batch, receipt)
                if checkpoint.tombstones > tombstones and self._logger.is_due("tombstones", every=60):
                    tombstones = checkpoint.tombstones
                    log.info("%s: %d tombstones skipped so far", self._table, tombstones)
        self._commit_to_group(client.consumer, checkpoint)

    def _topics(self, client: Client) -> Mapping[str, list[TopicAndPartition] | KafkaError]:
        topics = client.topics(self._subscription)
        if not topics and self._logger.is_due("no topic", every=60):
            log.warning("%s: waiting for a topic that matches %s", self._table, " or ".join(self._subscription.topics))
        return topics

    def _partitions(self, client: Client) -> list[TopicAndPartition]:
        found = []
        for topic, partitions in self._topics(client).items():
            if not isinstance(partitions, KafkaError):
                found += partitions
            elif self._logger.is_due(topic, every=60):
                log.warning("%s: waiting for the topic %s: %s", self._table, topic, partitions.str())
        return found

    def _batches(
        self, client: Client, partitions: list[TopicAndPartition], starts: Offsets, checkpoint: Checkpoint
    ) -> Iterator[Batch | None]:
        """Yield a batch when it is full, or when there is no backlog and `batch_seconds` have passed since the last."""
        messages: list[Any] = []
        # Where partitions were found to end. Transaction markers and compaction leave offsets without a message.
        ends: Offsets = {}
        size, sent, told, checked = 0, 0.0, 0.0, time.monotonic()
        ending, heard = False, checked
        unheard: Offsets = {}  # Where the partitions ended when the consumer had been silent for long.
        while not ending:
            if time.monotonic() - told > _TELL_GROUP_EVERY:
                self._commit_to_group(client.consumer, checkpoint)
                told = time.monotonic()
            settings = self._project.settings.source(self._table)
            most, gap = settings.batch_size, settings.batch_seconds
            polled = _poll(client.consumer, min(POLL, most - len(messages)), is_idle=not messages)
            if self._target.is_shared and self._assigned is not partitions:
                return  # What was polled is read again by whoever has the partitions now.
            ending = self._stopping.is_set()
            if polled:
                heard, unheard = time.monotonic(), {}
            if any(map(Message.error, polled)):
                polled, has_failed = self._take_events(polled, ends)
                ending |= has_failed
            if not messages:
                first = time.monotonic()
                ends = {each: at for each, at in ends.items() if at > checkpoint.next.get(each, starts.get(each, 0))}
            messages += polled
            size += sum(map(len, polled))
            now = time.monotonic()
            is_full = size >= BATCH_BYTES or len(messages) >= most or now - first > max(gap, _LONGEST_WAIT)
            # A small batch that queued behind another would only grow older.
            is_due = len(polled) < POLL // 10 and now - sent >= gap and self._sent == self._written
            if (ending or is_full or is_due) if messages else ends and (ending or now - sent > max(gap, _LONGEST_WAIT)):
                # A consumer goes on at its offset in a topic that was created again, and says nothing.
                if not self._are_topics_the_same(client, partitions, checkpoint):
                    return
                self._sent += 1
                yield checkpointed(self._target.journal, self._subscription, messages, ends, checkpoint)
                messages, ends, size, sent = [], {}, 0, now
            elif not messages:
                yield None
            if not messages and now - checked > _METADATA_EVERY:
                with suppress(KafkaException):
                    if self._target.is_shared:
                        self._subscribe(client)
                    else:
                        self._has_new_partitions = not set(self._partitions(client)) <= set(partitions)
                    ending |= self._has_new_partitions
                    ending |= not self._are_topics_the_same(client, partitions, checkpoint)
                    if now - heard > _LONGEST_SILENCE:
                        ending |= self._has_stalled(unheard, starts | checkpoint.next)
                        heard, unheard = now, client.ends(partitions)
                checked = time.monotonic()

    def _has_stalled(self, ends: Offsets, reached: Offsets) -> bool:
        """Tell whether the consumer has stayed silent although its partitions went on to `ends` a while ago."""
        if is_behind := any(end > reached.get(each, 0) for each, end in ends.items()):
            self._warn("the client has stopped fetching, although messages wait")
        return is_behind

    def _take_events(self, polled: list[Any], ends: Offsets) -> tuple[list[Any], bool]:
        """Return the messages among `polled`, and whether an error has ended them. Note the ends of partitions."""
        messages = []
        for each in polled:
            if not (error := each.error()):
                messages.append(each)
            elif error.code() == KafkaError._PARTITION_EOF:
                ends[each.topic(), each.partition()] = each.offset()
            else:
                if error.code() != KafkaError._AUTO_OFFSET_RESET:
                    self._on_error(error)
                return messages, True  # An error may stand for a message that was skipped, so none after it is taken.
        return messages, False

    def _are_topics_the_same(self, client: Client, partitions: list[TopicAndPartition], checkpoint: Checkpoint) -> bool:
        return client.topic_ids(topic for topic, _ in partitions).items() <= checkpoint.topic_ids.items()

    def _commit_to_group(self, consumer: Consumer, checkpoint: Checkpoint) -> None:
        """Only the thread that polls may call this, because a consumer serves one thread at a time."""
        offsets: Offsets = {}
        while self._for_group:
            offsets |= self._for_group.popleft()
        if offsets:
            began = {each: f"{BEGAN_AT}{min(at, checkpoint.first.get(each, at))}" for each, at in offsets.items()}
            consumer.commit(offsets=[TopicPartition(*each, at, began[each]) for each, at in offsets.items()])

    def _on_error(self, error: KafkaError) -> None:
        self._warn(describe(error))

    def _warn(self, text: str) -> None:
        if self._logger.is_due(text[:20], every=30):
            log.warning("%s: Kafka: %s; trying again", self._table, text)

    def _on_commit(self, error: KafkaError | None, partitions: object) -> None:
        if error and self._logger.is_due("commit", every=60):
            log.warning(
                "%s: cannot commit offsets to the group %s, so lag tools will be behind: %s",
                *(self._table, self._subscription.group, error.str()),
            )
