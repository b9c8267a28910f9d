"""Connecting to Kafka, asking about topics, and saying why that fails."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from confluent_kafka import OFFSET_END, Consumer, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient

from rollhouse.errors import WarehouseError
from rollhouse.project.kafka_tables import Subscription
from rollhouse.state.values import TopicId

TopicAndPartition = tuple[str, int]
BEGAN_AT = "rollhouse began at "
"""It starts the metadata of an offset that is committed to the group. The first offset that was read follows."""

_NO_TOPIC_ID = "A" * 22
"""Sixteen zero bytes, as a broker before Kafka 2.8 gives."""
_LOGIN_HINTS = {
    "certificate verify failed": "the broker's certificate is not trusted, or is for another host name; check "
    "ssl.ca.location",
    "alert .*(certificate|unknown ca)": "the broker refuses the client's certificate; check ssl.certificate.location "
    "and ssl.key.location",
    "SSL routines|SSL_HANDSHAKE": "the TLS handshake failed; check security.protocol",
    "OAUTHBEARER token": "no OAuth token was issued; check the token endpoint, the client id and its secret",
    "SASL|AUTH_": "the broker refuses the login; check sasl.mechanism, the user name and the password",
}
"""For patterns in librdkafka's errors, what went wrong. The first that matches counts."""
_UNANSWERED = (KafkaError._TRANSPORT, KafkaError._TIMED_OUT, KafkaError._ALL_BROKERS_DOWN)


class KafkaUnavailableError(WarehouseError):
    """The brokers cannot be reached, or refuse a request."""


def describe(error: KafkaError) -> str:
    """Return librdkafka's text for an error, after what to check if it is about connecting."""
    # A broker that expects TLS or SASL just hangs up on a client that starts without.
    unanswered = "no broker answers; check the address and security.protocol" * (error.code() in _UNANSWERED)
    return ": ".join(filter(None, [_login_hint(error) or unanswered, error.str()]))


def _login_hint(error: KafkaError) -> str:
    return next((hint for pattern, hint in _LOGIN_HINTS.items() if re.search(pattern, error.str())), "")


class Client:
    """A consumer, and questions about topics. Its methods raise KafkaException. For one thread at a time."""

    def __init__(self, config: Mapping[str, Any], timeout: float, on_error: Callable[[KafkaError], None]) -> None:
        self._config, self.timeout, self._on_error = config, timeout, on_error
        self.cause: KafkaError | None = None
        """Why a connection last failed. The requests that waited for it only report that their time ran out."""
        self._cluster, self._has_controller = "", True
        try:
            self.consumer = Consumer({**config, "error_cb": self._note})
        except KafkaException as error:
            raise WarehouseError(f"cannot start a Kafka client: {error.args[0].str()}") from None

    def partitions(self, topic: str) -> list[TopicAndPartition] | KafkaError:
        """Return the partitions of `topic`, or why the broker lists none."""
        return self._listed(topic)[topic]

    def topics(self, subscription: Subscription) -> dict[str, list[TopicAndPartition] | KafkaError]:
        """Return what `partitions` does for each topic that `subscription` names, or that its patterns match now."""
        existing = self._listed(None) if subscription.patterns else {}
        named = {topic: self.partitions(topic) for topic in subscription.names}
        return {topic: existing[topic] for topic in subscription.matching(existing)} | named

    def _listed(self, topic: str | None) -> dict[str, list[TopicAndPartition] | KafkaError]:
        metadata = self.consumer.list_topics(topic, self.timeout)
        self._cluster, self._has_controller = metadata.cluster_id or "", metadata.controller_id in metadata.brokers
        return {
            name: found.error or [(name, number) for number in sorted(found.partitions)]
            for name, found in metadata.topics.items()
        }

    def watermarks(self, partition: TopicAndPartition) -> tuple[int, int]:
        """Return a partition's first offset, and the one after its last."""
        if found := self.consumer.get_watermark_offsets(TopicPartition(*partition), self.timeout):
            return found
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    def ends(self, partitions: Iterable[TopicAndPartition]) -> dict[TopicAndPartition, int]:
        """Return the offset after each partition's last, with one request to each broker."""
        asked = [TopicPartition(*each, OFFSET_END) for each in partitions]
        found = self.consumer.offsets_for_times(asked, self.timeout) if asked else []
        return {(each.topic, each.partition): each.offset for each in found if not each.error}

    def group_offsets(
        self, partitions: Iterable[TopicAndPartition], *, before_rollhouse: bool = False
    ) -> dict[TopicAndPartition, int]:
        """Return the consumer group's offset for each of `partitions` that has one.

        With `before_rollhouse`, an offset that Rollhouse has committed gives way to the one at which it began.
        """
        asked = [TopicPartition(*each) for each in partitions]
        found = self.consumer.committed(asked, self.timeout) if asked else []
        for each in found:
            if each.error:
                raise KafkaException(each.error)

        def offset(each: TopicPartition) -> int:
            before, began, at = (each.metadata or "").partition(BEGAN_AT)
            return int(at) if before_rollhouse and began and not before and at.isdigit() else each.offset

        return {(each.topic, each.partition): offset(each) for each in found if each.offset >= 0}

    def topic_ids(self, topics: Iterable[str]) -> dict[str, TopicId]:
        """Return the id that each topic has now, with that of the cluster as `partitions` last saw it."""
        names = sorted(set(topics))
        if not (names and self._has_controller):  # librdkafka asks only the controller, and its mock has none.
            return dict.fromkeys(names, TopicId(self._cluster, ""))
        described = self._admin.describe_topics(TopicCollection(names), request_timeout=self.timeout)
        ids = {name: str(future.result().topic_id) for name, future in described.items()}
        return {name: TopicId(self._cluster, id.replace(_NO_TOPIC_ID, "")) for name, id in ids.items()}

    @cached_property
    def _admin(self) -> AdminClient:
        """Only an admin client is told a topic's id."""
        return AdminClient({name: value for name, value in self._config.items() if name != "on_commit"})

    def _note(self, error: KafkaError) -> None:
        if self.cause is None or _login_hint(error):
            self.cause = error
        self._on_error(self.cause if error.code() == KafkaError._ALL_BROKERS_DOWN else error)


@contextmanager
def connected(
    config: Mapping[str, Any], timeout: float, on_error: Callable[[KafkaError], None] = lambda error: None
) -> Iterator[Client]:
    """Yield a Client. A KafkaException inside becomes a KafkaUnavailableError that names the cause."""
    client = Client(config, timeout, on_error)
    try:
        yield client
    except KafkaException as failure:
        client.consumer.poll(0)  # It delivers the errors of connections.
        error = failure.args[0]
        raise KafkaUnavailableError(describe(client.cause or error if error.code() in _UNANSWERED else error)) from None
    finally:
        # Closing waits for the last offset commit, which a broker that is down never answers.
        closer = threading.Thread(target=client.consumer.close, daemon=True)
        closer.start()
        closer.join(timeout)
