"""Compare what is deployed with what the files declare: which objects differ, and what that means for stored values."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property

from rollhouse.errors import EngineError
from rollhouse.model.buckets import reads_zone, zone_of
from rollhouse.model.casts import losses
from rollhouse.model.pipeline import Pipeline, Table, View
from rollhouse.model.totals import rewrite
from rollhouse.project.catalog import read_definitions
from rollhouse.project.settings import FILE, Settings
from rollhouse.sql.alter import alter_commands
from rollhouse.sql.columns import Column
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Call, Expr, Opaque, Ref, columns_of, is_volatile, subexpressions, substitute
from rollhouse.sql.faults import is_transient
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, quote
from rollhouse.sql.secrets import may_stand_for
from rollhouse.sql.statement import Statement
from rollhouse.targets.target import Target


@dataclass
class Differences:
    """How the pipeline that is wanted, `new`, differs from the one that is deployed, `old`."""

    old: Pipeline
    new: Pipeline
    managed: frozenset[Name]
    """The objects that Rollhouse created or adopted."""
    paused: Mapping[Name, View]
    """The old views that are paused."""
    changed: set[Name] = field(default_factory=set)
    """Objects in both whose definitions differ."""
    renamed: dict[Name, dict[str, str]] = field(default_factory=dict)
    """For each table, the old name of each renamed column."""
    in_place: dict[Name, list[str]] = field(default_factory=dict)
    """The ALTER commands for each changed table whose rows can stay where they are."""

    @classmethod
    def between(cls, target: Target, settings: Settings, new: Pipeline) -> "Differences":
        old = target.deployed()
        diff = cls(old, new, target.journal.managed.all(), {name: old.views[name] for name in target.paused_views()})
        for name, definition in new.definitions.items():
            if name in old.definitions and (
                new.renamed_columns.get(name) or not is_same(old.definitions[name], definition)
            ):
                diff.changed.add(name)
        for name in diff.changed & old.tables.keys() & new.tables.keys():
            before, after = old.tables[name], new.tables[name]
            hints = next((each for table, each in settings.renamed.items() if settings.name(table) == name), {})
            renamed = {a: b for a, b in hints.items() if a in after.columns and a not in before.columns}
            renamed = {a: b for a, b in renamed.items() if b in before.columns}
            renamed = diff.renamed[name] = renamed | {a: b for a, b in new.renamed_columns.get(name, {}).items() if b}
            changes_values = before.has_parts and diff.rewritten(name)
            if not changes_values and (commands := _try_alter(target.engine, before, after, renamed)):
                diff.in_place[name] = commands
        return diff

    @cached_property
    def dropped(self) -> list[Name]:
        """The managed objects that no file declares."""
        return sorted(self.managed & self.old.definitions.keys() - self.new.definitions.keys())

    @cached_property
    def missing_views(self) -> list[View]:
        """The declared views that were deployed once, and that someone has dropped."""
        return [view for name, view in self.new.views.items() if name in self.managed and name not in self.old.views]

    def is_foreign(self, view: View) -> bool:
        """Tell whether an old view is someone else's: Rollhouse does not manage it, and no file declares it."""
        return view.name not in self.managed and view.name not in self.new.views

    def old_names(self, table: Name) -> dict[str, str]:
        """Return the old name of each column that the table had already, by its new name."""
        renamed, before = self.renamed.get(table, {}), self.old.tables[table].columns
        names = {name: renamed.get(name, name) for name in self.new.tables[table].columns}
        taken = set(renamed.values())
        return {a: b for a, b in names.items() if b in before and (a in renamed or b not in taken)}

    def dropped_columns(self, table: Name) -> list[str]:
        """Return the old columns whose values will not be stored any more."""
        kept = {b for a, b in self.old_names(table).items() if self.new.tables[table].columns[a].stored}
        kept -= self._replaced(table)
        return [column.name for column in self.old.tables[table].stored if column.name not in kept]

    def describe_dropped(self, table: Name) -> str:
        gains = self.new.tables[table].columns.keys() - self.old_names(table).keys()
        hint = f"; if it is renamed, say so under [renamed.{table.short('default')}] in {FILE}" if gains else ""
        return f"the column {', '.join(self.dropped_columns(table))}{hint}"

    def rewritten(self, table: Name) -> set[str]:
        """Return the columns whose stored values change: by a new type, or because they are computed again."""
        new, old = self.new.tables[table].columns, self.old.tables[table].columns
        pairs = ((new[name], old[before]) for name, before in self.old_names(table).items())
        retyped = {a.name for a, b in pairs if a.stored and (a.type != b.type or not b.stored)}
        return retyped | {name for name in self.recomputed(table) if new[name].stored}

    def recomputed(self, table: Name) -> set[str]:
        """Return the ALIAS and MATERIALIZED columns whose expression, type or inputs change."""
        new, old, old_names = self.new.tables[table], self.old.tables[table].columns, self.old_names(table)

        def changes(name: str) -> bool:
            if name not in old_names:
                return False
            a, b = new.columns[name], old[old_names[name]]
            if a.insertable:
                return b.kind == "ALIAS" and self._has_other_default(table, a, b)
            # An ALIAS drops the values that were sent, or that an earlier expression gave.
            if self._has_other_default(table, a, b) or (a.kind == "ALIAS" and b.insertable):
                return True
            if not (a.default and (a.kind == "ALIAS" or new.can_recompute(a, "MATERIALIZED"))):
                return False
            inputs = columns_of(a.default)
            return any(map(is_retyped, [name, *inputs])) or any(map(changes, inputs))

        def is_retyped(name: str) -> bool:
            return name in old_names and new.columns[name].type.plain != old[old_names[name]].type.plain

        return set(filter(changes, old_names)) | self._replaced(table)

    def _replaced(self, table: Name) -> set[str]:
        """Return the new columns that have the name of one which a migration drops."""
        return {name for name, former in self.new.renamed_columns.get(table, {}).items() if not former}

    def redefined(self, table: Name) -> set[str]:
        """Return the columns in which the table's views will see other values, although no stored row is rewritten."""
        new = self.new.tables.get(table)
        recomputed = self._redefinitions[table][0] if table in self._redefinitions else ()
        return {name for name in recomputed if new and not (new.has_parts and new.columns[name].stored)}

    def had_narrowed(self, table: Name) -> bool:
        """Tell whether a column gets a new type, and its old type could not hold all that a view gave it."""
        old, old_names = self.old.tables[table], self.old_names(table)
        retyped = {old_names[name] for name in self.rewritten(table)}
        given = (column for view in self.old.views_into(table) for column in view.definition.columns)
        return any(any(losses(each.type, old.columns[each.name].type)) for each in given if each.name in retyped)

    def has_new_default(self, table: Name) -> bool:
        """Tell whether a column that some view leaves to its DEFAULT gets another, which changes what is written."""
        new, old = self.new.tables[table].columns, self.old.tables[table].columns
        return any(
            a.kind == "DEFAULT" and a.default and not is_volatile(a.default)
            and self._has_other_default(table, a, b)
            and any(a.name not in view.select.outputs for view in self.new.views_into(table))
            for a, b in ((new[name], old[before]) for name, before in self.old_names(table).items())
        )  # fmt: skip

    def translate(self, table: Name, expr: Expr) -> Expr:
        """Return an expression over the old table in terms of the new one, so that it can be compared with a new one.

        Renamed columns get their new names. A part whose meaning changes becomes opaque, and so equals nothing new.
        """
        recomputed, rezoned = self._redefinitions.get(table, (set(), set()))

        def former(part: Expr) -> Expr | None:
            is_gone = part.name in recomputed if isinstance(part, Ref) else reads_zone(part, rezoned)
            return Opaque(f"the former {part.sql}") if is_gone else None if isinstance(part, Call) else part

        renamed = self._renamed(table, expr)
        return (rewrite(renamed, former) or Opaque(f"the former {expr.sql}")) if recomputed or rezoned else renamed

    def changes_meaning(self, view: View) -> bool:
        """Tell whether the new `view` reads a column that is computed in another way, or is in another time zone."""
        recomputed, rezoned = self._redefinitions.get(view.source, (set(), set()))
        exprs = [*view.select.outputs.values(), *(view.select.group_by or ()), *filter(None, [view.select.where])]
        return bool(view.select.columns & recomputed) or any(
            reads_zone(p, rezoned) for each in exprs for p in subexpressions(each)
        )

    @cached_property
    def _redefinitions(self) -> dict[Name, tuple[set[str], set[str]]]:
        """For each changed table, the columns that are recomputed, and those that move to another time zone."""

        def rezoned(name: Name) -> set[str]:
            old, new = self.old.tables[name], self.new.tables[name]
            return {a for a, b in self.old_names(name).items() if zone_of(Ref(a), new) != zone_of(Ref(b), old)}

        return {
            n: (self.recomputed(n), rezoned(n)) for n in self.changed & self.old.tables.keys() & self.new.tables.keys()
        }

    def _has_other_default(self, table: Name, new: Column, old: Column) -> bool:
        return new.default != (old.default and self._renamed(table, old.default))

    def _renamed(self, table: Name, expr: Expr) -> Expr:
        return substitute(expr, {b: Ref(a) for a, b in self.renamed.get(table, {}).items()})

    def old_outputs(self, view: View) -> dict[str, Expr]:
        """Return what an old view writes to the columns that remain, all under their new names."""
        outputs = view.select.outputs
        old_names = self.old_names(view.destination)
        return {a: self.translate(view.source, outputs[b]) for a, b in old_names.items() if b in outputs}

    def writes_the_same(self, old: View, new: View) -> bool:
        """Tell whether `new` would have written the rows that `old` did. Its name and layout do not count."""
        before, after = old.select, new.select
        if old.source != new.source or new.source not in self.old.tables.keys() & self.new.tables.keys():
            return False
        if self.changes_meaning(new) or old.is_final != new.is_final:
            return False
        kept = self.new.tables[new.destination].columns
        if before.features or after.features:  # The model does not describe a join or the like, so compare the text.
            has_same_text = len({each.definition.without_table_aliases().select_sql({}) for each in (old, new)}) == 1
            return has_same_text and before.outputs.keys() & kept.keys() == after.outputs.keys() & kept.keys()
        groups = None if before.group_by is None else {self.translate(old.source, key) for key in before.group_by}
        if groups != (None if after.group_by is None else set(after.group_by)):
            return False
        outputs = {n: expr for n, expr in after.outputs.items() if n in kept and not self._is_new_pass_through(new, n)}
        old_where = before.where and self.translate(old.source, before.where)
        return after.where == old_where and outputs == self.old_outputs(old)

    def _is_new_pass_through(self, view: View, output: str) -> bool:
        """Tell whether `output` is a new column that copies a new column with the same default. Old rows get that."""
        expr, source = view.select.outputs[output], self.new.tables[view.source]
        if not isinstance(expr, Ref) or expr.name not in source.columns or expr.name in self.old_names(view.source):
            return False
        a, b = source.columns[expr.name], self.new.tables[view.destination].columns[output]
        is_alike = (a.default, a.type.nullable) == (b.default, b.type.nullable)
        return is_alike and output not in self.old_names(view.destination)


def drift(deployed: Pipeline, wanted: Pipeline, managed: Set[Name]) -> Iterator[tuple[Name, str]]:
    """Yield each object in which the warehouse differs from the files, with words that say how."""
    for name, definition in wanted.definitions.items():
        if name not in deployed.definitions:
            yield name, "is not deployed"
        elif not is_same(deployed.definitions[name], definition):
            yield name, "differs from its file"
    for name in sorted(managed & deployed.definitions.keys() - wanted.definitions.keys()):
        yield name, "is in no file"


def is_same(a: Statement, b: Statement) -> bool:
    """Tell whether two statements define the same object. Aliases, a view's list of columns and secrets aside."""
    if a == b:
        return True
    if a.kind is b.kind is Kind.TABLE and a.outline == b.outline:
        return True
    texts = [each.without_table_aliases().without_column_list().sql for each in (a, b)]
    return texts[0] == texts[1] or may_stand_for(*texts) or may_stand_for(*reversed(texts))


def materializations_after(commands: list[str], table: Table) -> list[str]:
    """The commands that bring the stored rows up to date. Intake goes on while they run."""
    declared = dict(table.definition.outline.columns)

    def has_command(verb: str, column: str) -> bool:
        return any(each.startswith(f"{verb} COLUMN {declared[column]} ") for each in commands)

    sets_column_ttl = any(has_command("MODIFY", each.name) for each in table.stored if each.ttl)
    sets_table_ttl = any(each.startswith("MODIFY TTL ") for each in commands)
    materializations = ["MATERIALIZE TTL"] if sets_column_ttl or sets_table_ttl else []
    for (word, name), declaration in table.definition.outline.extras.items():
        if word != "CONSTRAINT" and f"ADD {word} {declaration}" in commands:
            materializations.append(f"MATERIALIZE {word} {quote(name)}")
    # Until it is written out, an old row's value would follow any later change to the expression.
    added = [c.name for c in table.stored if c.default and has_command("ADD", c.name)]
    return [*(f"MATERIALIZE COLUMN {quote(name)}" for name in added), *materializations] if table.has_parts else []


def _try_alter(engine: Engine, before: Table, after: Table, renamed: Mapping[str, str]) -> list[str] | None:
    """Return the ALTER commands if they give the new definition on an empty copy, which shows that they work."""
    if before.engine != after.engine or not (before.has_parts or before.is_null):
        return None
    if renamed.keys() & before.columns.keys():
        return None  # A column takes the name of another, which the commands may leave in its place.
    commands = list(alter_commands(before.definition.outline, after.definition.outline, renamed))
    with engine.scratch() as scratch:
        copy = Name(scratch, "copy")
        try:
            engine.execute(before.definition.named(copy).sql)
            for command in commands:
                engine.execute(f"ALTER TABLE {copy.sql} {command} SETTINGS alter_sync = 1")
        except EngineError as error:
            if is_transient(error):
                raise
            return None
        return commands if is_same(read_definitions(engine, [scratch])[copy], after.definition) else None
