// Runs a query, and shows which rollups answered it.

import { attempt, post } from "../api.js";
import { h } from "../dom.js";
import { count, counted } from "../format.js";
import { choose } from "../link.js";
import { reload } from "../screen.js";
import { card, code, failure, field, form, notice, row, soft, table, tableLink } from "../widgets.js";

export const sqlPage = {
  title: "SQL",
  scope: "sql",
  isStill: true,

  load: ({ choices }, signal) =>
    choices.get("query") ? attempt(post("v1/sql", { query: choices.get("query") }, signal)) : {},

  view: ({ value, error }, { choices }) => [
    h("h1", null, "SQL"),
    h("section", null, editor(choices.get("query") ?? "")),
    h("div", { class: "stack answer" }, error && failure(error), value && answer(value)),
  ],
};

function editor(query) {
  const run = (values) => (values.get("query") === query ? reload() : choose({ query: values.get("query") }));
  const onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form.requestSubmit();
  };
  const input = h("textarea", {
    name: "query",
    "aria-label": "Query",
    rows: 7,
    required: true,
    spellcheck: "false",
    value: query,
    onkeydown,
  });
  const hint = soft("or Ctrl+Enter. It can only read. Rollups answer where they give the same result.");
  return form(run, { class: "stack" }, field("Query", input), row(h("button", { class: "primary" }, "Run"), hint));
}

function answer({ columns, types, rows, truncated, seconds, rollups, explanation }) {
  const isNumber = (type) => /^(\w+\()*(U?Int\d|B?Float|Decimal)/.test(type) && !/Array|Map|Tuple/.test(type);
  const headers = columns.map((title, n) => ({ title, isNumber: isNumber(types[n]) }));
  const names = rollups.map((name, n) => [n > 0 && ", ", tableLink(name)]);
  const took = `in ${count(seconds * 1000)} ms.`;
  return [
    rollups.length ? notice("good", "Answered from ", names, ` ${took}`) : notice("soft", `Run as written, ${took}`),
    truncated && notice("warn", `Only the first ${counted(rows.length, "row")} are shown.`),
    card("Rows", table(headers, rows)),
    card("Which tables answered, and why", code(explanation)),
  ];
}
