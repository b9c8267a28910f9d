// A chart for each measure: lines over time, or else bars.

import { barChart, coloursFor, GREY, legend, lineChart } from "../chart.js";
import { h } from "../dom.js";
import { card, soft } from "../widgets.js";
import { isWithinDay } from "./request.js";
import { bucketNamer, groupName, isNumber, measureText, PREVIOUS, valueIn } from "./values.js";

export function charts(dataset, request, rows, hidden) {
  const { dimensions = [], measures, grain, top, compare } = request;
  const keyOf = (row) => (row.other && top ? "other" : JSON.stringify(dimensions.map((name) => row[name])));
  const byKey = Map.groupBy(rows, keyOf);
  const colours = coloursFor([...byKey.keys()].filter((key) => key !== "other"));
  const groups = [...byKey].map(([key, own]) => ({
    key,
    rows: own,
    name: groupName(dimensions, own[0]),
    colour: colours.get(key) ?? GREY,
  }));
  const shown = grain ? groups.filter(({ key }) => !hidden.includes(key)) : groups;
  const ranking =
    byKey.has("other") && `The ${top} largest groups by ${measures[0]} over the whole range, and the rest as Other.`;
  const earlier =
    compare &&
    `${grain ? "Dotted lines" : "Pale bars"} are ${compare === "year" ? "a year earlier" : "the previous period"}.`;
  const draw = (measure) => {
    const columns = compare ? [measure, measure + PREVIOUS] : [measure];
    const chart = grain ? lines(dataset, request, rows, shown, columns) : bars(dataset, shown, columns);
    return h("div", { key: measure }, card(measure, chart));
  };
  return [
    (ranking || earlier) && h("div", null, soft([ranking, earlier].filter(Boolean).join(" "))),
    grain && top && legend(groups, hidden),
    measures.filter((name) => isNumber(dataset, name)).map(draw),
  ];
}

const numberOf = (value) => (value == null ? null : Number(value));

function lines(dataset, { grain, fill }, rows, groups, columns) {
  const nameOf = bucketNamer(grain, rows);
  const tickOf = (time) => (isWithinDay(grain) ? [time.slice(11, 16), time.slice(0, 10)] : [nameOf(time)]);
  const times = [...new Set(rows.map((row) => row.time))].map((time) => ({
    time,
    at: Date.parse(time),
    tick: tickOf(time),
    text: nameOf(time),
  }));
  const line = (group, column, isDashed) => {
    const byTime = new Map(group.rows.map((row) => [row.time, valueIn(row, column)]));
    const values = times.map(({ time }) => byTime.get(time));
    const texts = values.map((value) => `${column}: ${measureText(dataset, column, value)}`);
    return { ...group, isDashed, values: values.map(numberOf), texts };
  };
  return lineChart(
    columns[0],
    times,
    groups.flatMap((group) => columns.map((column, n) => line(group, column, n > 0))),
    { isJoined: fill },
  );
}

function bars(dataset, groups, columns) {
  const set = (column, n) => {
    const values = groups.map((group) => group.rows[0][column]);
    const texts = values.map((value) => `${column}: ${measureText(dataset, column, value)}`);
    return { isFaint: n > 0, colours: groups.map((group) => group.colour), values: values.map(numberOf), texts };
  };
  return barChart(
    columns[0],
    groups.map((group) => group.name),
    columns.map(set),
  );
}
