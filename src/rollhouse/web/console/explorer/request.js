// Turns the choices in the link into requests for a dataset.

import { MOST_LINES } from "../chart.js";
import { pageNumber } from "../link.js";

export const PAGE = 100;
const CHARTED_GROUPS = 8;
const MOST_BARS = 25;

// A preset is so many of a unit, the last of which is the present one. `grain` is one that shows it well.
export const RANGES = new Map([
  ["", { text: "All time" }],
  ["1", { text: "Last hour", count: 60, unit: "m", grain: "minute" }],
  ["24", { text: "Last 24 hours", count: 24, unit: "h", grain: "hour" }],
  ["today", { text: "Today", count: 1, unit: "d" }],
  ["168", { text: "Last 7 days", count: 7, unit: "d" }],
  ["720", { text: "Last 30 days", count: 30, unit: "d" }],
  ["month", { text: "This month", count: 1, unit: "mo" }],
  ["year", { text: "Last 12 months", count: 12, unit: "mo" }],
  ["dates", { text: "Between dates" }],
]);

// From the finest on. `unit` is how a relative time spells it, and `next` leads into the bucket after the present one.
export const GRAINS = new Map([
  ["minute", { text: "Minute", unit: "m", next: "1m" }],
  ["5m", { text: "5 minutes", unit: "5m", next: "5m" }],
  ["15m", { text: "15 minutes", unit: "15m", next: "15m" }],
  ["hour", { text: "Hour", unit: "h", next: "1h" }],
  ["6h", { text: "6 hours", unit: "6h", next: "7h" }], // One has seven when the clocks go back.
  ["day", { text: "Day", unit: "d", next: "1d" }],
  ["week", { text: "Week", unit: "w", next: "1w" }],
  ["month", { text: "Month", unit: "mo", next: "1mo" }],
  ["quarter", { text: "Quarter", unit: "q", next: "1q" }],
  ["year", { text: "Year", unit: "y", next: "1y" }],
]);

export const OPERATORS = new Map([
  ["=", "is"],
  ["!=", "is not"],
  ["contains", "contains"],
  ["starts_with", "starts with"],
  [">", "is above"],
  [">=", "is at least"],
  ["<", "is below"],
  ["<=", "is at most"],
  ["null", "is NULL"],
  ["not_null", "is not NULL"],
]);

const coarseness = (unit) => [...GRAINS.values()].findIndex((each) => each.unit === unit);
export const isWithinDay = (grain) => GRAINS.has(grain) && coarseness(GRAINS.get(grain).unit) < coarseness("d");

// Returns each choice, with its default where the link has none.
export function readChoices(dataset, choices) {
  const timed = (name, fallback = "") => (dataset.has_time ? (choices.get(name) ?? fallback) : "");
  const dimensions = choices.getAll("dimension");
  return {
    measures: choices.has("measure")
      ? choices.getAll("measure").filter(Boolean)
      : Object.keys(dataset.measures).slice(0, 1),
    dimensions,
    grain: timed("grain", "day"),
    ...Object.fromEntries(["range", "from", "to", "timezone", "compare"].map((name) => [name, timed(name)])),
    filters: choices.getAll("filter"),
    order: choices.get("order") ?? "",
    top: dimensions.length && /^[1-9]\d{0,2}$/.test(choices.get("top")) ? choices.get("top") : "",
    page: pageNumber(choices),
  };
}

// In the link, a filter is its field, its operator and its value, with a space after each of the first two.
export function readFilter(text) {
  const [field, op = "=", ...value] = text.split(" ");
  return { field, op, value: value.join(" ") };
}

// The request for all rows.
export function wholeRequest(chosen) {
  const { measures, dimensions, grain, timezone, compare, order, top } = chosen;
  const ranking = top && { top: Number(top), other: true };
  return withoutBlanks({
    measures,
    dimensions,
    grain,
    ...span(chosen),
    timezone,
    compare,
    filters: filtersOf(chosen),
    order,
    ...ranking,
  });
}

export const pageRequest = (chosen) => ({ ...wholeRequest(chosen), limit: PAGE, offset: (chosen.page - 1) * PAGE });

// The request for the top groups and the rest. Empty buckets are filled, unless a filter on a measure may have removed some.
export function chartRequest(dataset, chosen) {
  const request = wholeRequest({ ...chosen, order: "", top: "" });
  const top = Math.min(Number(chosen.top) || CHARTED_GROUPS, chosen.grain ? MOST_LINES : MOST_BARS);
  const fill = Boolean(chosen.grain) && !request.filters?.some((each) => Object.hasOwn(dataset.measures, each.field));
  return { ...request, ...(chosen.dimensions.length > 0 && { top, other: true }), fill };
}

// The request for the commonest values of a dimension that contain `text`.
export function suggestionRequest(dataset, chosen, dimension, text) {
  const measure = chosen.measures[0] ?? Object.keys(dataset.measures)[0];
  const filters = text ? [{ field: dimension, op: "contains", value: text }] : [];
  return withoutBlanks({
    measures: [measure],
    dimensions: [dimension],
    ...span(chosen),
    timezone: chosen.timezone,
    filters,
    order: `-${measure}`,
    limit: 30,
  });
}

// Returns the grain to whose edges a preset is widened, unless its own edges are the grain's already.
export function widening({ range, grain }) {
  const [preset, bucket] = [RANGES.get(range), GRAINS.get(grain)];
  if (!preset?.unit || !bucket) return null;
  return coarseness(bucket.unit) > coarseness(preset.unit) || (grain === "week" && preset.unit === "mo")
    ? bucket
    : null;
}

// A preset starts and ends on the edge of a bucket, so that rollups can answer it after the raw rows have expired.
function span(chosen) {
  if (chosen.range === "dates") return { from: chosen.from, to: chosen.to };
  const { count, unit } = RANGES.get(chosen.range) ?? {};
  if (!unit) return {};
  const edge = widening(chosen) ?? { unit, next: `1${unit}` };
  return {
    from: `now${count > 1 ? `-${count - 1}${unit}` : ""}/${unit}/${edge.unit}`,
    to: `now+${edge.next}/${edge.unit}`,
  };
}

// Several "is" on one field mean any of them.
function filtersOf({ filters }) {
  const { equal = [], others = [] } = Object.groupBy(filters.map(readFilter), (each) =>
    each.op === "=" ? "equal" : "others",
  );
  const anyOf = ([field, same]) =>
    same.length > 1 ? { field, op: "in", value: same.map((each) => each.value) } : same[0];
  const spelled = (each) =>
    each.op.endsWith("null") ? { field: each.field, op: each.op === "null" ? "=" : "!=", value: null } : each;
  return [...[...Map.groupBy(equal, (each) => each.field)].map(anyOf), ...others.map(spelled)];
}

const withoutBlanks = (request) =>
  Object.fromEntries(Object.entries(request).filter(([, value]) => value?.length !== 0));

export const queryPath = (dataset) => `v1/datasets/${encodeURIComponent(dataset.name)}/query`;
