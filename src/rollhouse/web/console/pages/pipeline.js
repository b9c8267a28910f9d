// The first page: what is wrong, the graph, and each source, view and table.

import { get } from "../api.js";
import { h } from "../dom.js";
import { ago, count, rate, size } from "../format.js";
import { linkTo } from "../link.js";
import { card, facts, notice, prose, soft, table, tableLink } from "../widgets.js";
import { graphCard } from "./graph.js";
import { lagOf, pauseButton, stateOf, toned, verdictCell, verifyButton } from "./health.js";

const PAUSED_SOURCE = "Its events wait where they are, and requests to it are refused, until it is resumed.";
const PAUSED_VIEW = "The tables below it fall behind. When it is resumed, it takes in the rows that it missed.";

const keysOf = (list) => list.map((each) => each.name);

export const pipelinePage = {
  title: "Pipeline",
  scope: "read",

  async load(_, signal) {
    const [status, graph, alerts] = await Promise.all(
      ["status", "pipeline", "alerts"].map((name) => get(`v1/${name}`, signal)),
    );
    return { status, graph, alerts };
  },

  view: ({ status, graph, alerts }, { choices }) => [
    summary(status),
    status.backfills.map((each) =>
      notice("soft", `Filling ${each.table}: ${count(each.done)} of ${count(each.total)} rows`),
    ),
    graphCard(graph, status, choices),
    sourcesCard(status.sources),
    tablesCard(status.tables),
    viewsCard(status.views),
    h("div", { class: "pair" }, storageCard(status), alertsCard(alerts)),
  ],
};

function summary({ ok, problem_details: problems }) {
  const list = h(
    "ul",
    null,
    problems.map((each) => h("li", { key: `${each.kind} ${each.subject}` }, prose(each.text))),
  );
  return ok
    ? notice("good all-clear", h("strong", null, "All is well."))
    : notice("warn", h("strong", null, "Needs attention"), list);
}

export function sourcesCard(sources) {
  const rows = sources.map((each) => [
    tableLink(each.name),
    each.reads ?? soft("what is sent to it"),
    [toned(stateOf(each)), each.error && h("div", null, soft(prose(each.error)))],
    rate(each.rate),
    lagOf(each),
    ago(each.last_commit),
    each.dead_letters
      ? h("a", { href: linkTo("dead-letters", null, { source: each.name }) }, count(each.dead_letters))
      : "0",
    pauseButton(each, PAUSED_SOURCE),
  ]);
  const columns = ["Source", "Reads", "State", "#Events/s", "#Lag", "#Last commit", "#Dead letters", "#"];
  return card("Sources", table(columns, rows, { keys: keysOf(sources), ifNone: "No table takes events." }));
}

export function viewsCard(views) {
  const rows = views.map((each) => [
    each.name,
    tableLink(each.destination),
    toned(stateOf(each)),
    each.error,
    pauseButton(each, PAUSED_VIEW),
  ]);
  return (
    views.length > 0 &&
    card("Views", table(["View", "Writes to", "State", "Last error", "#"], rows, { keys: keysOf(views) }))
  );
}

function tablesCard(tables) {
  const rows = tables.map((each) => [
    tableLink(each.name),
    verdictCell(each),
    count(each.rows),
    size(each.bytes),
    count(each.parts),
    count(each.expired_rows),
    ago(each.newest),
  ]);
  const columns = ["Table", "Verification", "#Stored rows", "#Size", "#Parts", "#Expired", "#Newest time"];
  return card(
    ["Tables", verifyButton([])],
    table(columns, rows, { keys: keysOf(tables), ifNone: "No table stores rows." }),
  );
}

function storageCard({ last_backup: backup, disks }) {
  const room = (disk) =>
    h("span", { class: disk.is_low && "bad" }, `${size(disk.free_bytes)} free of ${size(disk.total_bytes)}`);
  const never = soft(prose("none yet; `rollhouse backup` makes one"));
  return card(
    "Backups and disks",
    facts([["Last backup", backup ? ago(backup) : never], ...disks.map((each) => [`Disk ${each.name}`, room(each)])]),
  );
}

function alertsCard({ has_webhook: hasWebhook, alerts }) {
  const delivery = ({ phase, told }) =>
    phase === "pending" ? "waits to see if it lasts" : `${phase}, ${told === phase ? "sent" : "not yet sent"}`;
  const rows = alerts.map((each) => [
    each.kind.replaceAll("_", " "),
    each.subject,
    ago(each.since * 1000),
    delivery(each),
  ]);
  const ifNone = hasWebhook
    ? "The webhook has no problem to be told of."
    : "Nobody is told of problems. Set `webhook` under `[alerts]`.";
  return card("Alerts", table(["Problem", "Of", "#Began", "Webhook"], rows, { ifNone }));
}
