"""The settings as they hold for one target, and what they change about a Kafka table."""

import os
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from rollhouse.errors import SettingsError
from rollhouse.project import placeholders
from rollhouse.project.settings import (
    FILE,
    AggregateSettings,
    Settings,
    SourceSettings,
    TargetSettings,
    read_settings,
)
from rollhouse.sql.quoting import Name

BROKERS, TOPICS, GROUP = _READING = "kafka_broker_list", "kafka_topic_list", "kafka_group_name"


class _ForTarget(Settings):
    """Settings into which those of one target have been merged."""

    target_name: str
    chosen: TargetSettings
    written: Settings
    """The project's own."""


def settings_for(project: Path, chosen: TargetSettings | None) -> Settings:
    """Read `rollhouse.toml` for a target, or for the embedded engine. The result is one object until it is edited."""
    written = read_settings(project)
    return _remembered(_Same(written), chosen.name if chosen else "")


def kafka_overrides(settings: Settings, table: Name, declared: Mapping[str, str]) -> dict[str, str]:
    """Return the settings of a Kafka table that take the place of its `declared` ones.

    Raises SettingsError if the table would then get only some of the messages, and another target the rest.
    """
    found = _overrides(settings, table, declared)
    if isinstance(settings, _ForTarget) and not os.environ.get("ROLLHOUSE_KAFKA_BROKERS"):
        chosen, order = settings.chosen, list(settings.targets)
        # A target that overrides nothing goes on working. Of two that do, so does the one that is declared first.
        for name in _rivals(settings, table, declared) if _has_overrides(chosen) else ():
            if order.index(name) < order.index(settings.target_name) or not _has_overrides(settings.targets[name]):
                raise SettingsError(f"{FILE}: {table}: {_describe_rival(settings, name)}")
    return found


def notes_on_rivals(settings: Settings, table: Name, declared: Mapping[str, str]) -> tuple[str, ...]:
    """Say what `kafka_overrides` lets pass, since the environment may give each target brokers of its own."""
    return tuple(
        f"if their brokers are the same, {_describe_rival(settings, each)}"
        for each in _rivals(settings, table, declared)
    )


def _rivals(settings: Settings, table: Name, declared: Mapping[str, str]) -> Iterator[str]:
    """Yield each target with another warehouse that reads a topic of `table` in the same consumer group."""
    if not isinstance(settings, _ForTarget):
        return
    own = {**declared, **_overrides(settings, table, declared)}
    for name, target in settings.targets.items():
        if _warehouse(settings.written, target) == _warehouse(settings.written, settings.chosen):
            continue
        try:
            other = _merged(settings.written, name)
        except SettingsError:
            continue
        if _may_be_filled_otherwise(settings, other, " ".join(declared.get(key, "") for key in _READING)):
            continue
        twin = Name(other.database, table.table) if table.database == settings.database else table
        theirs = {**declared, **_overrides(other, twin, declared)}
        if all(_listed(own.get(key, "")) & _listed(theirs.get(key, "")) for key in _READING):
            yield name


def _may_be_filled_otherwise(own: Settings, other: Settings, text: str) -> bool:
    """Tell whether `text`, from the SQL, may have come of a placeholder to which `other` gives another value."""
    differing = {key: each for key, each in own.placeholders.items() if other.placeholders.get(key) != each}
    return any(placeholders.fill(key, differing) in text for key in differing)


def _describe_rival(settings: Settings, rival: str) -> str:
    assert isinstance(settings, _ForTarget)
    targets = settings.targets
    rival, name = sorted([rival, settings.target_name], key=lambda n: (_has_overrides(targets[n]), [*targets].index(n)))
    return (
        f"the targets {rival} and {name} read its topic in one consumer group, so each would get only some of the "
        f'messages; set group_suffix = "-{name}" under [targets.{name}], or give it other brokers or topics'
    )


def unmoved(settings: Settings, declared: Mapping[Name, object]) -> list[str]:
    """Return a note if the files put an object into the database that the target has replaced."""
    if not isinstance(settings, _ForTarget) or settings.database == settings.written.database:
        return []
    return [
        f"{name} is written with its database, so it does not move to {settings.database} on this target"
        for name in sorted(declared)
        if name.database == settings.written.database
    ][:1]


def section_of(settings: Settings, source: str) -> str:
    """Return the name of the section that a key of `sources` comes from."""
    is_targets = isinstance(settings, _ForTarget) and source not in settings.written.sources
    return f"targets.{getattr(settings, 'target_name', '')}." * is_targets + f"sources.{source}"


def _overrides(settings: Settings, table: Name, declared: Mapping[str, str]) -> dict[str, str]:
    source = settings.source(table)
    found = {BROKERS: ",".join(source.brokers), TOPICS: ",".join(source.topics), GROUP: source.group or ""}
    if isinstance(settings, _ForTarget):
        chosen = settings.chosen
        own = next((each for text, each in chosen.sources.items() if _table(settings, text) == table), {})
        if chosen.brokers and "brokers" not in own:
            found[BROKERS] = ",".join(chosen.brokers)
        if chosen.group_suffix and "group" not in own:
            if not (group := found[GROUP] or declared.get(GROUP)):
                raise ValueError(f"group_suffix needs the table's {GROUP}; or set `group` for this source")
            found[GROUP] = group + chosen.group_suffix
    return {key: value for key, value in found.items() if value}


def _warehouse(written: Settings, target: TargetSettings) -> tuple[str, str]:
    """Return what tells one warehouse from another. Two targets may be two logins to the same."""
    return target.server, target.database or written.database


def _has_overrides(target: TargetSettings) -> bool:
    return bool(target.database or target.brokers or target.group_suffix or target.sources)


def _refuse_one_warehouse_for_two(written: Settings, name: str) -> None:
    """Refuse two targets whose events differ, and would end up in the same tables."""
    own = written.targets[name]
    for other_name, other in written.targets.items():
        differing = [key for key in ("brokers", "group_suffix", "sources") if getattr(own, key) != getattr(other, key)]
        if differing and _warehouse(written, own) == _warehouse(written, other):
            raise SettingsError(
                f"{FILE}: the targets {name} and {other_name} have the same server and database, and differ in "
                f"{differing[0]}, so their events would be mixed; give one of them a `database` of its own"
            )


def _listed(text: str) -> set[str]:
    return set(filter(None, map(str.strip, text.split(","))))


class _Same:
    """A key that is equal only for the very same settings."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __hash__(self) -> int:
        return id(self.settings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.settings is self.settings


@lru_cache(maxsize=8)
def _remembered(written: _Same, name: str) -> Settings:
    return _merged(written.settings, name)


def _merged(written: Settings, name: str) -> Settings:
    if not name:
        return written
    if not (chosen := written.targets.get(name)):
        raise SettingsError(f"{FILE}: the target {name} is in use, and is no longer declared")
    _refuse_one_warehouse_for_two(written, name)
    moved = written.model_copy(update={"database": chosen.database or written.database})
    sources, texts = dict(written.sources), {moved.name(text): text for text in written.sources}
    for text, values in chosen.sources.items():
        table = _table(moved, text)
        key = texts.setdefault(table, table.short(moved.database))
        try:
            sources[key] = _with(sources.get(key) or moved.source(table), values)
        except ValueError as error:
            raise SettingsError(f"{FILE}: targets.{name}.sources.{text}: {error}") from None
    merged = {
        **dict(moved),
        "sources": sources,
        "placeholders": written.placeholders | chosen.placeholders,
        "aggregates": [_aggregate(moved, chosen, each) for each in written.aggregates],
    }
    return _ForTarget.model_construct(
        written.model_fields_set, **merged, target_name=name, chosen=chosen, written=written
    )


def _table(settings: Settings, text: str) -> Name:
    """An aggregate's name, as `shop_order`, means the table that takes its commits."""
    return settings.name(next((each.base for each in settings.aggregates if each.prefix == text), text))


def _with(source: SourceSettings, values: Mapping[str, Any]) -> SourceSettings:
    """Return `source` with `values`. Tables such as `fields` are merged key by key. Raises ValueError."""
    update = {key: getattr(source, key) | each if isinstance(each, dict) else each for key, each in values.items()}
    merged = source.model_copy(update=update)
    merged.check_combination()
    return merged


def _aggregate(settings: Settings, chosen: TargetSettings, aggregate: AggregateSettings) -> AggregateSettings:
    """An aggregate's own `batch_size` wins over that of its source, so a target's has to go there."""
    own = (each for text, each in chosen.sources.items() if _table(settings, text) == settings.name(aggregate.base))
    size = next(own, {}).get("batch_size")
    return aggregate.model_copy(update={"batch_size": size}) if size else aggregate
