// An answer's rows, where they came from, and the request that gives them.

import { act } from "../actions.js";
import { postFor, save, token } from "../api.js";
import { h } from "../dom.js";
import { count, minuteOf } from "../format.js";
import { choose } from "../link.js";
import { button, card, code, notice, pager, soft, table } from "../widgets.js";
import { PAGE, queryPath, wholeRequest } from "./request.js";
import { bucketNamer, groupName, isNumber, measureText, plainText, valueIn } from "./values.js";

export function rowsCard(dataset, chosen, answer, choices) {
  const columns = answer.columns.filter((name) => !(name === "other" && chosen.top));
  const nameOf = chosen.grain && bucketNamer(chosen.grain, answer.rows);
  const cell = (row, column) => {
    if (column === "time" && nameOf) return nameOf(row.time);
    if (!chosen.dimensions.includes(column)) return measureText(dataset, column, valueIn(row, column));
    return chosen.top ? groupName([column], row) : plainText(row[column]);
  };
  const rows = answer.rows.map((row) => columns.map((column) => cell(row, column)));
  const keys = answer.rows.map((row) =>
    JSON.stringify([row.time, row.other, ...chosen.dimensions.map((name) => row[name])]),
  );
  const first = (chosen.page - 1) * PAGE;
  const download = async () =>
    save(await postFor(`${queryPath(dataset)}?format=csv`, wholeRequest(chosen)), `${dataset.name}.csv`);
  return card(
    ["Rows", button("Download CSV", () => act("Downloading", download))],
    table(
      columns.map((name) => header(dataset, name, chosen.order)),
      rows,
      { keys, ifNone: "There are no rows on this page." },
    ),
    (answer.truncated || first > 0) &&
      pager(choices, answer.truncated, rows.length ? `Rows ${count(first + 1)} to ${count(first + rows.length)}` : ""),
  );
}

// A click sorts by the column, a second one the other way, and a third as at first. Numbers start with the largest.
function header(dataset, name, order) {
  const orders = isNumber(dataset, name) ? [`-${name}`, name] : [name, `-${name}`];
  const sort = orders.includes(order) && (order === name ? "ascending" : "descending");
  const title = dataset.masked.includes(name)
    ? name
    : button(name, () => choose({ order: orders[orders.indexOf(order) + 1] }), { class: "sort" });
  return { title, sort, isNumber: isNumber(dataset, name) };
}

// A request without a start is answered from as far back as some table has every event.
export function expiryNotice(dataset, request, { read }) {
  const isOneWindow = !request.grain && request.measures.every((name) => dataset.windowed.includes(name));
  if (request.from || isOneWindow || !read.length || read.some((each) => !each.from)) return null;
  const start = read.map((each) => each.from).toSorted((a, b) => Date.parse(a) - Date.parse(b))[0];
  return notice("soft", `This counts from ${minuteOf(start)} on. Any earlier events have expired, or were not kept.`);
}

export function tablesCard({ read, explain }) {
  const span = ({ from, to }) =>
    [from && `from ${minuteOf(from)}`, to && `before ${minuteOf(to)}`].filter(Boolean).join(", ") || "all of it";
  const use = (name, why) => {
    const spans = read.filter((each) => each.table === name).map(span);
    return spans.length ? h("span", { class: "good" }, `answered ${spans.join(", and ")}`) : soft(why);
  };
  return card(
    "Which tables answered",
    table(
      ["Table", "Use"],
      Object.entries(explain.tables).map(([name, why]) => [name, use(name, why)]),
    ),
  );
}

export function requestCard(dataset, request) {
  const quoted = (words) => `'${words.replaceAll("'", "'\\''")}'`;
  const login = token.get() ? ' -H "Authorization: Bearer $TOKEN"' : "";
  const command = `curl ${quoted(new URL(queryPath(dataset), location).href)}${login} -d ${quoted(JSON.stringify(request))}`;
  const copy = ({ target }) => {
    getSelection().selectAllChildren(target.closest("section").querySelector("pre"));
    navigator.clipboard?.writeText(command).catch(() => {}); // It is selected, to be copied by hand.
  };
  return card(["Request", button("Copy", copy)], code(command));
}
