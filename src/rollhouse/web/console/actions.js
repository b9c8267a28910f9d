// Work that a person starts: it is confirmed, and its outcome stays in sight until it is dismissed.

import { ApiError, token } from "./api.js";
import { h, render } from "./dom.js";
import { sentence } from "./format.js";
import { redraw, reload } from "./screen.js";
import { button, notice, prose, row } from "./widgets.js";

let messages = new Map();
let owner = token.get();

// `work` resolves to the tone and the text of its outcome, or to nothing. The same `doing` is not started twice.
export async function act(doing, work) {
  const own = messages;
  if (own.get(doing)?.isRunning) return;
  for (const [key, message] of own) if (!message.isRunning) own.delete(key);
  own.set(doing, { tone: "soft", text: `${doing}…`, isRunning: true });
  redraw();
  try {
    const [tone, text] = (await work()) ?? [];
    if (text) own.set(doing, { tone, text });
    else own.delete(doing);
  } catch (error) {
    const isRefused = error instanceof ApiError && error.status;
    const text = isRefused ? `${doing} failed: ${error.message}` : `${doing} got no answer, and may or may not be done`;
    own.set(doing, { tone: "bad", text: sentence(text) });
  }
  reload();
}

export function outcomes() {
  if (owner !== token.get()) [owner, messages] = [token.get(), new Map()];
  const dismiss = (key) => () => {
    messages.delete(key);
    redraw();
  };
  return [...messages].map(([key, { tone, text, isRunning }]) =>
    h("div", { key }, notice(tone, row(h("span", null, prose(text)), !isRunning && button("Dismiss", dismiss(key))))),
  );
}

export function confirmed(question, consequence, verb) {
  const dialog = document.querySelector("dialog");
  const choices = row(
    h("button", { autofocus: true }, "Cancel"),
    h("button", { value: "yes", class: "primary" }, verb),
  );
  render(
    dialog,
    h("form", { method: "dialog" }, h("h1", { id: "question" }, question), h("p", null, consequence), choices),
  );
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}
