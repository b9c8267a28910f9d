// The dead letters: a list that can be searched, and a page for each with its bytes.

import { act, confirmed } from "../actions.js";
import { get, post, save } from "../api.js";
import { h } from "../dom.js";
import { ago, count, counted } from "../format.js";
import { choose, linkTo, pageNumber } from "../link.js";
import { button, card, code, empty, facts, field, form, pager, soft, table, tableLink } from "../widgets.js";

const PAGE = 50;
const SHOWN = { text: 65536, hex: 4096 };
const FILTERS = ["source", "cause", "search"];

let listed = {};

const bytesOf = (letter) => Uint8Array.from(atob(letter.payload_base64), (char) => char.charCodeAt(0));
const textOf = (bytes) => new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);

export const deadLettersPage = {
  title: "Dead letters",
  scope: "admin",

  async load({ choices }, signal) {
    const filter = Object.fromEntries(
      FILTERS.filter((name) => choices.get(name)).map((name) => [name, choices.get(name)]),
    );
    const offset = (pageNumber(choices) - 1) * PAGE;
    const paths = ["v1/dead-letters", `v1/dead-letters/events?${new URLSearchParams({ ...filter, offset })}`];
    const [{ groups }, newest] = await Promise.all(paths.map((path) => get(path, signal)));
    // New arrivals would push another link under a resting pointer, so they wait until it leaves the list.
    const isPointedAt = matchMedia("(hover: hover)").matches && document.querySelector(".events:hover");
    if (!isPointedAt || listed.path !== paths[1] || newest.count <= listed.found.count)
      listed = { path: paths[1], found: newest };
    return { groups, found: listed.found, filter, offset };
  },

  view({ groups, found, filter, offset }, { choices }) {
    const head = h("h1", null, "Dead letters");
    if (!groups.length) return [head, card("By cause", empty("No dead letters are kept now."))];
    // Those that arrive after the person has seen the count are left alone.
    const buttons = found.count > 0 ? actions({ ...filter, until: found.newest }, found.count) : [];
    const shown = found.events.length
      ? `${count(offset + 1)} to ${count(offset + found.events.length)} of ${count(found.count)}`
      : "";
    return [
      head,
      card("By cause", groupsTable(groups)),
      card(
        ["Events", ...buttons],
        searchForm(choices),
        h("div", { class: "events" }, eventsTable(found.events)),
        pager(choices, offset + PAGE < found.count, shown),
      ),
    ];
  },
};

export const deadLetterPage = {
  title: "Dead letters",
  scope: "admin",
  isStill: true,

  async load({ subject }, signal) {
    const letter = await get(`v1/dead-letters/events/${Number.parseInt(subject) || 1}`, signal);
    return { letter, bytes: letter.payload_base64 == null ? null : bytesOf(letter) };
  },

  view({ letter, bytes }) {
    const back = () => location.replace(linkTo("dead-letters"));
    const about = [
      ["Source", tableLink(letter.source)],
      ["Time", letter.time],
      ["From", letter.origin],
      ["Cause", letter.cause],
      ["Reason", letter.reason],
    ];
    const part = (most) =>
      bytes.length > most && soft(`These are the first ${count(most)} bytes. The download has them all.`);
    const download = button("Download", () => save(new Blob([bytes]), `dead-letter-${letter.id}.bin`));
    return [
      h("h1", null, "A dead letter"),
      card(["Why it was kept aside", ...actions({ id: letter.id }, 1, back)], facts(about)),
      bytes &&
        card(
          [`Its ${counted(bytes.length, "byte")}`, download],
          code(textOf(bytes.subarray(0, SHOWN.text))),
          part(SHOWN.text),
        ),
      bytes?.length > 0 && card("In hexadecimal", code(hexDump(bytes.subarray(0, SHOWN.hex))), part(SHOWN.hex)),
    ];
  },
};

function groupsTable(groups) {
  const cause = (each) =>
    h("a", { href: linkTo("dead-letters", null, { source: each.source, cause: each.cause }) }, each.cause);
  const rows = groups.map((each) => [
    count(each.count),
    tableLink(each.source),
    cause(each),
    ago(each.latest),
    each.example,
  ]);
  return table(["#Events", "Source", "Cause", "#Latest", "The first"], rows, {
    keys: groups.map((each) => `${each.source} ${each.cause}`),
  });
}

function searchForm(choices) {
  const chip = (name) =>
    choices.get(name) &&
    button(`${choices.get(name)} ✕`, () => choose({ [name]: null }), { "aria-label": `Show every ${name}` });
  const input = h("input", { type: "search", name: "search", maxlength: 1000, value: choices.get("search") ?? "" });
  const search = (values) => choose({ search: values.get("search") || null });
  return form(
    search,
    { class: "row bottom" },
    field("Text in the reason or the bytes", input),
    h("button", null, "Search"),
    chip("source"),
    chip("cause"),
  );
}

function eventsTable(events) {
  const rows = events.map((each) => [
    h("a", { href: linkTo("dead-letters", String(each.id)) }, each.time.slice(0, 19).replace("T", " ")),
    each.source,
    each.reason,
    each.payload_base64 == null ? soft("hidden") : h("code", null, textOf(bytesOf(each))),
  ]);
  return table(["Time in UTC", "Source", "Reason", "First bytes"], rows, {
    keys: events.map((each) => each.id),
    ifNone: "No dead letter matches.",
  });
}

function actions(choice, number, after = () => {}) {
  const these = counted(number, "dead letter");
  const action = (verb, doing, consequence, outcomeOf) => {
    const start = async () => {
      if (!(await confirmed(`${verb} ${these}?`, consequence, verb))) return;
      await act(doing, async () => {
        const outcome = outcomeOf(await post(`v1/dead-letters/${verb.toLowerCase()}`, choice));
        after();
        return outcome;
      });
    };
    return button(number > 1 ? `${verb} ${count(number)}` : verb, start);
  };
  return [
    action("Retry", "Retrying", "Each is read with today's schema and settings, and stored at most once.", (report) =>
      retried(report, number),
    ),
    action("Purge", "Purging", "Their events are deleted for good, and are never counted.", ({ purged }) => [
      "soft",
      `Deleted ${counted(purged, "dead letter")}.`,
    ]),
  ];
}

function retried({ stored, rejected, duplicates, erased }, asked) {
  const untried = Math.max(0, asked - stored - rejected - duplicates - erased);
  const rest = [
    [rejected, "failed again"],
    [duplicates, "had been stored before"],
    [erased, "had an erased value"],
    [untried, "could not be read again"],
  ];
  const parts = [
    `${count(stored)} stored`,
    ...rest.filter(([number]) => number).map(([number, text]) => `${count(number)} ${text}`),
  ];
  return [rejected || untried ? "warn" : "good", `Retried: ${parts.join(", ")}.`];
}

function hexDump(bytes) {
  const hex = (number, digits) => number.toString(16).padStart(digits, "0");
  const line = (_, n) =>
    `${hex(n * 16, 4)}  ${[...bytes.subarray(n * 16, n * 16 + 16)].map((byte) => hex(byte, 2)).join(" ")}`;
  return Array.from({ length: Math.ceil(bytes.length / 16) }, line).join("\n");
}
