// Each source's rate, lag, commit time and dead letters over the last day.

import { get, now } from "../api.js";
import { coloursFor, legend, lineChart } from "../chart.js";
import { h } from "../dom.js";
import { amount, duration } from "../format.js";
import { choose } from "../link.js";
import { card, empty, row, select, soft } from "../widgets.js";

const SPANS = [
  ["1", "Last hour"],
  ["6", "Last 6 hours"],
  ["24", "Last 24 hours"],
];
const milliseconds = (seconds) => seconds && seconds * 1000;
const CHARTS = {
  "Events a second": (point) => point.rate,
  "Dead letters kept": (point) => point.dead_letters,
  "Lag in events": (point) => point.lag,
  "Lag in seconds": (point) => point.lag_seconds,
  "Mean commit time in ms": (point) => milliseconds(point.commit_seconds),
  "Slowest commit in ms": (point) => milliseconds(point.slowest_commit_seconds),
};

const hoursOf = (choices) => (SPANS.find(([hours]) => hours === choices.get("hours")) ?? SPANS.at(-1))[0];

export const activityPage = {
  title: "Activity",
  scope: "read",

  async load({ choices }, signal) {
    const history = await get(`v1/history?seconds=${hoursOf(choices) * 3600}`, signal);
    return { ...history, until: now() / 1000 };
  },

  view({ step_seconds: step, sources, until }, { choices }) {
    const [names, hidden] = [Object.keys(sources), choices.getAll("hide")];
    const head = row(
      h("h1", null, "Activity"),
      select("Range", SPANS, hoursOf(choices), (hours) => choose({ hours })),
    );
    if (!names.length)
      return [head, empty("Nothing is noted yet. The first figures come a few seconds after `run` starts.")];
    const colours = coloursFor(names);
    const lines = names.map((name) => ({ key: name, name, colour: colours.get(name) }));
    const times = timesOf(Object.values(sources).flat(), step, until);
    const chart = ([title, valueOf]) => {
      const drawn = lines
        .filter(({ key }) => !hidden.includes(key))
        .map((line) => withValues(line, sources[line.key], times, valueOf));
      const hasValues = drawn.some(({ values }) => values.some((value) => value != null));
      return card(
        title,
        hasValues ? lineChart(title.toLowerCase(), times, drawn) : empty("No source has this figure in this range."),
      );
    };
    return [
      head,
      legend(lines, hidden),
      h("div", { class: "pair" }, Object.entries(CHARTS).map(chart)),
      soft(
        `A point stands for ${duration(step)}, on your own clock. A gap is a time without this figure, as while Rollhouse was stopped.`,
      ),
    ];
  },
};

// Every step from the first point until the last one that has ended.
function timesOf(points, step, until) {
  const starts = [...new Set(points.map((each) => each.start))];
  const [first, last] = [Math.min(...starts), Math.max(until - 2 * step, ...starts)];
  return Array.from({ length: Math.floor((last - first) / step) + 1 }, (_, n) => {
    const at = first + n * step;
    const [day, clock] = new Date(at * 1000).toLocaleString("sv").split(" "); // Swedish writes times as ISO 8601 does.
    const shown = step % 60 ? clock : clock.slice(0, 5);
    return { at, tick: [shown], text: `${day} ${shown}` };
  });
}

function withValues(line, points, times, valueOf) {
  const byStart = new Map(points.map((point) => [point.start, valueOf(point)]));
  const values = times.map(({ at }) => byStart.get(at) ?? null);
  return { ...line, values, texts: values.map((value) => (value == null ? "" : amount(value))) };
}
