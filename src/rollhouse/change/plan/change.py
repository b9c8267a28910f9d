"""`Change`: what the planner has decided, and what `apply` carries out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rollhouse.change.plan.differences import Differences
from rollhouse.change.plan.fills import Fill
from rollhouse.errors import ChangeRefusedError
from rollhouse.reports import Plan, Step
from rollhouse.sql.engine import Engine
from rollhouse.sql.places import Places
from rollhouse.sql.quoting import Name
from rollhouse.sql.secrets import hide_secrets
from rollhouse.state.journal import Journal
from rollhouse.state.records import Mark
from rollhouse.targets.ddl import Ddl, DialectFor


@dataclass
class Change:
    """The work, in order: run `prerequisites`, build `fills`, commit `swap` with `marks`, and run `mutations`."""

    places: Places
    differences: Differences
    fingerprint: str
    """A hash of what the change was planned from. An interrupted change resumes only if it is the same."""
    answers: dict[str, Any]
    """What the warehouse said about its rows. It is stored, so that a resumed change has the same plan."""
    fills: Mapping[Name, Fill] = field(default_factory=dict)
    """The tables to build, each after those that it is filled from."""
    steps: list[Step] = field(default_factory=list)
    """Their SQL may hold secrets, since a cluster has to parse it. Show only those of `plan`."""
    losses: list[str] = field(default_factory=list)
    must_be_empty: list[Name] = field(default_factory=list)
    """Tables that lose nothing only because they have no rows."""
    views_to_resume: list[Name] = field(default_factory=list)
    """Paused views that should catch up first, since their waiting events may belong to buckets that are carried."""
    prerequisites: list[Ddl] = field(default_factory=list)
    """The statements that create what the new views look up, such as dictionaries."""
    swap: list[Ddl] = field(default_factory=list)
    """The statements that make the whole change, between two batches, once the shadow tables are filled."""
    mutations: list[Ddl] = field(default_factory=list)
    """The ALTERs that rewrite stored parts after the swap, while intake goes on."""
    marks: list[Mark] = field(default_factory=list)
    """The journal's records to write with the swap. Of two for one record, the later counts."""

    @property
    def plan(self) -> Plan:
        """The change as it is shown to people, with its secrets hidden."""
        steps = (replace(step, sql=tuple(map(hide_secrets, step.sql))) for step in self.steps)
        return Plan(steps=tuple(steps), losses=tuple(self.losses))

    def marks_at_swap(self, journal: Journal) -> list[Mark]:
        """Return `marks`, and a record of each mutation, so that it runs even if the process is killed."""
        return [*self.marks, *(journal.pending_mutations.set(each.sql, each.subject) for each in self.mutations)]

    def refuse_new_rows(self, engine: Engine) -> None:
        """Refuse the change if a table that was empty when it was planned would now lose rows."""
        for name in self.must_be_empty:
            if engine.value(f"SELECT count() FROM {name.sql}"):
                raise ChangeRefusedError(f"{name} has got rows since the plan was made; see `rollhouse plan`")

    def in_dialect(self, dialect_for: DialectFor) -> "Change":
        """Return the change with its statements as a target needs them."""
        old, new = self.differences.old, self.differences.new
        empty = set() if any(step.rows for step in self.steps) else self.fills.keys() - old.tables.keys()
        dialect = dialect_for(old, new, empty)
        return replace(
            self,
            steps=[replace(step, sql=tuple(dialect.shown(step.name, step.sql))) for step in self.steps],
            mutations=[dialect.mutation(each) for each in self.mutations],
            swap=dialect.statements(self.swap),
            prerequisites=dialect.statements(self.prerequisites),
        )
