// The values of an answer in words.

import { amount, minuteOf } from "../format.js";
import { isWithinDay } from "./request.js";

export const PREVIOUS = "_previous";

export function isNumber(dataset, column) {
  const measure = Object.hasOwn(dataset.measures, column) ? column : column.slice(0, -PREVIOUS.length);
  return Object.hasOwn(dataset.measures, measure) && /^(U?Int\d|B?Float|Decimal)/.test(dataset.measures[measure]);
}

export const plainText = (value) => (value == null ? "NULL" : typeof value === "object" ? JSON.stringify(value) : String(value) || "(empty)");

// A measure has no value where there is nothing to compute it from, as with an average of no events.
export const measureText = (dataset, column, value) => (value == null ? "–" : isNumber(dataset, column) ? amount(value) : plainText(value));

// Returns a function that names a bucket. Where the clocks change among `rows`, an hour needs its offset.
export function bucketNamer(grain, rows) {
  if (isWithinDay(grain)) {
    const hasChange = new Set(rows.map(({ time }) => time.slice(19))).size > 1;
    return (time) => minuteOf(time) + (hasChange ? ` ${time.slice(19)}` : "");
  }
  if (grain === "quarter") return (time) => `${time.slice(0, 4)} Q${Math.ceil(time.slice(5, 7) / 3)}`;
  return (time) => time.slice(0, { year: 4, month: 7 }[grain] ?? 10);
}

// A group that is really called Other gets quotes, to tell it from the rest.
export function groupName(dimensions, row) {
  const name = dimensions.map((each) => plainText(row[each])).join(", ");
  return row.other === true && !dimensions.includes("other") ? "Other" : name === "Other" ? "“Other”" : name;
}
