"""Playing the statements of the files in order, as ClickHouse would, to find the objects that they leave.

No statement is run. An object is tried only as it ends up, so CREATE statements may come in any order.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeVar, assert_never

from rollhouse.model.pipeline import OWN_PREFIX, is_internal
from rollhouse.project import placeholders
from rollhouse.project.migrations import Declared, Migrations, Removal, Renaming, Version
from rollhouse.project.sql_files import Place, Written
from rollhouse.sql import schema_commands as commands
from rollhouse.sql.parsed import Kind
from rollhouse.sql.parser import ParseError, Parser
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement
from rollhouse.sql.tree import Node

_T = TypeVar("_T")
_SUBJECT = re.compile(
    r"(?:CREATE|ALTER)\b[\w\s]*?\b(?:TABLE|VIEW|DICTIONARY)\s+(?:IF\s+NOT\s+EXISTS\s+)?([\w.`\"]+)", re.IGNORECASE
)


ColumnsOf = Callable[[Name, Mapping[Name, Statement]], Statement | None]
"""Asks the engine for an object's definition, given those that it may need. None if that fails."""


def play(parser: Parser, statements: Sequence[Written], database: str, columns_of: ColumnsOf) -> Migrations:
    """Each file starts in `database`, with no SET in force."""
    state = Migrations(files={each.place.file for each in statements})
    player = _Player(state, parser, columns_of)
    trees = zip(statements, parser.parse_all([each.text for each in statements]), strict=True)
    for _, file in groupby(trees, lambda each: each[0].place.file):
        player.play_file(file, database)
    player.finish()
    return state


class _Player:
    def __init__(self, state: Migrations, parser: Parser, columns_of: ColumnsOf) -> None:
        self._state, self._objects, self._parser, self._columns_of = state, state.objects, parser, columns_of
        self._set_aside: dict[Name, Declared] = {}
        self._waiting: list[tuple[commands.Alter, Place]] = []
        """The ALTERs that come before their table's CREATE."""
        self._renamings: Counter[str] = Counter()
        self._unfilled: set[str] = set()

    def play_file(self, statements: Iterable[tuple[Written, Node | ParseError]], database: str) -> None:
        self._database, self._session = database, dict[str, object]()
        for written, tree in statements:
            self._statement(written, tree)

    def finish(self) -> None:
        unknown = {alter.name: at for alter, at in reversed(self._waiting) if alter.name not in self._state.broken}
        if not self._unfilled:
            self._state.problems += [at.problem(f"no file declares a table {name}") for name, at in unknown.items()]
        for each in (each for each in self._objects.values() if each.statement.kind is Kind.PLAIN_VIEW):
            self._fix_merging_view(each)

    def _statement(self, written: Written, tree: Node | ParseError) -> None:
        try:
            if not self._has_unfilled(written, has_failed=False):
                for command in commands.read_commands(self._parser, written.text, tree, self._database):
                    self._run(command, written.place)
                    if isinstance(command, commands.Create | commands.Alter):
                        for text in placeholders.in_quotes(self._parser, written.text):
                            self._state.quoted_placeholders.setdefault(text, written.place)
                return
        except ParseError as error:
            if not self._has_unfilled(written, has_failed=True):
                self._state.problems.append(written.problem(str(error), error.line))
        except ValueError as error:
            self._state.problems.append(written.problem(str(error)))
        if subject := _SUBJECT.match(written.text):
            self._state.broken.add(Name.parse(re.sub('[`"]', "", subject[1]), self._database))

    def _has_unfilled(self, written: Written, *, has_failed: bool) -> bool:
        found = list(placeholders.unfilled(self._parser, written.text, has_failed=has_failed))
        for text, line in found:
            if text not in self._unfilled:
                self._unfilled.add(text)
                message = f"{text} is a placeholder with no value; {placeholders.setting_for(text)}"
                self._state.problems.append(written.problem(message, line))
        return bool(found)

    def _run(self, command: commands.Command, place: Place) -> None:
        match command:
            case commands.Create():
                self._create(command, place)
            case commands.Alter():
                self._alter(command, place)
            case commands.Drop(name, if_exists):
                is_unknown = name.table and name not in {*self._objects, *self._state.removed, *self._state.broken}
                if is_unknown and not if_exists:
                    self._run(commands.Administer(f"DROP of {name}, which no file creates"), place)
                for each in self._named(name, must_exist=not (if_exists or is_unknown)):
                    self._set_aside[each] = self._remove(each, place)
            case commands.Restore(name):
                for each in [each for each in self._set_aside if each == name and each not in self._objects]:
                    self._objects[each] = self._set_aside.pop(each)
            case commands.Move():
                self._move(command, place)
            case commands.CreateFunction(function, if_exists):
                first = self._state.functions.get(function.name)
                if first and if_exists == "fail":
                    raise ValueError(
                        f"{function.name} is declared twice; the first is at {first[1].file}:{first[1].line}"
                    )
                if not first or if_exists == "replace":
                    self._state.functions[function.name] = function, place
            case commands.DropFunction(name):
                if name in self._state.functions:
                    self._state.dropped_functions[name] = self._state.functions.pop(name)[0]
            case commands.CreateDatabase(name, engine):
                self._state.database_engines[name] = engine
            case commands.Use(database):
                self._database = database
            case commands.Set(settings):
                self._session |= settings
            case commands.MoveData(_, table, origins, is_plain):
                self._state.moved_data.append((place, command))
                if table in self._objects:
                    known = filter(None, map(self._objects.get, origins))
                    self._objects[table].origins += [(each, place, is_plain) for each in known]
            case commands.Administer():
                self._state.administering.append((place, command))
            case _:
                assert_never(command)

    def _create(self, create: commands.Create, place: Place) -> None:
        name = create.statement.name
        _refuse_reserved(name)
        statement = create.statement.in_session(self._session)
        if first := self._objects.get(name):
            if create.if_exists == "keep":
                return
            if create.if_exists == "fail":
                raise ValueError(f"{name} is declared twice; the first is at {first.place.file}:{first.place.line}")
            if statement.structure_from == name:
                self._fix_columns(first)
                statement = statement.shaped_as(first.statement) if first.statement.column_names else statement
            self._set_aside[name] = self._remove(name, place)
        self._put(name, Declared(statement, place, self._database), place)
        self._state.broken.discard(name)
        waiting, self._waiting = self._waiting, []
        for alter, at in waiting:
            try:
                self._alter(alter, at)
            except ValueError as error:
                self._state.problems.append(at.problem(str(error)))

    def _alter(self, alter: commands.Alter, place: Place) -> None:
        name = Name(alter.name.database, alter.name.table.removeprefix(".inner."))
        if name in self._state.broken:
            return
        if not (declared := self._objects.get(name)):
            if name in self._state.removed:
                raise ValueError(self._absence(name))
            if name.database == "system":
                self._run(commands.Administer(f"ALTER TABLE {name}"), place)
            else:
                self._waiting.append((alter, place))
            return
        self._fix_dependents(name, only_copies=not alter.changes_columns)
        self._fix_columns(declared)
        if declared.is_unreadable:
            return
        if (
            alter.changes_columns
            and declared.statement.has_untyped_columns
            and (made := self._made(declared.statement))
        ):
            declared.statement = declared.statement.with_types_of(made)
        before, declared.statement = declared.statement, declared.statement.altered(alter.command, self._session)
        if not declared.versions or declared.versions[-1].place != place:
            declared.versions.append(Version(place, before))
        if alter.command["command_type"] == "MODIFY_QUERY":
            declared.place, declared.database = place, self._database
        trails = declared.column_renamings
        if alter.renamed_column and before != declared.statement:
            old, new = alter.renamed_column
            trails[new] = [*trails.pop(old, []), self._renaming(old, place, name, old, new)]
        elif (gone := alter.dropped_column) and before != declared.statement:
            declared.dropped_columns.append(self._renaming(gone, place, name, gone, "dropped"))
        declared.column_renamings = {n: each for n, each in trails.items() if n in declared.statement.column_names}

    def _move(self, move: commands.Move, place: Place) -> None:
        olds = self._named(move.old, must_exist=not move.if_exists)
        pairs = {old: Name(move.new.database, move.new.table or old.table) for old in olds}
        if move.is_exchange:
            pairs |= dict.fromkeys(self._named(move.new, must_exist=True), move.old)
        for new in pairs.values():
            _refuse_reserved(new)
            if new in self._objects and new not in pairs:
                raise ValueError(f"{new} exists already")
        moving = {old: self._remove(old, place, new) for old, new in pairs.items()}
        for old, new in pairs.items():
            moving[old].statement = moving[old].statement.named(new)
            moving[old].renamings.append(self._renaming(old, place, old, new))
            self._put(new, moving[old], place)
        self._state.broken |= {move.new} if move.old in self._state.broken else set()

    def _named(self, name: Name, *, must_exist: bool) -> list[Name]:
        """Return the object, or those of a database."""
        found = [each for each in self._objects if name in (each, Name(each.database, ""))]
        if must_exist and name.table and not (found or name in self._state.broken or self._unfilled):
            raise ValueError(self._absence(name))
        return found

    def _absence(self, name: Name) -> str:
        if not (removal := self._state.removed.get(name)):
            return f"no statement before this one creates {name}"
        how = f"renamed to {removal.new_name}" if removal.new_name else "dropped"
        return f"{name} was {how} at {removal.place.file}:{removal.place.line}"

    def _put(self, name: Name, declared: Declared, place: Place) -> None:
        if removal := self._state.removed.get(name):
            declared.versions.append(Version(place, removal.before, is_another=True))
        self._objects[name] = declared

    def _remove(self, name: Name, place: Place, new_name: Name | None = None) -> Declared:
        self._fix_dependents(name, only_copies=False)
        self._state.removed[name] = Removal(place, new_name, self._objects[name].statement)
        return self._objects.pop(name)

    def _fix_dependents(self, name: Name, *, only_copies: bool) -> None:
        """Write out the columns of each object that got them from `name`, which is about to change."""
        for each in list(self._objects.values()):
            statement = each.statement
            if statement.structure_from == name or (
                not only_copies and statement.infers_columns and name in self._needed(statement.reads)
            ):
                self._fix_columns(each)

    def _fix_columns(self, declared: Declared, asking: frozenset[Declared] = frozenset()) -> None:
        statement = declared.statement
        if declared.is_unreadable or not statement.infers_columns or declared in asking:
            return
        if statement.structure_from and (other := self._objects.get(statement.structure_from)):
            self._fix_columns(other, asking | {declared})
            if other.statement.kind is Kind.TABLE and other.statement.column_names:
                declared.statement = statement.shaped_as(other.statement)
                return
        if made := self._made(statement):
            declared.statement = statement.with_columns_of(made)
        else:
            declared.is_unreadable = statement.kind is Kind.TABLE

    def _fix_merging_view(self, declared: Declared) -> None:
        """Give a view over `merge()` its columns, since nothing would create the tables that it matches before it."""
        statement = declared.statement
        one = statement.with_merges_resolved(
            [name for name in self._objects if name != statement.name], declared.database
        )
        if one != statement and not statement.column_names and (made := self._made(one)):
            declared.statement = statement.with_columns_of(made)

    def _made(self, statement: Statement) -> Statement | None:
        needed = {name: self._objects[name] for name in self._needed([statement.name, *statement.reads])}
        needed[statement.name] = replace(needed[statement.name], statement=statement)
        return self._columns_of(statement.name, {name: self._state.inlined(each) for name, each in needed.items()})

    def _needed(self, names: Iterable[Name]) -> set[Name]:
        """Return those of `names` that exist, with all that they are made from."""
        found, queue = set(), list(names)
        while queue:
            if (name := queue.pop()) in self._objects and name not in found:
                found.add(name)
                statement = self._objects[name].statement
                queue += [*statement.reads, *filter(None, [statement.destination])]
        return found

    def _renaming(self, former: _T, place: Place, *parts: object) -> Renaming[_T]:
        self._renamings[text := " ".join(map(str, parts))] += 1
        self._state.renamings.append(found := Renaming(f"{text} {self._renamings[text]}", former, place))
        return found


def _refuse_reserved(name: Name) -> None:
    if is_internal(name):
        raise ValueError(f"names that start with {OWN_PREFIX} are kept for Rollhouse's own objects")
