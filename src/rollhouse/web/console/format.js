// Numbers and times in words.

import { now } from "./api.js";

const grouped = (value, options) => new Intl.NumberFormat("en", options).format(value);

export const count = (number) => (number == null ? "" : grouped(number, { maximumFractionDigits: 0 }));
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const rate = (number) => (number >= 10 ? count(number) : grouped(number, { maximumSignificantDigits: 2 }));
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1).replace(/\.$/, "")}.`;

// A Decimal, or a very large integer, comes as text and keeps each digit. A float is rounded.
export function amount(value) {
  if (typeof value === "string") {
    const [whole, fraction] = value.split(".");
    return /^-?\d+$/.test(whole) ? whole.replace(/\B(?=(\d{3})+$)/g, ",") + (fraction ? `.${fraction}` : "") : value;
  }
  return grouped(value, Math.abs(value) >= 10 ? { maximumFractionDigits: 2 } : { maximumSignificantDigits: 4 });
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const [length, unit] = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ].find(([n]) => seconds >= 2 * n) ?? [1, "s"];
  return `${Math.max(0, Math.floor(seconds / length))} ${unit}`;
}

// Takes a time in ISO 8601, or in milliseconds.
export function ago(time) {
  if (!time) return "";
  const seconds = (now() - new Date(time)) / 1000;
  return seconds < -60 ? `in ${duration(-seconds)}` : `${duration(seconds)} ago`;
}

// The day and the minute of a time in ISO 8601, in the zone that it is written in.
export const minuteOf = (time) => time.slice(0, 16).replace("T", " ");
