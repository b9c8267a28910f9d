// The pages about the pipeline: its graph, one table, and the dead letters.

import { ago, api, card, count, empty, h, notice, prose, show, size, table, tableLink } from "./parts.js";

const BOX = { width: 196, height: 76, across: 48, down: 18 };
const TONES = {
  on: "good", paused: "warn", silent: "warn", failing: "bad", exact: "good", differing: "bad", stale: "bad",
};

const tone = (word, text = word) => h("span", { class: TONES[word] ?? "soft" }, text);
const verdict = (each) => {
  if (each.stale && each.verification !== "differing") return tone("stale");
  return each.verification ? tone(each.verification, `${each.verification}, ${ago(each.verified)}`) : tone("not verified");
};
const stateOf = (source) => (source.is_silent && source.state === "on" ? "silent" : source.state);
const rowsOf = (each) => `${count(each.rows)} ${each.rows === 1 ? "row" : "rows"}`;
const lag = (source) => (source.lag == null ? "" : `${count(source.lag)} events, ${count(source.lag_seconds ?? 0)} s`);

export function pipelinePage() {
  const element = h("div", { class: "stack" });
  async function refresh() {
    const [status, graph] = await Promise.all([api("v1/status"), api("v1/pipeline")]);
    const problems = h("ul", null, status.problems.map((text) => h("li", null, prose(text))));
    const sources = status.sources.map((each) => [
      tableLink(each.name), each.kind, tone(stateOf(each)), count(each.rate), lag(each), ago(each.last_commit),
      each.dead_letters ? h("a", { href: "#/dead-letters" }, count(each.dead_letters)) : "0",
    ]);
    const tables = status.tables.map((each) => [
      tableLink(each.name), count(each.rows), size(each.bytes), count(each.parts), count(each.expired_rows),
      ago(each.newest), verdict(each),
    ]);
    const failing = status.views.filter((each) => each.error).map((each) => [each.name, tone(each.state), each.error]);
    show(
      element,
      status.ok ? notice("good", h("strong", null, "All is well.")) : notice("warn", h("strong", null, "Needs attention"), problems),
      status.backfills.map((each) => notice("soft", `Filling ${each.table}: ${count(each.done)} of ${count(each.total)} rows`)),
      card("Pipeline", graph.nodes.length ? drawing(graph, status) : empty("Nothing is deployed yet. Run `rollhouse apply`.")),
      card("Sources", table(["Source", "Kind", "State", "#Events/s", "#Lag", "#Last commit", "#Dead letters"], sources)),
      failing.length > 0 && card("Errors in views", table(["View", "State", "Last error"], failing)),
      card("Tables", table(["Table", "#Rows", "#Size", "#Parts", "#Expired", "#Newest event or bucket", "Verification"], tables)),
    );
  }
  return { element, refresh };
}

// Lays the graph out. A node goes one column to the right of its furthest input, and each leaf gets a row of its own.
// An edge that skips a column gets a lane of its own too, or it would seem to start at a node that it passes.
function layOut({ nodes, edges }) {
  const inputs = (name) => edges.filter((edge) => edge.destination === name).map((edge) => edge.source);
  const columns = new Map();
  const column = (name) => {
    if (!columns.has(name)) columns.set(name, 0).set(name, Math.max(-1, ...inputs(name).map(column)) + 1);
    return columns.get(name);
  };
  const found = new Map();
  let rows = 0;
  const place = (name) => {
    found.set(name, null);
    const next = edges.filter((edge) => edge.source === name && column(edge.destination) === column(name) + 1);
    const below = next.flatMap((edge) => (found.has(edge.destination) ? [] : [place(edge.destination)]));
    const row = below.length ? (below[0] + below.at(-1)) / 2 : rows++;
    for (const edge of edges.filter((each) => each.source === name && !next.includes(each))) {
      found.set(edge, { x: 0, y: rows * (BOX.height + BOX.down) });
      rows += 0.2;
    }
    found.set(name, { x: column(name) * (BOX.width + BOX.across), y: row * (BOX.height + BOX.down) });
    return row;
  };
  const feeds = (name) => edges.some((edge) => edge.source === name && !edge.is_lookup);
  const order = nodes.map((node) => node.name).sort((a, b) => column(a) - column(b) || feeds(b) - feeds(a));
  for (const name of order) if (!found.has(name)) place(name);
  return found;
}

function drawing(graph, status) {
  const at = layOut(graph);
  const named = (list, name) => list.find((each) => each.name === name);
  const flows = (name) =>
    named(status.sources, name)?.rate > 0 ||
    graph.edges.some((edge) => edge.destination === name && !edge.is_lookup && isOn(edge) && flows(edge.source));
  const isOn = (edge) => named(status.views, edge.view)?.state !== "paused";
  const lines = graph.edges.map((edge) => {
    const [a, b] = [at.get(edge.source), at.get(edge.destination)];
    const [x1, y1, x2, y2] = [a.x + BOX.width, a.y + BOX.height / 2, b.x, b.y + BOX.height / 2];
    const bend = (x, from, to) => `H${x}C${x + 24} ${from} ${x + 16} ${to} ${x + BOX.across - 2} ${to}`;
    const lane = at.get(edge)?.y ?? y1;
    const kind = edge.is_lookup ? "lookup" : !isOn(edge) ? "paused" : flows(edge.source) && "flowing";
    const curve = `M${x1} ${y1}${at.has(edge) ? bend(x1, y1, lane) : ""}${bend(x2 - BOX.across, lane, y2)}`;
    return h("path", { class: kind, d: `${curve}m-6 -4l6 4l-6 4` });
  });
  const boxes = graph.nodes.map((node) => {
    const [source, stored] = [named(status.sources, node.name), named(status.tables, node.name)];
    const { x, y } = at.get(node.name);
    const flow = source && `${count(source.rate)}/s${source.lag == null ? "" : `, lag ${count(source.lag)}`}`;
    return h(
      "a",
      { class: "node", href: tableLink(node.name).href, style: `left:${x}px;top:${y}px;width:${BOX.width}px;height:${BOX.height}px` },
      h("strong", { title: node.name }, node.name),
      h("span", { class: "soft" }, stored ? `${node.kind} · ${rowsOf(stored)}` : node.kind),
      source ? tone(stateOf(source), stateOf(source) === "on" ? flow : stateOf(source)) : stored && verdict(stored),
    );
  });
  const width = Math.max(...[...at.values()].map((each) => each.x)) + BOX.width;
  const height = Math.max(...[...at.values()].map((each) => each.y)) + BOX.height;
  const canvas = h("svg", { width, height, "aria-hidden": "true" }, lines);
  return h("div", { class: "scroll" }, h("div", { class: "graph", style: `width:${width}px;height:${height}px` }, canvas, boxes));
}

export function tablePage(name) {
  const element = h("div", { class: "stack" });
  let rows;
  async function refresh() {
    const [status, graph] = await Promise.all([api("v1/status"), api("v1/pipeline")]);
    const node = graph.nodes.find((each) => each.name === name);
    if (!node) return show(element, h("h1", null, name), empty("There is no such table."));
    rows ??= await api(`v1/tables/${encodeURIComponent(name)}/sample`).catch((error) => ({ error: error.message }));
    const stored = status.tables.find((each) => each.name === name);
    const partitions = status.sources.find((each) => each.name === name)?.partitions ?? [];
    const lags = partitions.map((each) => [`${each.topic}[${each.partition}]`, count(each.events), count(each.seconds)]);
    const sample = () =>
      table(rows.columns, rows.rows.map((row) => row.map((value) => value ?? tone("NULL"))), stored ? undefined : "It stores no rows.");
    show(
      element,
      h("div", null, h("h1", null, name), h("span", { class: "soft" }, node.kind, stored && ` · ${rowsOf(stored)} · ${size(stored.bytes)} · `), stored && verdict(stored)),
      h(
        "div",
        { class: "halves" },
        card("Columns", table(["Name", "Type"], Object.entries(node.columns))),
        card("SQL", h("div", { class: "scroll", tabindex: 0 }, h("pre", null, node.sql))),
      ),
      lags.length > 0 && card("Partitions", table(["Partition", "#Lag, events", "#Lag, seconds"], lags)),
      card("Sample rows", rows.error ? empty(`Not shown: ${rows.error}.`) : sample()),
    );
  }
  return { element, refresh };
}

export function deadLettersPage() {
  const element = h("div", { class: "stack" });
  async function refresh() {
    const { groups } = await api("v1/dead-letters");
    const rows = groups.map((each) => [count(each.count), tableLink(each.source), each.cause, ago(each.latest), each.example]);
    const advice = "After a fix, `rollhouse dead-letters retry` stores each once; `purge` deletes them.";
    show(
      element,
      h("h1", null, "Dead letters"),
      card("By reason", table(["#Events", "Source", "Cause", "#Latest", "The first"], rows, "There are none. Every event has been stored.")),
      rows.length > 0 && h("span", { class: "soft" }, prose(advice)),
    );
  }
  return { element, refresh };
}
