"""What the settings of a Kafka table say about its Protobuf messages."""

from enum import Enum, auto
from typing import NamedTuple

from rollhouse.ingest.formats.schema_registry import url_among
from rollhouse.project.kafka_tables import FormatSettings

_SKIP, _ONEOFS = "kafka_schema_registry_skip_bytes", "input_format_protobuf_oneof_presence"
SETTINGS = (
    "kafka_schema",
    "format_schema",
    "format_schema_source",
    "format_schema_message_name",
    "input_format_protobuf_flatten_google_wrappers",
    _SKIP,
    _ONEOFS,
)


class Framing(Enum):
    LENGTHS = auto()
    CONFLUENT = auto()
    OPTIONAL = auto()
    """Confluent's frame, or none."""


class ProtobufSettings(NamedTuple):
    declared: FormatSettings
    framing: Framing
    schema: str
    uses_registry: bool
    """Whether the id in a frame decides the schema."""
    skipped_bytes: int
    with_oneofs: bool
    """Whether a oneof is a member too, with the number of its field that is set."""

    @classmethod
    def of(cls, declared: FormatSettings, framing: Framing) -> "ProtobufSettings":
        """Raise ValueError if a setting is wrong."""
        values = declared.values
        schema, skipped = values.get("kafka_schema") or values.get("format_schema", ""), values.get(_SKIP, "0")
        if not skipped.isdecimal():
            raise ValueError(f"{_SKIP} is {skipped!r}, and not a number of bytes")
        has_registry = bool(url_among(values)) or (framing is Framing.CONFLUENT and not schema)
        uses_registry = has_registry and framing is not Framing.LENGTHS
        with_oneofs = values.get(_ONEOFS, "").lower() in ("1", "true")
        return cls(declared, framing, schema, uses_registry, int(skipped), with_oneofs)
