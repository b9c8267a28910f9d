// The explorer's form. Each control changes the link.

import { post, token } from "../api.js";
import { h } from "../dom.js";
import { choose, linkTo, toggled } from "../link.js";
import { redraw } from "../screen.js";
import { button, field, form, select, soft } from "../widgets.js";
import { GRAINS, isWithinDay, OPERATORS, queryPath, RANGES, readFilter, suggestionRequest } from "./request.js";

const TOPS = [["", "All"], ...["3", "5", "10", "20", "100"].map((n) => [n, `Top ${n}, and Other`])];
const COMPARISONS = [
  ["", "Nothing"],
  ["previous", "The previous period"],
  ["year", "A year earlier"],
];
const TYPING_MS = 200;

// The filter that is being written. It is not in the link until it is added.
const draft = { owner: "", field: "", op: "=", suggestions: [], asking: new AbortController(), timer: 0 };

export function controls(datasets, dataset, chosen, zones) {
  const names = datasets.map(({ name }) => [name, name]);
  return h(
    "section",
    { class: "stack", "aria-label": "Choices" },
    select("Dataset", names, dataset.name, (name) => (location.hash = linkTo("datasets", name))),
    // An empty `measure` tells none from the default.
    boxes("Measures", dataset, Object.keys(dataset.measures), chosen.measures, (measure) => ({
      measure: measure.length ? measure : "",
    })),
    boxes("Dimensions", dataset, Object.keys(dataset.dimensions), chosen.dimensions, (dimension) => ({
      dimension,
      hide: null,
    })),
    chosen.dimensions.length > 0 && choice("Groups", "top", TOPS, chosen),
    dataset.has_time && timeControls(dataset, chosen, zones),
    filters(dataset, chosen),
  );
}

const choice = (text, name, options, chosen) =>
  select(text, options, chosen[name], (value) => choose({ [name]: value || null }));

function boxes(legend, dataset, names, checked, changesFor) {
  const box = (name) => {
    const onchange = () => choose({ ...changesFor(toggled(checked, name)), order: null });
    const input = h("input", { type: "checkbox", checked: checked.includes(name), onchange });
    return h("label", { key: name }, input, name, dataset.masked.includes(name) && soft("masked"));
  };
  return names.length > 0 && h("fieldset", null, h("legend", null, legend), names.map(box));
}

function timeControls(dataset, chosen, zones) {
  const isOffered = (grain) => !(dataset.has_dates && isWithinDay(grain));
  const grains = [...GRAINS].filter(([name]) => isOffered(name)).map(([name, { text }]) => [name, text]);
  const ranges = [...RANGES].filter(([, { grain }]) => isOffered(grain)).map(([name, { text }]) => [name, text]);
  const chooseRange = (range) => {
    const { grain } = RANGES.get(range);
    const isTooCoarse = grain && chosen.grain && !isWithinDay(chosen.grain);
    choose({ range: range || null, ...(isTooCoarse && { grain }), ...(!range && { compare: null }) });
  };
  const date = (text, name) => {
    // While a year is typed, the field passes through 0002, 0020 and 0202.
    const onchange = ({ target }) => target.value.startsWith("0") || choose({ [name]: target.value || null });
    return field(text, h("input", { type: "date", max: "9999-12-31", value: chosen[name], onchange }));
  };
  const compare = (value) =>
    choose({ compare: value || null, order: null, ...(value && !chosen.range && { range: "168" }) });
  return [
    select("Grain", [["", "None"], ...grains], chosen.grain, (grain) => choose({ grain, order: null })),
    select("Range", ranges, chosen.range, chooseRange),
    chosen.range === "dates" && [date("From", "from"), date("Before", "to")],
    select("Compare with", COMPARISONS, chosen.compare, compare),
    choice("Time zone", "timezone", [["", "The project's"], ...zones.map((zone) => [zone, zone])], chosen),
  ];
}

function filters(dataset, chosen) {
  const dimensions = Object.keys(dataset.dimensions).filter(
    (name) => !dataset.masked.includes(name) && !/^(Array|Map|Tuple)/.test(dataset.dimensions[name]),
  );
  const fields = [...dimensions, ...Object.keys(dataset.measures)];
  const owner = `${token.get()} ${dataset.name}`; // One person's suggestions are not for the next.
  if (draft.owner !== owner || !fields.includes(draft.field))
    Object.assign(draft, { owner, field: fields[0], suggestions: [] });
  const edit = (changes) => {
    Object.assign(draft, changes);
    redraw();
  };
  const suggest = (event) => dimensions.includes(draft.field) && askForSuggestions(dataset, chosen, event.target.value);
  const value = h("input", {
    name: "value",
    list: "suggestions",
    autocomplete: "off",
    onfocus: suggest,
    oninput: suggest,
  });
  const add = (values, element) => {
    choose({ filter: [...new Set([...chosen.filters, `${draft.field} ${draft.op} ${values.get("value") ?? ""}`])] });
    if (values.has("value")) element.elements.value.value = "";
  };
  const adding = form(
    add,
    { class: "stack tight" },
    select(
      "Field",
      fields.map((name) => [name, name]),
      draft.field,
      (name) => edit({ field: name, suggestions: [] }),
    ),
    select("Condition", [...OPERATORS], draft.op, (op) => edit({ op })),
    !draft.op.endsWith("null") && field("Value", value),
    h(
      "datalist",
      { id: "suggestions" },
      draft.suggestions.map((text) => h("option", { key: text, value: text })),
    ),
    h("button", null, "Add filter"),
  );
  const chips = chosen.filters.map((text) => chip(text, chosen.filters));
  const hint = chosen.filters.some((text) => readFilter(text).op === "!=") && soft("“is not” leaves out NULL too.");
  return h("fieldset", { class: "stack tight" }, h("legend", null, "Filters"), chips, hint, adding);
}

function chip(text, all) {
  const { field: name, op, value } = readFilter(text);
  const words = `${name} ${OPERATORS.get(op) ?? op} ${op.endsWith("null") ? "" : value || "(empty)"}`.trim();
  return button(`${words} ✕`, () => choose({ filter: toggled(all, text) }), {
    key: text,
    class: "chip",
    "aria-label": `Remove the filter ${words}`,
  });
}

function askForSuggestions(dataset, chosen, text) {
  clearTimeout(draft.timer);
  draft.timer = setTimeout(async () => {
    draft.asking.abort();
    const { signal } = (draft.asking = new AbortController());
    const { field: name, owner } = draft;
    // Without suggestions a value can still be typed, so a failure is not worth a message.
    const answer = await post(queryPath(dataset), suggestionRequest(dataset, chosen, name, text), signal).catch(
      () => null,
    );
    if (!answer || name !== draft.field || owner !== draft.owner) return;
    draft.suggestions = answer.rows
      .map((each) => each[name])
      .filter((each) => each != null && typeof each !== "object")
      .map(String);
    redraw();
  }, TYPING_MS);
}
