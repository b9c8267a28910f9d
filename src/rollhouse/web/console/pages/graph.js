// The pipeline as a drawing, in which each table links to its page.

import { h } from "../dom.js";
import { counted } from "../format.js";
import { choose, linkTo } from "../link.js";
import { button, card, empty, soft } from "../widgets.js";
import { layOut } from "./graph-layout.js";
import { flowOf, named, stateOf, toned, verdictOf } from "./health.js";

const BOX = { leastWidth: 170, padding: 32, height: 76, across: 48, down: 18 };
const ZOOM = { least: 0.1, readable: 0.7, most: 2, step: 1.25 };
const CARD_PADDING = 36;
const VISIBLE_HEIGHT = 630;
const LINES = {
  flowing: "events flow",
  idle: "no events in the last minute",
  paused: "paused view",
  lookup: "only looked up",
};
const TONES = { good: "well", warn: "behind, paused or silent", bad: "wrong or failing", soft: "not known" };
const ruler = document.createElement("canvas").getContext("2d");

export function graphCard(graph, status, choices) {
  if (!graph.nodes.length) return card("Pipeline", empty("Nothing is deployed yet. Run `rollhouse apply`."));
  const { boxes, lanes, width, height } = measured(graph);
  const main = document.querySelector("main");
  const room = main.clientWidth - 2 * Number.parseFloat(getComputedStyle(main).paddingLeft) - CARD_PADDING;
  const fitting = Math.min(1, room / width);
  const bounded = (value) => Math.min(ZOOM.most, Math.max(ZOOM.least, value));
  const zoom = bounded(Number(choices.get("zoom")) || Math.max(ZOOM.readable, fitting));
  const zoomTo = (value) => () => choose({ zoom: Math.floor(bounded(value) * 100) / 100 });
  const controls = [
    button("−", zoomTo(zoom / ZOOM.step), { "aria-label": "Zoom out" }),
    button("+", zoomTo(zoom * ZOOM.step), { "aria-label": "Zoom in" }),
    button("Fit", zoomTo(Math.min(fitting, VISIBLE_HEIGHT / height))),
  ];
  const kindOf = lineKinds(graph, status);
  const lines = graph.edges.map((edge) =>
    h("path", { class: kindOf(edge), d: curve(edge, boxes, lanes) }, h("title", null, edge.view)),
  );
  const drawing = h(
    "div",
    { style: `width:${width}px;height:${height}px;transform:scale(${zoom})` },
    h("svg", { width, height, "aria-hidden": "true" }, lines),
    graph.nodes.map((node) => box(node, boxes.get(node.name), status)),
  );
  const sized = h("div", { class: "graph", style: `width:${width * zoom}px;height:${height * zoom}px` }, drawing);
  return card(["Pipeline", ...controls], h("div", { class: "scroll" }, sized), legend());
}

// A column is as wide as its longest name.
function measured(graph) {
  const { places, rows } = layOut(graph);
  const widths = [];
  for (const { name, kind } of graph.nodes) {
    const texts = [textWidth(name, "bold 14px"), textWidth(`${kind} · 999,999 rows`, "12.5px")];
    const { column } = places.get(name);
    widths[column] = Math.max(widths[column] ?? BOX.leastWidth, ...texts.map((each) => each + BOX.padding));
  }
  const left = (column) => widths.slice(0, column).reduce((sum, width) => sum + width + BOX.across, 0);
  const y = ({ row }) => row * (BOX.height + BOX.down);
  const boxOf = (at) => ({ x: left(at.column), y: y(at), width: widths[at.column] });
  return {
    boxes: new Map(graph.nodes.map(({ name }) => [name, boxOf(places.get(name))])),
    lanes: new Map(graph.edges.filter((edge) => places.has(edge)).map((edge) => [edge, y(places.get(edge))])),
    width: left(widths.length) - BOX.across,
    height: y({ row: rows }),
  };
}

function textWidth(text, font) {
  ruler.font = `${font} system-ui, sans-serif`;
  return Math.ceil(ruler.measureText(text).width);
}

function lineKinds(graph, status) {
  const isPaused = (edge) => named(status.views, edge.view)?.state === "paused";
  const flowing = new Set(
    status.sources.filter((each) => each.rate > 0 && each.state === "on").map((each) => each.name),
  );
  for (const name of flowing) {
    for (const edge of graph.edges)
      if (edge.source === name && !edge.is_lookup && !isPaused(edge)) flowing.add(edge.destination);
  }
  return (edge) =>
    edge.is_lookup ? "lookup" : isPaused(edge) ? "paused" : flowing.has(edge.source) ? "flowing" : "idle";
}

function curve(edge, boxes, lanes) {
  const [a, b] = [boxes.get(edge.source), boxes.get(edge.destination)];
  const [x1, y1, x2, y2] = [a.x + a.width, a.y + BOX.height / 2, b.x, b.y + BOX.height / 2];
  const bend = (x, from, to) => `H${x}C${x + 24} ${from} ${x + 16} ${to} ${x + BOX.across - 2} ${to}`;
  const lane = lanes.get(edge) ?? y1;
  return `M${x1} ${y1}${lanes.has(edge) ? bend(x1, y1, lane) : ""}${bend(x2 - BOX.across, lane, y2)}m-6 -4l6 4l-6 4`;
}

function box({ name, kind }, { x, y, width }, status) {
  const [source, stored] = [named(status.sources, name), named(status.tables, name)];
  const rows =
    stored &&
    (stored.rows < 1e6
      ? counted(stored.rows, "row")
      : `${stored.rows.toLocaleString("en", { notation: "compact" })} rows`);
  const health = healthOf(source, stored);
  return h(
    "a",
    {
      key: name,
      class: "node",
      href: linkTo("tables", name),
      title: health?.why,
      style: `left:${x}px;top:${y}px;width:${width}px;height:${BOX.height}px`,
    },
    h("strong", null, name),
    soft(kind, rows && ` · ${rows}`),
    health && toned(health),
  );
}

// A table that is a source too shows its flow, unless something is wrong with it.
function healthOf(source, stored) {
  const [state, verdict] = [source && stateOf(source), stored && verdictOf(stored)];
  if (state && state.word !== "on") return state;
  return !state || ["warn", "bad"].includes(verdict?.tone) ? verdict : { tone: "good", word: flowOf(source) };
}

function legend() {
  const line = (kind) =>
    h("svg", { width: 28, height: 8, "aria-hidden": "true" }, h("path", { class: kind, d: "M1 4H27" }));
  const items = [
    ...Object.entries(LINES).map(([kind, text]) => [line(kind), text]),
    ...Object.entries(TONES).map(([tone, text]) => [h("i", { class: tone }), text]),
  ];
  return h(
    "ul",
    { class: "row key", "aria-label": "Legend" },
    items.map((item) => h("li", null, item)),
  );
}
