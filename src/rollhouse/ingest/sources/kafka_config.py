"""What the settings of a Kafka source mean: the configuration of its client, and the format of its messages."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from confluent_kafka import Consumer, KafkaException

from rollhouse.errors import Problem, SchemaError, SettingsError
from rollhouse.ingest.batch import Layout
from rollhouse.ingest.formats import registry as formats
from rollhouse.ingest.formats.base import Format
from rollhouse.project.kafka_tables import FormatSettings, Subscription
from rollhouse.project.schema import Schema
from rollhouse.project.settings import SourceSettings

_PREFIX = "ROLLHOUSE_KAFKA_"
_DEFAULTS = {
    "client.id": "rollhouse",
    "fetch.wait.max.ms": 20,
    "fetch.queue.backoff.ms": 10,
    "queued.min.messages": 200_000,
    "reconnect.backoff.max.ms": 2000,
    "log_level": 0,
    "topic.metadata.refresh.interval.ms": 5000,
}
# Exactness rests on these, so nothing overrides them.
_FIXED = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
}
_WHY_NO_EFFECT = {
    "kafka_num_consumers": "one reader takes all partitions",
    "kafka_flush_interval_ms": "batches adapt to the traffic",
    "kafka_max_block_size": "batches adapt to the traffic",
    "kafka_skip_broken_messages": "a broken message becomes a dead letter",
    "kafka_handle_error_mode": "a broken message becomes a dead letter",
}


def layout_of(subscription: Subscription) -> Layout:
    return _format_of(subscription).kafka_layout(subscription.settings) if subscription.format else Layout()


def check_formats(schema: Schema) -> Iterator[Problem]:
    """Find each Kafka table that has an unknown format, or settings or columns that its format refuses."""
    for name, subscription in schema.subscriptions.items():
        try:
            layout_of(subscription)
            _format_of(subscription).check_table(schema.pipeline.tables[name])
            _format_of(subscription).check_settings(schema.format_settings(name))
        except SchemaError as error:
            yield from error.problems
        except ValueError as error:
            yield schema.places[name].problem(str(error))


def notes_on(subscription: Subscription) -> list[str]:
    """Return a sentence for each setting of the source's table that has no effect."""
    used = _format_of(subscription).kafka_settings
    notes = [
        f"{name} has no effect: {_WHY_NO_EFFECT.get(name, 'Rollhouse reads the topic itself')}"
        for name in subscription.settings
        if name not in used
    ]
    notes += subscription.notes
    return notes + ["the Kafka engine's arguments after the format have no effect"] * subscription.has_more_arguments


def schema_version(subscription: Subscription, declared: FormatSettings) -> str:
    return _format_of(subscription).schema_version(declared)


def _format_of(subscription: Subscription) -> Format:
    return formats.of_kafka_table(subscription.format) if subscription.format else formats.of_layout(Layout())


def has_incremental_rebalances(config: Mapping[str, Any]) -> bool:
    """Tell whether the client uses the `consumer` group protocol, in which a rebalance moves only some partitions."""
    return str(config.get("group.protocol")).lower() == "consumer"


def client_config(subscription: Subscription, settings: SourceSettings) -> dict[str, Any]:
    """Return librdkafka's properties. The environment wins over `rollhouse.toml`, and that over the table."""
    environment = {
        name.removeprefix(_PREFIX).lower().replace("_", "."): value
        for name, value in os.environ.items()
        if name.startswith(_PREFIX) and value
    }
    brokers = environment.pop("brokers", subscription.brokers)
    config: dict[str, Any] = {
        **_DEFAULTS,
        **subscription.client,
        **settings.kafka,
        **environment,
        **_FIXED,
        "group.id": subscription.group,
    }
    if "sasl.mechanism" in config:
        config["sasl.mechanism"] = str(config["sasl.mechanism"]).upper()
    if not has_incremental_rebalances(config):  # In the newer protocol, the broker decides these two.
        config = {"session.timeout.ms": 10_000, **config, "partition.assignment.strategy": "range"}
    config.pop("bootstrap.servers", None)
    try:
        Consumer(config).close()  # Without brokers it connects to nothing.
    except KafkaException as error:
        raise SettingsError(f"the Kafka settings of {subscription.table} are wrong: {error.args[0].str()}") from None
    return config | {"bootstrap.servers": brokers}
