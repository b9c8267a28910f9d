// The explorer for datasets.

import { attempt, get, post } from "../api.js";
import { h } from "../dom.js";
import { card, empty, failure, notice, soft } from "../widgets.js";
import { expiryNotice, requestCard, rowsCard, tablesCard } from "./answer.js";
import { charts } from "./charts.js";
import { controls } from "./controls.js";
import { chartRequest, pageRequest, queryPath, readChoices, wholeRequest, widening } from "./request.js";

let zones;

const datasetAt = (datasets, name) => (name ? datasets.find((each) => each.name === name) : datasets[0]);

export const explorerPage = {
  title: "Datasets",
  scope: "read",

  async load({ subject, choices }, signal) {
    zones ??= await get("console/zones.json", signal);
    const listed = await get("v1/datasets", signal);
    const dataset = datasetAt(listed.datasets, subject);
    if (dataset) return { ...listed, asked: await ask(dataset, readChoices(dataset, choices), signal) };
    const isExplained = !subject || Object.hasOwn(listed.mistakes, subject);
    return {
      ...listed,
      whyNot: !isExplained && (await attempt(get(`v1/datasets/${encodeURIComponent(subject)}`, signal))).error,
    };
  },

  // The form follows the link at once. The answer is the one that was last loaded, with the choices that it is for.
  view({ datasets, mistakes, asked, whyNot }, { subject, choices }) {
    const dataset = datasetAt(datasets, subject);
    const problems = Object.entries(mistakes).map(([name, found]) => mistakesNotice(name, found));
    if (!dataset) {
      const none =
        !subject &&
        !problems.length &&
        card("Datasets", empty("There is no dataset that you can ask. They are declared in the folder `datasets`."));
      return [
        problems,
        whyNot && failure(whyNot),
        none,
        datasets.length > 0 && h("a", { href: "#/datasets" }, "Go to the other datasets"),
      ];
    }
    const form = controls(datasets, dataset, readChoices(dataset, choices), zones);
    return [
      problems,
      h("div", { class: "explorer" }, form, h("div", { class: "stack answer" }, asked && answer(asked, choices))),
    ];
  },
};

async function ask(dataset, chosen, signal) {
  if (!chosen.measures.length) return { dataset, chosen };
  const forChart = (chosen.grain || chosen.dimensions.length > 0) && chartRequest(dataset, chosen);
  const requests = [{ ...pageRequest(chosen), explain: true }, forChart];
  const [page, chart] = await Promise.all(
    requests.map((each) => each && attempt(post(queryPath(dataset), each, signal))),
  );
  return { dataset, chosen, page, chart, forChart };
}

function answer({ dataset, chosen, page, chart, forChart }, choices) {
  if (!page) return notice("soft", "Choose a measure.");
  if (page.error) return failure(page.error);
  const [request, wider] = [wholeRequest(chosen), widening(chosen)];
  const hasEvents = page.value.rows.length > 0 || chosen.page > 1;
  return [
    expiryNotice(dataset, request, page.value),
    wider && h("div", null, soft(`The range is widened to the edges of its buckets (${wider.text.toLowerCase()}).`)),
    hasEvents && chart?.error && notice("warn", `There is no chart: ${chart.error}.`),
    hasEvents && chart?.value?.rows.length > 0 && charts(dataset, forChart, chart.value.rows, choices.getAll("hide")),
    hasEvents
      ? rowsCard(dataset, chosen, page.value, choices)
      : card(
          "Rows",
          empty(request.filters ? "No events match the filters in this range." : "There are no events in this range."),
        ),
    tablesCard(page.value),
    requestCard(dataset, request),
  ];
}

function mistakesNotice(name, problems) {
  const items = problems.map(({ file, line, message }) =>
    h("li", null, h("code", null, `${file}:${line}`), ` ${message}`),
  );
  return h(
    "div",
    { key: name },
    notice("bad", h("strong", null, `The dataset ${name} has a mistake`), h("ul", null, items)),
  );
}
