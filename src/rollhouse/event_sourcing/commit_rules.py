"""How a commit's JSON is read into columns, and when it becomes a dead letter."""

from rollhouse.event_sourcing import tables
from rollhouse.event_sourcing.tables import topics_of
from rollhouse.ingest.convert.event_rules import Rules
from rollhouse.project.settings import AggregateSettings, Settings
from rollhouse.sql.quoting import Name, literal

_ENVELOPE = {
    "_wire_format": "format",
    "_wire_kind": "kind",
    "_wire_type": "type",
    "_wire_context": "payload.ref.type.context",
    "_wire_name": "payload.ref.type.name",
}
"""Fields that are checked and not stored, each with its path in the JSON."""


def rules_for_commits(settings: Settings, aggregate: AggregateSettings) -> Rules:
    def is_for(each: AggregateSettings) -> str:
        return f"(lower(_wire_context), lower(_wire_name)) = {literal((each.context.lower(), each.name.lower()))}"

    table = Name(settings.database, aggregate.base)
    fields = {name: path for name, (_, path) in tables.COLUMNS.items()}
    topics = set(topics_of(settings, aggregate))
    others = [each for each in settings.aggregates if each is not aggregate and topics & {*topics_of(settings, each)}]
    return Rules(
        table,
        settings.source(table).model_copy(
            update={"fields": fields | _ENVELOPE, "unknown_fields": "ignore", "missing_fields": "default"}
        ),
        required=frozenset(tables.REQUIRED),
        envelope=tuple(_ENVELOPE),
        faults={
            "it is not a state event of format 1": "toFloat32OrZero(_wire_format) != 1 OR _wire_kind != 'state-event'",
            "the commit is for another aggregate": f"NOT {is_for(aggregate)}",
            "the commit has no aggregate id": "aggregate_id = ''",
        },
        elsewhere=" OR ".join(map(is_for, others)),
        needs=frozenset(fields.keys() - (() if aggregate.history else ("headers", "events"))),
    )
