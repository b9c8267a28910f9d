"""Plan a change that edits the rows of some tables, and brings all that is computed from them into line."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from rollhouse.change.plan.change import Change
from rollhouse.change.plan.differences import Differences
from rollhouse.change.plan.fills import Edits, FillPlanner
from rollhouse.change.plan.history import History
from rollhouse.change.plan.patch import Patch
from rollhouse.change.plan.planner import row_origins
from rollhouse.change.plan.steps import StepWriter
from rollhouse.errors import ChangeRefusedError
from rollhouse.model.pipeline import Pipeline, declared_name, stores_seen_keys
from rollhouse.project.settings import Settings
from rollhouse.sql.quoting import Name
from rollhouse.targets.target import Target
from rollhouse.verify.stale import stale_tables
from rollhouse.verify.view_chains import computed_from


@dataclass(frozen=True)
class PlannedEdit:
    change: Change
    """Each table that it fills has an empty patch, for the caller to replace."""
    left_alone: Mapping[Name, str]
    """The tables that cannot be computed again, each with what that would lose."""


def editable(target: Target) -> Pipeline:
    """Return the project's pipeline, or refuse if its rows cannot be edited now."""
    pipeline = target.managed()
    if target.spans_nodes(pipeline.tables):
        raise ChangeRefusedError("rows cannot be erased or replaced on a cluster, or in replicated tables")
    if paused := sorted(target.paused_views()):
        raise ChangeRefusedError(f"{declared_name(paused[0])} is paused, and holds rows; resume it first")
    return pipeline


def plan_edit(
    target: Target, settings: Settings, arriving: Mapping[Name, str], reason: str, *, keeps_replaced: bool = True
) -> PlannedEdit:
    """Plan to edit the tables in `arriving`, each of which takes the rows that meet its condition meanwhile."""
    journal, pipeline = target.journal, editable(target)
    diff = Differences.between(target, settings, pipeline)
    change = Change(target.places, diff, uuid.uuid4().hex, {}, keeps_replaced=keeps_replaced)
    history = History(target, settings, diff, change.answers, is_repair=False, is_edit=True)
    origins = row_origins(journal, diff, stale_tables(journal, pipeline), is_repair=False)
    forced = dict.fromkeys([*arriving, *(each for name in arriving for each in computed_from(pipeline, name))], reason)
    left_alone: dict[Name, str] = {}
    while True:
        spared = {*left_alone, *filter(stores_seen_keys, pipeline.tables)} - arriving.keys()
        change.fills = FillPlanner(diff, forced, origins, history.carry_over, Edits(arriving, spared)).fills
        recomputed = {name: fill for name, fill in change.fills.items() if fill.table.has_parts and not fill.is_copy}
        losses = {name: "the rows of a view that is gone" for name in recomputed if name in origins.with_leftover_rows}
        if not (losses := losses | {name: fill.losses[0] for name, fill in recomputed.items() if fill.losses}):
            break
        left_alone |= losses
    change.patches = {name: Patch() for name, fill in change.fills.items() if fill.table.has_parts}
    StepWriter(target.engine, journal, settings.database, history, change).write()
    return PlannedEdit(change, left_alone)
