"""How far a table is behind its Kafka topics, according to the broker."""

import time
from typing import Any

from confluent_kafka import KafkaError, TopicPartition

from rollhouse.errors import WarehouseError
from rollhouse.ingest.sources.kafka_batches import Checkpoint, Offsets
from rollhouse.ingest.sources.kafka_client import Client, KafkaUnavailableError, TopicAndPartition, connected
from rollhouse.ingest.sources.kafka_config import client_config
from rollhouse.ingest.sources.kafka_resume import replacement
from rollhouse.project.kafka_tables import Subscription
from rollhouse.project.settings import Settings, SourceSettings
from rollhouse.reports import PartitionLag
from rollhouse.state.journal import Journal

_TIMEOUT = 2.0


def lags(journal: Journal, settings: Settings, subscription: Subscription) -> list[PartitionLag]:
    """Return each partition's lag. In seconds, it is the age of the oldest message that has not been committed."""
    source = settings.source(subscription.table)
    small_fetches = {"fetch.wait.max.ms": 10, "max.partition.fetch.bytes": 1024, "queued.min.messages": 1}
    checkpoint = Checkpoint() if subscription.is_for_engine else Checkpoint.stored(journal, subscription.table)
    try:
        with connected(client_config(subscription, source) | small_fetches, _TIMEOUT) as client:
            return _lags(client, checkpoint, source, subscription)
    except KafkaUnavailableError as error:
        raise WarehouseError(f"cannot reach Kafka: {error}") from None


def _lags(
    client: Client, checkpoint: Checkpoint, settings: SourceSettings, subscription: Subscription
) -> list[PartitionLag]:
    partitions, topics = [], client.topics(subscription)
    for topic, found in topics.items():
        if isinstance(found, KafkaError):
            raise WarehouseError(f"the topic {topic}: {found.str()}")
        partitions += found
    read = dict(checkpoint.next)
    for topic, id in client.topic_ids(checkpoint.topic_ids.keys() & topics.keys()).items():
        if message := replacement(checkpoint, settings, topic, id):
            if settings.on_log_reset == "stop":
                raise WarehouseError(message)
            read |= {each: 0 for each in partitions if each[0] == topic}
    if not subscription.ignores_group_offsets:
        read |= client.group_offsets(each for each in partitions if each not in read)
    logs = {each: client.watermarks(each) for each in partitions}
    starts = {each: max(read.get(each, 0), logs[each][0]) for each in partitions}
    oldest = _first_messages(client, {each: start for each, start in starts.items() if start < logs[each][1]})
    lags = []
    seconds: float | None
    for each in partitions:
        if starts[each] >= logs[each][1] or (each in oldest and oldest[each].error()):
            events, seconds = 0, 0.0  # What is left holds no message, as the marker at the end of a transaction.
        elif each in oldest:
            events = max(1, logs[each][1] - oldest[each].offset())
            seconds = max(0, time.time() - oldest[each].timestamp()[1] / 1000)
        else:
            events, seconds = logs[each][1] - starts[each], None
        lags.append(PartitionLag(topic=each[0], partition=each[1], events=events, seconds=seconds))
    return lags


def _first_messages(client: Client, starts: Offsets) -> dict[TopicAndPartition, Any]:
    """Return each partition's first message from its start on, or the event for its end, if that comes in time."""
    consumer, found = client.consumer, dict[TopicAndPartition, Any]()
    consumer.assign([TopicPartition(*each, start) for each, start in starts.items()])
    deadline = time.monotonic() + _TIMEOUT
    while len(found) < len(starts) and time.monotonic() < deadline:
        message: Any = consumer.poll(0.05)
        if message is not None and (not message.error() or message.error().code() == KafkaError._PARTITION_EOF):
            found.setdefault((message.topic(), message.partition()), message)
            consumer.pause([TopicPartition(message.topic(), message.partition())])
    return found
