"""The formats of Protobuf messages. The library is imported only once a table has one of them."""

from hashlib import sha256

from rollhouse.ingest.batch import Batch
from rollhouse.ingest.formats.base import DecodeContext, Format
from rollhouse.ingest.formats.json_events import JsonEvents
from rollhouse.ingest.formats.protobuf_settings import SETTINGS, Framing, ProtobufSettings
from rollhouse.ingest.formats.schema_registry import URL_SETTINGS
from rollhouse.project.kafka_tables import FormatSettings


class ProtobufSingle(Format):
    """Each Kafka message is one Protobuf message, which may have Confluent's frame."""

    name = "ProtobufSingle"
    kafka_names = ("protobufsingle",)
    kafka_settings: tuple[str, ...] = (*SETTINGS, *URL_SETTINGS)
    is_text = False
    framing = Framing.OPTIONAL

    def decode(self, batch: Batch, context: DecodeContext) -> JsonEvents:
        from rollhouse.ingest.formats.protobuf_events import Decoding

        return Decoding(batch, context, ProtobufSettings.of(context.format_settings(), self.framing)).events()

    def check_settings(self, declared: FormatSettings) -> None:
        settings = ProtobufSettings.of(declared, self.framing)
        if settings.schema:
            from rollhouse.ingest.formats.protobuf_schema import declared_type

            declared_type(settings.schema, declared)
        elif not settings.uses_registry:
            raise ValueError(f"{self.name} needs its schema, as in kafka_schema = 'orders.proto:Order'")

    def schema_version(self, declared: FormatSettings) -> str:
        from rollhouse.ingest.formats.protobuf_schema import declared_type

        schema = ProtobufSettings.of(declared, self.framing).schema
        files = [declared_type(schema, declared).file] if schema else []
        for file in files:
            files += [each for each in file.dependencies if each not in files]
        return sha256(b"".join(file.serialized_pb for file in files)).hexdigest()


class ProtobufConfluent(ProtobufSingle):
    name = "ProtobufConfluent"
    kafka_names = ("protobufconfluent",)
    framing = Framing.CONFLUENT


class Protobuf(ProtobufSingle):
    """Each Kafka message is any number of Protobuf messages, each after its length."""

    name = "Protobuf"
    kafka_names = ("protobuf",)
    kafka_settings = SETTINGS
    framing = Framing.LENGTHS
