// How sources, views and tables are doing, in words, and the buttons that act on them.

import { act, confirmed } from "../actions.js";
import { post } from "../api.js";
import { h } from "../dom.js";
import { ago, count, counted, duration, rate } from "../format.js";
import { may } from "../session.js";
import { button, soft } from "../widgets.js";

const TONES = { on: "good", paused: "warn", silent: "warn", failing: "bad" };

export const named = (list, name) => list.find((each) => each.name === name);
export const toned = ({ tone, word }) => h("span", { class: tone }, word);

export function stateOf(each) {
  const word = each.is_silent && each.state === "on" ? "silent" : each.state;
  return { tone: TONES[word], word };
}

export const flowOf = (source) => `${rate(source.rate)}/s${source.lag == null ? "" : `, lag ${count(source.lag)}`}`;

export function lagOf({ lag, lag_seconds: seconds }) {
  return lag == null ? "" : counted(lag, "event") + (lag && seconds != null ? `, ${duration(seconds)}` : "");
}

// The worst that is known of a table, and why.
export function verdictOf(table) {
  const { verification, compared, stale, behind, gaps } = table;
  if (verification === "differing") return { tone: "bad", word: "differing", why: comparison(table) };
  if (stale) return { tone: "bad", word: "stale", why: stale };
  if (behind) return { tone: "warn", word: "behind", why: behind };
  if (gaps.length) return { tone: "warn", word: "has gaps", why: gaps.join("; ") };
  if (!verification) return { tone: "soft", word: "not verified" };
  const why = comparison(table);
  if (verification !== "exact" || !compared) return { tone: "soft", word: verification, why };
  if (compared.is_whole) return { tone: "good", word: "exact", why };
  return compared.keys
    ? { tone: "good", word: "exact in part", why }
    : { tone: "soft", word: "nothing to compare", why };
}

export function verdictCell(table) {
  const verdict = verdictOf(table);
  return [toned(verdict), verdict.why && h("div", null, soft(verdict.why))];
}

function comparison({ compared, verification, verified }) {
  if (!compared) return `${ago(verified)}; what was compared is not recorded`;
  const keys = `${compared.is_whole && compared.keys > 1 ? "all " : ""}${counted(compared.keys, "key")}`;
  const what = verification === "not checkable" ? "" : `${keys} against ${compared.compared_with.join(", ")}, `;
  return [what + ago(verified), ...compared.notes].join("; ");
}

export function verifyButton(tables) {
  const verify = async () => {
    const verdicts = (await post("v1/verify", { tables })).tables;
    const groups = [...Map.groupBy(verdicts, (each) => each.status)];
    const listed = (members) =>
      members.length > 5 ? counted(members.length, "table") : members.map((each) => each.table).join(", ");
    const summary =
      groups
        .map(
          ([word, members]) => `${listed(members)}: ${word === "exact" ? "no difference in the keys compared" : word}`,
        )
        .join("; ") || "no view feeds a table";
    return [verdicts.some((each) => each.status === "differing") ? "bad" : "soft", `Verified. ${summary}.`];
  };
  return may("admin") && button(tables.length ? "Verify" : "Verify all", () => act("Verifying", verify));
}

// `consequence` says what a pause does to it.
export function pauseButton({ name, state }, consequence) {
  const [verb, doing, done] = state === "paused" ? ["Resume", "Resuming", "on"] : ["Pause", "Pausing", "paused"];
  const turn = async () => {
    if (verb === "Pause" && !(await confirmed(`Pause ${name}?`, consequence, verb))) return;
    await act(`${doing} ${name}`, () =>
      post(`v1/${verb.toLowerCase()}`, { name }).then(() => ["soft", `${name} is ${done}.`]),
    );
  };
  return may("admin") && button(verb, turn, { "aria-label": `${verb} ${name}` });
}
