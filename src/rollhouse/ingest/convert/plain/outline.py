"""The keys and the kinds of values that some JSON events have had."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

_DEEPEST = 12


class NotPlainError(Exception):
    """No regular expression covers these events."""


@dataclass(frozen=True)
class Outline:
    """What has been seen at one place in the events."""

    kinds: frozenset[type] = frozenset()
    """The Python types of the values. An object is a `tuple` of pairs."""
    members: Mapping[str, "Outline"] = field(default_factory=dict)
    optional: frozenset[str] = frozenset()
    """The members that some object has lacked."""
    neighbours: frozenset[tuple[str, str]] = frozenset()
    """Pairs of members of which the second has followed the first."""
    _items: "Outline | None" = None

    @property
    def items(self) -> "Outline":
        """The outline of the elements of arrays."""
        return self._items or Outline()

    @cached_property
    def names(self) -> list[str]:
        """The members, in an order that every object has kept."""
        order = TopologicalSorter[str](dict.fromkeys(self.members, ()))
        for first, second in sorted(self.neighbours):
            order.add(second, first)
        try:
            return list(order.static_order())
        except CycleError:
            raise NotPlainError from None

    @property
    def depth(self) -> int:
        """How deeply objects and arrays have been nested."""
        inner = [*self.members.values(), *filter(None, [self._items])]
        return 1 + max((each.depth for each in inner), default=0) if self.kinds & {tuple, list} else 0

    def objects(self, start: tuple[str, ...] = ()) -> dict[tuple[str, ...], "Outline"]:
        """Return the members, at any depth, that have been objects, by their paths."""
        found: dict[tuple[str, ...], Outline] = {}
        for name, each in self.members.items():
            if tuple in each.kinds:
                found |= {(*start, name): each} | each.objects((*start, name))
        return found

    def with_line(self, line: bytes) -> "Outline":
        """Return the outline that also covers the event on `line`."""
        try:
            event = json.loads(line.decode(errors="surrogateescape"), object_pairs_hook=tuple)
        except (ValueError, RecursionError):
            raise NotPlainError from None
        if not isinstance(event, tuple):
            raise NotPlainError
        return self._with(event, _DEEPEST)

    def _with(self, value: object, levels: int) -> "Outline":
        if not levels:
            raise NotPlainError
        seen = self if type(value) in self.kinds else replace(self, kinds=self.kinds | {type(value)})
        if isinstance(value, list):
            items = self.items
            for each in value:
                items = items._with(each, levels - 1)
            return replace(seen, _items=items)
        if not isinstance(value, tuple):
            return seen
        members = {name: self.members.get(name, Outline())._with(each, levels - 1) for name, each in value}
        lacking = members.keys() ^ self.members.keys() if tuple in self.kinds else set()
        neighbours = self.neighbours.union(pairwise(members))
        return replace(
            seen, members={**self.members, **members}, optional=self.optional | lacking, neighbours=neighbours
        )
