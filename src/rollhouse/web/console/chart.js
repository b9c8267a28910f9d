// Charts, drawn by Plotly. Their axes of time, tooltips and legends are written here: Plotly knows no time zones, gives
// a single bucket an axis in microseconds, and has a legend that no keyboard reaches.

import { h } from "./dom.js";
import { choose, toggled } from "./link.js";

const COLOURS = [
  "#14a89a",
  "#e08a1e",
  "#5b8def",
  "#d95f8e",
  "#8f74e0",
  "#6aa84f",
  "#c0563a",
  "#2bb3d9",
  "#b5a12a",
  "#a9745b",
];
export const GREY = "#8793a3";
export const MOST_LINES = COLOURS.length;
const PIXELS_PER_TICK = 110;
const MOST_MARKERS = 60;

const drawn = new Map();
let library;
let colours = new Map();

// Returns a colour for each key. A key keeps its colour while others come and go.
export function coloursFor(keys) {
  colours = new Map([...colours].filter(([key]) => keys.includes(key)));
  for (const key of keys.filter((each) => !colours.has(each))) {
    const taken = [...colours.values()];
    colours.set(key, COLOURS.find((each) => !taken.includes(each)) ?? COLOURS[taken.length % COLOURS.length]);
  }
  return colours;
}

// `lines` have a key, a name and a colour. The keys of those that are hidden are in the link.
export function legend(lines, hidden) {
  const item = ({ key, name, colour }) =>
    h(
      "button",
      {
        key,
        type: "button",
        "aria-pressed": String(!hidden.includes(key)),
        onclick: () => choose({ hide: toggled(hidden, key) }),
      },
      h("i", { style: `background:${colour}` }),
      name,
    );
  return h("div", { class: "row legend", role: "group", "aria-label": "Lines to show" }, lines.map(item));
}

// Each of `times` has `at`, the lines of its `tick` and its `text`. A line has a value, or null, and a text for each.
export function lineChart(label, times, lines, { isJoined = true } = {}) {
  const traces = lines.map(({ name, colour, isDashed, values, texts }) => ({
    x: times.map((each) => each.at),
    y: values,
    hovertext: texts.map((text, n) => tooltip(name, times[n].text, text)),
    mode: isJoined ? "lines+markers" : "markers",
    line: { color: colour, width: isDashed ? 1.5 : 2, dash: isDashed ? "dot" : "solid" },
    marker: { color: colour, symbol: isDashed ? "circle-open" : "circle", size: markerSizes(values, isJoined) },
    cliponaxis: false,
  }));
  const margin = (times.at(-1).at - times[0].at) / 40 || 1;
  return chart(label, traces, (width) => {
    const stride = Math.ceil(times.length / Math.max(2, Math.floor(width / PIXELS_PER_TICK)));
    const ticks = times.filter((_, n) => n % stride === 0);
    const xaxis = {
      type: "linear",
      range: [times[0].at - margin, times.at(-1).at + margin],
      tickvals: ticks.map((each) => each.at),
      ticktext: ticks.map((each) => each.tick.join("<br>")),
      tickangle: 0,
      showgrid: false,
      zeroline: false,
    };
    return { height: 240, xaxis, yaxis: NUMBERS };
  });
}

// Each of `sets` has a value, a text and a colour for each of `names`.
export function barChart(label, names, sets) {
  const places = names.map((_, n) => n);
  const traces = sets.map(({ name, colours: color, isFaint, values, texts }) => ({
    type: "bar",
    orientation: "h",
    x: values,
    y: places,
    hovertext: texts.map((text, n) => tooltip(names[n], name, text)),
    marker: { color, opacity: isFaint ? 0.4 : 1 },
  }));
  return chart(label, traces, (width) => {
    const longest = Math.floor(width / 18);
    const ticktext = names.map((name) => escaped(name.length > longest ? `${name.slice(0, longest - 1)}…` : name));
    const yaxis = { tickvals: places, ticktext, autorange: "reversed", showgrid: false, zeroline: false };
    return {
      height: 50 + names.length * (14 + 14 * sets.length),
      xaxis: { ...NUMBERS, nticks: Math.floor(width / PIXELS_PER_TICK), tickangle: 0 },
      yaxis,
    };
  });
}

const NUMBERS = { rangemode: "tozero", exponentformat: "none", separatethousands: true, nticks: 6 };

// Plotly reads a few tags in its texts.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll("%{", "%&#123;");
const tooltip = (...lines) => lines.filter(Boolean).map(escaped).join("<br>");

// On a long line, only a point with a gap on both sides needs a marker to be seen.
function markerSizes(values, isJoined) {
  const isAlone = (n) => values[n - 1] == null && values[n + 1] == null;
  return values.map((_, n) => (!isJoined || values.length <= MOST_MARKERS || isAlone(n) ? 6 : 0));
}

function chart(label, traces, layoutFor) {
  async function draw(element) {
    const { height, xaxis, yaxis } = layoutFor(element.clientWidth);
    const axis = {
      gridcolor: "#8884",
      zerolinecolor: "#8888",
      automargin: true,
      fixedrange: true,
      ticks: "outside",
      tickcolor: "#0000",
    };
    const layout = {
      width: element.clientWidth,
      height,
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, ...yaxis },
      margin: { t: 10, r: 36, b: 24, l: 48 },
      font: { color: getComputedStyle(element).color, family: "system-ui, sans-serif" },
      paper_bgcolor: "#0000",
      plot_bgcolor: "#0000",
      showlegend: false,
      hovermode: "closest",
      hoverdistance: 60,
    };
    const figure = JSON.stringify({ data: traces.map((each) => ({ ...each, hoverinfo: "text" })), layout });
    if (drawn.get(element) === figure) return; // Drawing it again would close its tooltip.
    drawn.set(element, figure);
    element.style.height = `${height}px`;
    if (!(await loadLibrary())) return drawn.delete(element);
    for (const gone of [...drawn.keys()].filter((each) => !each.isConnected)) {
      drawn.delete(gone);
      Plotly.purge(gone);
    }
    if (drawn.get(element) === figure)
      Plotly.react(element, { ...JSON.parse(figure), config: { displayModeBar: false } });
  }
  return h("div", { class: "chart", role: "img", "aria-label": `A chart of ${label}`, draw });
}

// Resolves to whether it is there. It is large, so only a page with a chart fetches it.
function loadLibrary() {
  library ??= new Promise((resolve) => {
    const script = Object.assign(document.createElement("script"), { src: "console/plotly.js" });
    script.onload = () => resolve(true);
    script.onerror = () => {
      library = null;
      script.remove();
      resolve(false);
    };
    document.head.append(script);
  });
  return library;
}
