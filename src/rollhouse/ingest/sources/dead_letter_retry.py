"""Dead letters as a source: sending their events through the pipeline again."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from rollhouse.ingest.batch import Batch, Event, Layout, report_of
from rollhouse.ingest.dead_letters import Filter, read_page
from rollhouse.ingest.writer import Writer
from rollhouse.reports import LoadReport, total
from rollhouse.sql.engine import Engine
from rollhouse.sql.quoting import Name
from rollhouse.targets.target import Target


def retry(writer: Writer, target: Target, chosen: Filter) -> LoadReport:
    """Write the chosen events again. Each commit retires its dead letters; an event that fails again gets a new one."""
    with target.dead_letter_lock:
        with target.between_batches():
            newest = target.engine.value(f"SELECT max(id) FROM {target.places.dead_letter_log.sql}")
        batches = _batches(target.engine, chosen, newest)
        return total(report_of(batch, writer.write(batch)) for batch in batches)


def _batches(engine: Engine, chosen: Filter, newest: int) -> Iterator[Batch]:
    """Yield the dead letters up to the id `newest` that have a payload, in a batch for each source and layout."""
    columns = "id, source, origin, payload, layout, virtual"
    while rows := read_page(engine, columns, f"{chosen.sql} AND id <= {newest} AND layout != ''"):
        chosen = replace(chosen, after=rows[-1]["id"])

        def kind(row: dict[str, Any]) -> tuple[str, str, bool]:
            return row["source"], row["layout"], bool(row["virtual"])

        for (source, stored, has_virtual), group in groupby(sorted(rows, key=kind), kind):
            own = list(group)
            yield Batch(
                Name.parse(source, ""),
                [row["payload"] for row in own],
                partial(_origin, own),
                Layout.of(stored),
                virtual=partial(_virtual, own) if has_virtual else None,
                retries=[row["id"] for row in own],
            )


def _origin(rows: list[dict[str, Any]], event: Event) -> str:
    return str(rows[event.message]["origin"])


def _virtual(rows: list[dict[str, Any]], name: str, positions: Sequence[int]) -> list[Any]:
    def restore(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(restore, value))
        return value.encode("latin-1") if isinstance(value, str) else value

    return [restore(json.loads(rows[position]["virtual"])[name]) for position in positions]
