// Work that a person starts: it is confirmed, and its outcome stays in sight until it is dismissed.

import { ApiError } from "./api.js";
import { h, render } from "./dom.js";
import { sentence } from "./format.js";
import { redraw, reload } from "./screen.js";
import { button, notice, prose, row } from "./widgets.js";

const messages = new Map();

// `work` resolves to the tone and the text of its outcome, or to nothing. The same `doing` is not started twice.
export async function act(doing, work) {
  if (messages.get(doing)?.isRunning) return;
  for (const [key, message] of messages) if (!message.isRunning) messages.delete(key);
  messages.set(doing, { tone: "soft", text: `${doing}…`, isRunning: true });
  redraw();
  try {
    const [tone, text] = (await work()) ?? [];
    if (text) messages.set(doing, { tone, text });
    else messages.delete(doing);
  } catch (error) {
    const isRefused = error instanceof ApiError && error.status;
    const text = isRefused ? `${doing} failed: ${error.message}` : `${doing} got no answer, and may or may not be done`;
    messages.set(doing, { tone: "bad", text: sentence(text) });
  }
  reload();
}

export function outcomes() {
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
  const choices = row(h("button", { autofocus: true }, "Cancel"), h("button", { value: "yes", class: "primary" }, verb));
  render(dialog, h("form", { method: "dialog" }, h("h1", { id: "question" }, question), h("p", null, consequence), choices));
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}
