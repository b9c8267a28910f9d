"""Making batches of Kafka messages, and the checkpoint that is committed with each."""

import gc
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from confluent_kafka import Message

from rollhouse.ingest.batch import TOMBSTONE, Batch, Event, Receipt
from rollhouse.ingest.sources.kafka_config import layout_of
from rollhouse.project.kafka_tables import Subscription
from rollhouse.sql.quoting import Name
from rollhouse.state.journal import Journal
from rollhouse.state.records import Mark, Records
from rollhouse.state.values import MessageCounts, Partition, TopicId

Offsets = dict[tuple[str, int], int]
"""An offset for each topic and partition."""

POLL = 10_000
"""The most messages that one call to a consumer takes."""

_VIRTUAL: dict[str, Callable[[Any], object]] = {
    "_topic": lambda message: message.topic().encode(),
    "_partition": Message.partition,
    "_offset": Message.offset,
    "_key": lambda message: message.key() or b"",
    "_timestamp": lambda message: message.timestamp()[1],
    "_timestamp_ms": lambda message: message.timestamp()[1],
    "_headers.name": lambda message: [name.encode() for name, _ in _headers(message)],
    "_headers.value": lambda message: [value or b"" for _, value in _headers(message)],
}


@dataclass
class Checkpoint:
    """How much of its topics a table has read."""

    first: Offsets = field(default_factory=dict)
    """The first offset that was read."""
    next: Offsets = field(default_factory=dict)
    """The offset to read next."""
    messages: int = 0
    tombstones: int = 0
    topic_ids: dict[str, TopicId] = field(default_factory=dict)

    @classmethod
    def stored(cls, journal: Journal, table: Name) -> "Checkpoint":
        def offsets(records: Records[Partition, int]) -> Offsets:
            return {(key.topic, key.number): at for key, at in records.all().items() if str(key.source) == str(table)}

        counts = journal.message_counts.get(table, MessageCounts())
        ids = {topic: id for (name, topic), id in journal.topic_ids.all().items() if str(name) == str(table)}
        return cls(offsets(journal.first_offsets), offsets(journal.offsets), *counts, ids)

    def expected(self, journal: Journal, table: Name, partitions: Collection[tuple[str, int]]) -> list[Mark]:
        """Return the marks that hold as long as no other worker has moved the checkpoint of `partitions`."""
        topics = sorted({topic for topic, _ in partitions})
        return [
            *offset_marks(journal.offsets, table, {each: self.next.get(each) for each in partitions}),
            *(journal.topic_ids.set((table, topic), self.topic_ids.get(topic)) for topic in topics),
        ]

    def advance(
        self, journal: Journal, table: Name, offsets: Mapping[tuple[str, int], int | None]
    ) -> tuple[list[Mark], list[Mark]]:
        """Move the checkpoint to `offsets`. Return the marks that store it, and those that the commit expects."""
        before = self.expected(journal, table, offsets)
        self.next = {each: at for each, at in {**self.next, **offsets}.items() if at is not None}
        return offset_marks(journal.offsets, table, offsets), before

    def adopt(self, journal: Journal, table: Name, topic: str, id: TopicId) -> tuple[list[Mark], list[Mark]]:
        """Tie the offsets of `topic` to its `id`. Return the marks as `advance` does."""
        before = journal.topic_ids.set((table, topic), self.topic_ids.get(topic))
        self.topic_ids[topic] = id
        return [journal.topic_ids.set((table, topic), id)], [before]


def offset_marks(
    records: Records[Partition, int], table: Name, offsets: Mapping[tuple[str, int], int | None]
) -> list[Mark]:
    return [records.set(Partition(table, *each), at) for each, at in offsets.items()]


def batch_of(subscription: Subscription, table: Name, messages: list[Any]) -> Batch:
    values: list[Any] = list(map(Message.value, messages))
    return Batch(
        table,
        values if all(values) else [TOMBSTONE if value is None else value for value in values],
        partial(_origin, messages),
        layout_of(subscription),
        virtual=partial(_virtual, messages),
    )


def checkpointed(
    journal: Journal, subscription: Subscription, messages: list[Any], ends: Offsets, checkpoint: Checkpoint
) -> Batch:
    """Return a batch that moves the stored checkpoint past `messages`, and up to `ends`. `checkpoint` moves at once."""
    table, last = subscription.table, _last_offsets(subscription, messages)
    batch = batch_of(subscription, table, messages)
    reached = ends | {each: max(at + 1, ends.get(each, 0)) for each, at in last.items()}
    marks, expects = checkpoint.advance(journal, table, reached)
    firsts = _first_offsets(messages, last.keys() - checkpoint.first.keys())
    checkpoint.first |= firsts
    empty = (n for n, value in enumerate(batch.messages) if not value) if b"" in batch.messages else ()
    tombstones = sum(messages[n].value() is None for n in empty)
    checkpoint.tombstones += tombstones

    def counts(_: Receipt) -> list[Mark]:
        """Other workers count too, so the sum is made while the fence is held."""
        before = journal.message_counts.get(table, MessageCounts())
        after = MessageCounts(before.messages + len(messages), before.tombstones + tombstones)
        return [journal.message_counts.set(table, after)]

    return replace(
        batch, marks=marks + offset_marks(journal.first_offsets, table, firsts), expects=expects, replies=counts
    )


def _last_offsets(subscription: Subscription, messages: list[Any]) -> Offsets:
    partitions: Iterator[Any] = map(Message.partition, messages)
    has_one_topic = len(subscription.topics) == 1 and not subscription.patterns
    keys = partitions if has_one_topic else zip(map(Message.topic, messages), partitions, strict=True)
    return {(last.topic(), last.partition()): last.offset() for last in dict(zip(keys, messages, strict=True)).values()}


def _first_offsets(messages: list[Any], wanted: set[Any]) -> Offsets:
    found: Offsets = {}
    partitions = list(map(Message.partition, messages)) if wanted else []
    for topic, partition in wanted:
        position = partitions.index(partition)
        while messages[position].topic() != topic:
            position = partitions.index(partition, position + 1)
        found[topic, partition] = messages[position].offset()
    return found


def _origin(messages: list[Any], event: Event) -> str:
    message = messages[event.message]
    return f"{message.topic()}[{message.partition()}]@{message.offset()}"


def _headers(message: Any) -> Sequence[tuple[str, bytes | None]]:
    """Return the headers of `message`. A name that is not UTF-8 becomes the replacement character."""
    try:
        return message.headers() or ()
    except SystemError:
        # confluent_kafka has kept a pair with a null pointer for the name. Only the garbage collector steps over that.
        message.set_headers(
            [pair if len(gc.get_referents(pair)) == 2 else ("\ufffd", pair[1]) for pair in message.headers()]
        )
        return message.headers() or ()


def _virtual(messages: list[Any], name: str, positions: Sequence[int]) -> list[Any]:
    return list(map(_VIRTUAL[name], map(messages.__getitem__, positions)))
