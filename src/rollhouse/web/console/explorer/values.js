// The values of an answer in words.

import { now } from "../api.js";
import { amount, minuteOf } from "../format.js";
import { isWithinDay } from "./request.js";

export const PREVIOUS = "_previous";

export function isNumber(dataset, column) {
  const measure = Object.hasOwn(dataset.measures, column) ? column : column.slice(0, -PREVIOUS.length);
  return Object.hasOwn(dataset.measures, measure) && /^(U?Int\d|B?Float|Decimal)/.test(dataset.measures[measure]);
}

// A text that could be taken for no value, or for the rest of the groups, gets quotes.
export function plainText(value) {
  if (value == null) return "NULL";
  if (typeof value === "object") return JSON.stringify(value);
  return ["NULL", "(empty)", "Other"].includes(value) ? `“${value}”` : String(value) || "(empty)";
}

// A bucket that has not begun has no events yet, which is not the same as zero.
export function valueIn(row, column) {
  const isYetToCome = Date.parse(row.time) > now() && !column.endsWith(PREVIOUS) && Number(row[column]) === 0;
  return isYetToCome ? null : row[column];
}

// A measure has no value where there is nothing to compute it from, as with an average of no events.
export const measureText = (dataset, column, value) =>
  value == null ? "–" : isNumber(dataset, column) ? amount(value) : plainText(value);

// Returns a function that names a bucket. Where the clocks change among `rows`, an hour needs its offset.
export function bucketNamer(grain, rows) {
  if (isWithinDay(grain)) {
    const hasChange = new Set(rows.map(({ time }) => time.slice(19))).size > 1;
    return (time) => minuteOf(time) + (hasChange ? ` ${time.slice(19)}` : "");
  }
  if (grain === "quarter") return (time) => `${time.slice(0, 4)} Q${Math.ceil(time.slice(5, 7) / 3)}`;
  return (time) => time.slice(0, { year: 4, month: 7 }[grain] ?? 10);
}

export function groupName(dimensions, row) {
  return row.other === true && !dimensions.includes("other")
    ? "Other"
    : dimensions.map((each) => plainText(row[each])).join(", ");
}
