"""Deciding which renames, of the migrations and of the settings, this warehouse has yet to get.

A change with renamed tables has two parts. First all else is applied, with each such table under its old name. Then one
commit renames them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from rollhouse.change.plan import renamed_tables
from rollhouse.change.plan.differences import is_same
from rollhouse.change.plan.played import Played
from rollhouse.errors import ChangeRefusedError
from rollhouse.model.pipeline import FEEDER_PREFIX, SEEN_PREFIX, Pipeline, Table, View
from rollhouse.project.catalog import build_pipeline
from rollhouse.project.migrations import Declared, Renaming
from rollhouse.project.schema import Schema
from rollhouse.project.settings import Settings
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement
from rollhouse.state.records import Mark
from rollhouse.targets.target import Target

_T = TypeVar("_T")


@dataclass(frozen=True)
class Renames:
    interim: Pipeline
    """What the first part deploys."""
    settings: Settings
    """The settings for the first part."""
    former_names: Mapping[Name, Name]
    """The name that an object has in `interim`, if that is another."""
    rebound: list[View]
    """The views that stay as they are, while another table takes their source's name."""
    marks: list[Mark]
    """To commit with the first part."""
    last_mark: Mark
    """To commit with the second."""
    notes: list[str]


def plan_renames(target: Target, settings: Settings, schema: Schema) -> Renames:
    wanted, deployed, managed = schema.pipeline, target.deployed(), target.journal.managed.all()
    played = Played(target.journal, schema.migrations)
    played.note_doubts()
    tables = {name: each for name, each in schema.migrations.objects.items() if name in wanted.tables}

    def has_come(new: Name, old: Name, _: bool) -> bool:
        pairs = [(deployed.definitions[n], wanted.definitions[n]) for n in (new, old) if n in wanted.definitions]
        is_visible = len(pairs) == 2 and not is_same(pairs[0][0].named(old), pairs[1][0])
        return new not in managed or (is_visible and all(is_same(*each) for each in pairs))

    former = played.claims(_trails(target, wanted, tables, played), deployed.tables.keys(), has_come)
    if foreign := sorted(set(former.values()) - managed):
        raise ChangeRefusedError(
            f"a migration renames {foreign[0]}, which was not made by Rollhouse; first apply the files without it"
        )
    waiting = {each.id for name in former for each in played.pending(tables[name].renamings)}
    former |= renamed_tables.former_names(target, settings, wanted, former)
    columns = {
        before.name: _former_columns(declared, before, wanted.definitions[name], played)
        for name, declared in tables.items()
        if (before := deployed.tables.get(former.get(name, name)))
        and (declared.column_renamings or declared.dropped_columns)
    }
    for new, old in list(former.items()):
        for prefix in (SEEN_PREFIX, FEEDER_PREFIX, FEEDER_PREFIX + SEEN_PREFIX):
            own, was = (Name(each.database, prefix + each.table) for each in (new, old))
            former |= {own: was} if own in wanted.definitions and was in deployed.definitions else {}
    vacated = wanted.definitions.keys() & set(former.values()) - former.keys()
    former |= {name: Name(name.database, f"{name.table} (new)") for name in vacated}
    interim, rebound = _interim(wanted, deployed, former)
    first = played.mark(without=waiting)
    return Renames(
        replace(interim, renamed_columns=columns),
        _settings_under(settings, former),
        former,
        rebound,
        [] if target.journal.holds(first) else [first],
        played.mark(),
        list(dict.fromkeys(played.notes)),
    )


def _trails(
    target: Target, wanted: Pipeline, tables: Mapping[Name, Declared], played: Played
) -> dict[Name, list[Renaming[Name]]]:
    """Return each table's pending renames. Where a copy takes its original's name, the rows stay with the name."""
    trails = {name: played.pending(each.renamings) for name, each in tables.items()}
    stored = {name for name, table in target.deployed().tables.items() if table.has_parts}

    def has_rows(name: Name) -> bool:
        return name in stored and bool(target.engine.value(f"SELECT count() FROM {name.sql}"))

    for name, copy in tables.items():
        for origin, place, is_plain in copy.origins:
            left, is_gone = played.pending(origin.renamings), origin not in tables.values()
            names = [*(each.former for each in left), *([origin.statement.name] * is_gone)]
            if origin is copy or name not in names or not (left or trails[name]):
                continue
            if not is_plain and not wanted.views_into(name):
                if trails[name] and has_rows(trails[name][0].former):
                    continue  # Someone has run the copy.
                if has_rows(names[0]):
                    raise ChangeRefusedError(
                        f"{place.file}:{place.line}: this changes the rows of {name} as it copies them, and is never "
                        "run. Apply the files without the RENAME or EXCHANGE, run the copy with `rollhouse sql`, and "
                        "then apply the rest"
                    )
            trails[name] = left[: names.index(name)]
            trails |= {} if is_gone else {origin.statement.name: []}
    return trails


def _former_columns(table: Declared, before: Table, wanted: Statement, played: Played) -> dict[str, str]:
    """Return the deployed name of each renamed column, and '' for one that only has the name of a dropped one."""
    trails = {name: played.pending(each) for name, each in table.column_renamings.items()}
    deployed, is_as_wanted = before.columns.keys(), is_same(before.definition.named(wanted.name), wanted)
    found = played.claims(trails, deployed, lambda _, __, moves_on: is_as_wanted and (played.is_first or not moves_on))
    if played.is_same_history and not played.is_first:
        dropped = {each.former for each in played.pending(table.dropped_columns)}
        again = dropped.intersection(deployed, table.statement.column_names) - {*found, *found.values()}
        found |= dict.fromkeys(again, "")
    return found


def _interim(wanted: Pipeline, deployed: Pipeline, names: Mapping[Name, Name]) -> tuple[Pipeline, list[View]]:
    if not names:
        return wanted, []
    renamed = (each.renamed(lambda name: names.get(name, name)) for each in wanted.definitions.values())
    definitions = {each.name: each for each in renamed}
    rebound = [
        view
        for name, view in wanted.views.items()
        if view.source in names and view.source in definitions and not ({name, view.destination} & names.keys())
        if name in deployed.views and is_same(deployed.definitions[name], view.definition) and not view.is_final
        if view.select.columns.issubset(definitions[view.source].column_names)
    ]
    definitions |= {view.name: view.definition for view in rebound}
    return replace(build_pipeline(definitions), as_written=wanted.as_written), rebound


def _settings_under(settings: Settings, names: Mapping[Name, Name]) -> Settings:
    def moved(section: Mapping[str, _T]) -> dict[str, _T]:
        return {str(names.get(settings.name(text), text)): each for text, each in section.items()}

    return settings.model_copy(update={"sources": moved(settings.sources), "renamed": moved(settings.renamed)})
