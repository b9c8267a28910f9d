"""Kafka Connect's and Debezium's names for the types of time, which their JSON and Avro schemas both carry."""

_UNITS = {"": "millis", "Micro": "micros", "Nano": "nanos"}
_OWN, _CONNECT = "io.debezium.time.", "org.apache.kafka.connect.data."

TIMES = {
    **{f"{package}Date": "date" for package in (_OWN, _CONNECT)},
    **{f"{_OWN}{prefix}Timestamp": f"local-timestamp-{unit}" for prefix, unit in _UNITS.items()},
    **{f"{_OWN}{prefix}Time": f"time-{unit}" for prefix, unit in _UNITS.items()},
    f"{_CONNECT}Timestamp": "local-timestamp-millis",
    f"{_CONNECT}Time": "time-millis",
}
"""Each name's logical type, as Avro calls it. A timestamp is one without a zone, written as if it were in UTC."""
DECIMAL = f"{_CONNECT}Decimal"
VARIABLE_DECIMAL = "io.debezium.data.VariableScaleDecimal"
"""A record of a `scale` and the bytes of a `value`."""
