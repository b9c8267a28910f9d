"""What `plan` and `apply` say about tables that take change events."""

from collections.abc import Iterator

from rollhouse.model.keys import replacing_keys, replacing_tables
from rollhouse.project.schema import Schema
from rollhouse.project.settings import DELETED, Settings


def notes(settings: Settings, schema: Schema) -> Iterator[str]:
    pipeline = schema.pipeline
    for text, source in settings.sources.items():
        if source.envelope == "none":
            continue
        table = pipeline.tables[settings.name(text)]
        for each, _ in replacing_tables(pipeline, table):
            if each.deleted is None:
                yield f"{each.name}: its engine does not name {DELETED}, so FINAL also shows the rows that were deleted"
        topic = schema.subscriptions.get(table.name)
        has_json_keys = topic and "json" in topic.format.lower()
        if len(keys := sorted(replacing_keys(pipeline, table))) > 1 and not (source.primary_key or has_json_keys):
            yield (
                f"{table.name}: ({', '.join(keys)}) is taken to be the primary key. If it is not, set primary_key, "
                "or an update that changes one of the others may leave its old row behind"
            )
