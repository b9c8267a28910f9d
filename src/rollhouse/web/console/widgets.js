// The parts that pages are made of.

import { h } from "./dom.js";
import { sentence } from "./format.js";
import { choose, linkTo, pageNumber } from "./link.js";

export const soft = (...children) => h("span", { class: "soft" }, ...children);
export const row = (...children) => h("div", { class: "row" }, ...children);
export const empty = (text) => h("p", { class: "empty" }, prose(text));
export const tableLink = (name) => h("a", { href: linkTo("tables", name) }, name);
export const code = (text) => h("div", { class: "scroll", tabindex: 0 }, h("pre", null, text));

// Shows the words between backticks as code.
export const prose = (text) => text.split("`").map((part, n) => (n % 2 ? h("code", null, part) : part));

export const notice = (tone, ...children) =>
  h("div", { class: `notice ${tone}`, role: tone === "bad" ? "alert" : "status" }, ...children);
export const failure = (message) => notice("bad", prose(sentence(message)));

// `title` is a text, or a list of a text and the controls that go beside it.
export function card(title, ...children) {
  const [text, ...controls] = [title].flat();
  return h(
    "section",
    { "aria-label": text },
    h("div", { class: "row title" }, h("h2", null, text), controls),
    ...children,
  );
}

// One that cannot be used now keeps the focus, which `disabled` would take from it.
export function button(text, onclick, { isOff, ...props } = {}) {
  return h(
    "button",
    { type: "button", "aria-disabled": isOff && "true", onclick: isOff ? null : onclick, ...props },
    text,
  );
}

export const field = (text, control) => h("label", { class: "field" }, h("span", null, text), control);

// `options` has pairs of a value and its text.
export function select(text, options, chosen, onchoose) {
  const known = options.some(([value]) => value === chosen) ? options : [...options, [chosen, chosen]];
  const props = { "aria-label": text, value: chosen, onchange: (event) => onchoose(event.target.value) };
  return field(
    text,
    h(
      "select",
      props,
      known.map(([value, label]) => h("option", { key: value, value }, label)),
    ),
  );
}

export function form(onsubmit, props, ...children) {
  const submit = (event) => {
    event.preventDefault();
    onsubmit(new FormData(event.target), event.target);
  };
  return h("form", { ...props, onsubmit: submit }, ...children);
}

// A column is its title, which starts with # for numbers, or `{ title, isNumber, sort }`.
// `keys` tell the rows apart, so that a row stays the same element when others come and go.
export function table(columns, rows, { ifNone = "There are no rows.", keys = [] } = {}) {
  if (!rows.length) return empty(ifNone);
  const described = columns.map((each) =>
    typeof each === "string" ? { title: each.replace(/^#/, ""), isNumber: each.startsWith("#") } : each,
  );
  const kind = (n) => described[n].isNumber && "number";
  const head = described.map((each, n) =>
    h("th", { class: kind(n), scope: "col", "aria-sort": each.sort }, each.title),
  );
  const body = rows.map((cells, r) =>
    h(
      "tr",
      { key: keys[r] },
      cells.map((cell, n) => h("td", { class: kind(n) }, cell)),
    ),
  );
  const whole = h("table", null, h("thead", null, h("tr", null, head)), h("tbody", null, body));
  return h("div", { class: "scroll", tabindex: 0 }, whole);
}

export function facts(pairs) {
  return h(
    "dl",
    null,
    pairs.map(([name, value]) => value && [h("dt", null, name), h("dd", null, value)]),
  );
}

export function pager(choices, hasMore, text) {
  const page = pageNumber(choices);
  return row(
    button("Previous", () => choose({ page: page > 2 ? page - 1 : null }), { isOff: page === 1 }),
    button("Next", () => choose({ page: page + 1 }), { isOff: !hasMore }),
    soft(text),
  );
}
