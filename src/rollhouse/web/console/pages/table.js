// One table: its state, columns, SQL and some rows.

import { attempt, get } from "../api.js";
import { h } from "../dom.js";
import { count, counted, size } from "../format.js";
import { may } from "../session.js";
import { card, code, empty, row, soft, table } from "../widgets.js";
import { named, verdictCell, verifyButton } from "./health.js";
import { sourcesCard, viewsCard } from "./pipeline.js";

export const tablePage = {
  title: "Pipeline",
  scope: "read",

  async load({ subject: name }, signal) {
    const path = `v1/tables/${encodeURIComponent(name)}/sample`;
    const rows = may("admin") ? attempt(get(path, signal)) : { error: "this needs a token with the scope `admin`" };
    const [status, graph, sample] = await Promise.all([get("v1/status", signal), get("v1/pipeline", signal), rows]);
    return { name, status, node: named(graph.nodes, name), sample };
  },

  view({ name, status, node, sample }) {
    if (!node) return [h("h1", null, name), empty("There is no such table.")];
    const [stored, source] = [named(status.tables, name), named(status.sources, name)];
    const views = status.views.filter((each) => each.destination === name);
    return [
      row(
        h("h1", null, name),
        soft(node.kind, stored && ` · ${counted(stored.rows, "stored row")} · ${size(stored.bytes)}`),
      ),
      stored && views.length > 0 && card(["Verification", verifyButton([name])], verdictCell(stored)),
      source && sourcesCard([source]),
      source?.partitions.length > 0 && lagCard(source.partitions),
      viewsCard(views),
      card("Sample rows", sample.error ? empty(`Not shown: ${sample.error}.`) : sampleTable(sample.value, node)),
      h(
        "div",
        { class: "pair" },
        card("Columns", table(["Name", "Type"], Object.entries(node.columns))),
        card("SQL", code(node.sql)),
      ),
    ];
  },
};

function lagCard(partitions) {
  const rows = partitions.map((each) => [each.topic, each.partition, count(each.events), count(each.seconds)]);
  return card("Lag", table(["Topic or files", "#Partition", "#Events", "#Seconds"], rows));
}

function sampleTable({ columns, rows }, node) {
  const ifNone = ["Kafka", "Null"].includes(node.kind)
    ? "It stores no rows, and passes each event on to its views."
    : undefined;
  return table(
    columns.map((title) => ({ title })),
    rows.map((cells) => cells.map((cell) => cell ?? soft("NULL"))),
    { ifNone },
  );
}
