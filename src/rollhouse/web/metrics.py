"""The status in Prometheus's format."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rollhouse.reports import Status

Samples = Iterable[tuple[list[str], float | datetime | None]]

QUERIES = Histogram("rollhouse_query_seconds", "Dataset queries over HTTP.", ["dataset", "outcome"], registry=None)


def render(status: Status) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Status(status))
    registry.register(QUERIES)
    return generate_latest(registry)


class _Status(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        sources = [([each.name], each) for each in status.sources]
        tables = [([each.name], each) for each in status.tables]
        partitions = [([s.name, p.topic, str(p.partition)], p) for s in status.sources for p in s.partitions]
        events = CounterMetricFamily("rollhouse_events", "Events committed.", labels=["source", "outcome"])
        for each in status.sources:
            for outcome, count in (
                ("stored", each.stored),
                ("rejected", each.rejected),
                ("duplicate", each.duplicates),
            ):
                events.add_metric([each.name, outcome], count)
        yield events
        for name, help, labels, samples in [
            ("problems", "What `status` finds wrong.", "", [([], len(status.problems))]),
            ("drift_objects", "Objects that differ from the files.", "", [([], len(status.drift))]),
            ("source_up", "0 if paused or failing.", "source", [(k, s.state == "on") for k, s in sources]),
            ("dead_letters", "Dead letters that wait.", "source", [(k, s.dead_letters) for k, s in sources]),
            ("last_commit_timestamp_seconds", "The last commit.", "source", [(k, s.last_commit) for k, s in sources]),
            ("lag_events", "Messages not yet committed.", _PARTITION, [(k, p.events) for k, p in partitions]),
            ("lag_seconds", "The age of the oldest of them.", _PARTITION, [(k, p.seconds) for k, p in partitions]),
            ("view_up", "0 if paused or failing.", "view", [([v.name], v.state == "on") for v in status.views]),
            ("table_rows", "Stored rows.", "table", [(k, t.rows) for k, t in tables]),
            ("table_bytes", "Size on disk.", "table", [(k, t.bytes) for k, t in tables]),
            ("table_parts", "Active parts.", "table", [(k, t.parts) for k, t in tables]),
            ("table_expired_rows", "Rows that wait for their TTL.", "table", [(k, t.expired_rows) for k, t in tables]),
            ("table_newest_timestamp_seconds", "The newest event.", "table", [(k, t.newest) for k, t in tables]),
            ("verified_timestamp_seconds", "The last verification.", "table", [(k, t.verified) for k, t in tables]),
            (
                "table_differs",
                "1 if it differed then.",
                "table",
                [(k, t.verification == "differing") for k, t in tables],
            ),
            ("backfill_ratio", "Done.", "table", [([b.table], b.done / max(1, b.total)) for b in status.backfills]),
        ]:
            yield _gauge(name, help, labels, samples)  # type: ignore[arg-type]


_PARTITION = "source topic partition"


def _gauge(name: str, help: str, labels: str, samples: Samples) -> Metric:
    gauge = GaugeMetricFamily(f"rollhouse_{name}", help, labels=labels.split())
    for values, value in samples:
        if value is not None:
            gauge.add_metric(values, value.timestamp() if isinstance(value, datetime) else float(value))
    return gauge
