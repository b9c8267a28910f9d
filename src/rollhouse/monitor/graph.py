"""Describe a pipeline as nodes and edges, and print that as a tree, Mermaid or DOT."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rollhouse.errors import UnknownNameError
from rollhouse.model.pipeline import Pipeline, declared_name, stores_seen_keys
from rollhouse.project.kafka_tables import VIRTUAL_COLUMNS
from rollhouse.project.schema import Schema
from rollhouse.sql.parsed import Kind
from rollhouse.sql.parser import Parser
from rollhouse.sql.secrets import hide_secrets


@dataclass(frozen=True)
class Node:
    name: str
    kind: str
    """A table's engine without `MergeTree`, `Kafka`, `view` or `dictionary`."""
    columns: dict[str, str]
    sql: str


@dataclass(frozen=True)
class Edge:
    source: str
    destination: str
    view: str
    """The materialized view that writes the destination, if any."""
    is_lookup: bool
    """The destination only looks the source up, as a join does. An insert into the source does not reach it."""


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    edges: list[Edge]

    @classmethod
    def of(cls, parser: Parser, pipeline: Pipeline, database: str, schema: Schema) -> "Graph":
        """Return the graph of `pipeline`, with names relative to `database`, and Kafka tables as `schema` has them."""
        nodes, edges = [], []
        topics = {name: schema.subscriptions[name].declared for name in schema.kafka_tables}
        for name, each in sorted(pipeline.definitions.items()):
            if stores_seen_keys(name):
                continue
            destination, source = each.destination or name, name in pipeline.views and pipeline.views[name].source
            view = declared_name(name).short(database) if each.destination else ""
            edges += [
                Edge(n.short(database), destination.short(database), view, n != source) for n in sorted(each.reads)
            ]
            if not each.destination:
                feeders = [other for other in pipeline.definitions.values() if other.destination == name]
                kind = "Kafka" if name in topics else each.engine.removesuffix("MergeTree") or each.engine
                virtual = VIRTUAL_COLUMNS if name in topics else {}
                columns = {column.name: column.type.sql for column in each.columns if column.name not in virtual}
                statements = [one.as_declared().sql for one in (topics.get(name) or each, *feeders)]
                sql = schema.hiding(hide_secrets(";\n\n".join(parser.pretty(statements))), only_secrets=True)
                nodes.append(
                    Node(name.short(database), kind if each.kind is Kind.TABLE else each.kind.value, columns, sql)
                )
        names = {node.name for node in nodes}
        return cls(nodes, [edge for edge in edges if {edge.source, edge.destination} <= names])

    def render(self, format: str) -> str:
        formats = {"tree": self._tree, "mermaid": self._mermaid, "dot": self._dot}
        if format.lower() not in formats:
            raise UnknownNameError.among("format", format, formats, "")
        return "\n".join(formats[format.lower()]())

    def _tree(self) -> Iterator[str]:
        kinds, shown = {node.name: node.kind for node in self.nodes}, set[str]()
        fed = {edge.destination for edge in self.edges if not edge.is_lookup}

        def below(name: str, indent: str) -> Iterator[str]:
            edges = [edge for edge in self.edges if edge.source == name]
            shown.add(name)
            for edge in edges:
                is_last = edge is edges[-1]
                again = edge.destination in shown or (edge.is_lookup and edge.destination in fed)
                how = " reads it" if edge.is_lookup else f" by {_label(edge)}" if _label(edge) else ""
                yield f"{indent}{'└─' if is_last else '├─'} {edge.destination} ({kinds[edge.destination]}){how}"
                yield from () if again else below(edge.destination, indent + ("   " if is_last else "│  "))

        for node in self.nodes:
            if all(edge.destination != node.name for edge in self.edges):
                yield f"{node.name} ({node.kind})"
                yield from below(node.name, "")

    def _mermaid(self) -> Iterator[str]:
        def text(words: str) -> str:
            return '"' + re.sub(r"[^\w .:]", lambda found: f"#{ord(found[0])};", words) + '"'

        ids = {node.name: f"n{n}" for n, node in enumerate(self.nodes)}
        yield "flowchart LR"
        yield from (f"    {ids[node.name]}[{text(f'{node.name}: {node.kind}')}]" for node in self.nodes)
        for edge in self.edges:
            label = f"|{text(_label(edge))}|" if _label(edge) else ""
            yield f"    {ids[edge.source]} {'-.->' if edge.is_lookup else '-->'}{label} {ids[edge.destination]}"

    def _dot(self) -> Iterator[str]:
        def text(words: str) -> str:
            return json.dumps(words, ensure_ascii=False)

        yield "digraph pipeline {\n    rankdir=LR;\n    node [shape=box];"
        yield from (f"    {text(node.name)} [label={text(node.name + chr(10) + node.kind)}];" for node in self.nodes)
        for edge in self.edges:
            style = ", style=dashed" * edge.is_lookup
            yield f"    {text(edge.source)} -> {text(edge.destination)} [label={text(_label(edge))}{style}];"
        yield "}"


def _label(edge: Edge) -> str:
    return "" if edge.view == edge.destination else edge.view
