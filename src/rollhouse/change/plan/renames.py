"""Deciding which renames of the migrations this warehouse has yet to get.

A change with renamed tables has two parts. First all else is applied, with each such table under its old name. Then one
commit renames them.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import TypeVar

from rollhouse.change.plan.differences import is_same
from rollhouse.model.pipeline import FEEDER_PREFIX, SEEN_PREFIX, Pipeline
from rollhouse.project.catalog import build_pipeline
from rollhouse.project.migrations import Renaming
from rollhouse.project.schema import Schema
from rollhouse.project.settings import Settings
from rollhouse.sql.quoting import Name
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
    marks: list[Mark]
    """To commit with the first part."""
    last_marks: list[Mark]
    """To commit with the second."""
    notes: list[str]


def plan_renames(target: Target, settings: Settings, schema: Schema) -> Renames:
    journal, wanted, deployed = target.journal, schema.pipeline, target.deployed()
    managed, played = journal.managed.all(), journal.played.get()
    files = sorted(schema.migrations.files)
    done, objects = set(played["renames"]) if played else set(), schema.migrations.objects
    # If the files are all new here, the warehouse may have come from a history that had these renames already.
    is_same_history = not played or bool(set(played["files"]).intersection(files))
    tables = {name: objects[name] for name in wanted.tables if name in objects}
    notes: list[str] = []

    def has_come(new: Name, old: Name) -> bool:
        """Whether a table with the new name is there because something else has run the rename."""
        if new not in managed or not is_same_history:
            return True
        pairs = [(deployed.definitions[n], wanted.definitions[n]) for n in (new, old) if n in wanted.definitions]
        return (
            len(pairs) == 2
            and all(is_same(*each) for each in pairs)
            and not is_same(pairs[0][0].named(old), pairs[1][0])
        )

    moved = _pending({n: each.renamings for n, each in tables.items()}, done, deployed.tables.keys(), has_come, notes)
    moved = {new: each for new, each in moved.items() if each.former in managed}
    former = {new: each.former for new, each in moved.items()}
    for new, old in list(former.items()):
        for prefix in (SEEN_PREFIX, FEEDER_PREFIX, FEEDER_PREFIX + SEEN_PREFIX):
            own, was = (Name(each.database, prefix + each.table) for each in (new, old))
            former |= {own: was} if own in wanted.definitions and was in deployed.definitions else {}
    vacated = wanted.definitions.keys() & set(former.values()) - former.keys()
    former |= {name: Name(name.database, f"{name.table} (new)") for name in vacated}

    columns = {}
    for name, declared in tables.items():
        if declared.column_renamings and (before := deployed.tables.get(former.get(name, name))):
            is_there = not is_same_history or is_same(before.definition.named(name), wanted.definitions[name])
            found = _pending(declared.column_renamings, done, before.columns.keys(), _always(is_there), notes)
            columns[before.name] = {new: each.former for new, each in found.items()}

    every = {each.id for table in tables.values() for each in table.renamings}
    every |= {each.id for table in tables.values() for trail in table.column_renamings.values() for each in trail}
    waiting = {each.id for name in moved for each in tables[name].renamings} - done
    first, last = (journal.played.set({"files": files, "renames": sorted(ids)}) for ids in (every - waiting, every))
    return Renames(
        replace(_under(wanted, former), renamed_columns=columns),
        _settings_under(settings, former),
        former,
        [] if journal.holds(first) else [first],
        [last],
        notes,
    )


def _pending(
    trails: Mapping[_T, Sequence[Renaming[_T]]],
    done: Set[str],
    deployed: Set[_T],
    has_come: Callable[[_T, _T], bool],
    notes: list[str],
) -> dict[_T, Renaming[_T]]:
    """Return, for each table or column that is deployed under another name, the first rename that it has yet to get."""
    firsts = {
        new: left[0] for new, trail in trails.items() if (left := [each for each in trail if each.id not in done])
    }
    found: dict[_T, Renaming[_T]] = {}
    taken = set()
    for new, each in sorted(firsts.items(), key=lambda pair: pair[1].place.number):
        if each.former in deployed and each.former not in taken:
            taken.add(each.former)
            if each.former != new and not (new in deployed and has_come(new, each.former)):
                found[new] = each
            elif each.former != new:
                notes.append(f"{each.place.file}:{each.place.line}: {new} exists, so this rename counts as done")
    return found


def _always(answer: bool) -> Callable[[str, str], bool]:
    return lambda *_: answer


def _under(pipeline: Pipeline, names: Mapping[Name, Name]) -> Pipeline:
    if not names:
        return pipeline
    renamed = (each.renamed(lambda name: names.get(name, name)) for each in pipeline.definitions.values())
    return replace(build_pipeline({each.name: each for each in renamed}), as_written=pipeline.as_written)


def _settings_under(settings: Settings, names: Mapping[Name, Name]) -> Settings:
    def moved(section: Mapping[str, _T]) -> dict[str, _T]:
        return {str(names.get(settings.name(text), text)): each for text, each in section.items()}

    return settings.model_copy(update={"sources": moved(settings.sources), "renamed": moved(settings.renamed)})
