// Who the person is, and whether Rollhouse can be reached. Both are asked for every few seconds, whatever the page does.

import { get, setClock, token } from "./api.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";
import { redraw, reload } from "./screen.js";
import { card, field, form, notice, prose } from "./widgets.js";

const ASK_EVERY_MS = 2000;
const PATIENCE_MS = 3000;

// `access` has the token's scopes. `refusal` is set while a token is needed, and is empty if none has been tried.
export const session = { access: null, refusal: null, isLost: false };

export const may = (scope) => session.access.scopes.includes(scope);

export async function keepInTouch() {
  for (;;) {
    if (!document.hidden && session.refusal === null) await ask();
    await new Promise((resolve) => setTimeout(resolve, ASK_EVERY_MS));
  }
}

export function signOut(reason = "") {
  token.forget();
  Object.assign(session, { access: null, refusal: reason, isLost: false });
  reload();
}

export function signInForm() {
  const input = h("input", { type: "password", name: "token", required: true, autocomplete: "off", autofocus: true });
  const help = "`rollhouse token --scope admin` prints one. It is kept until this tab is closed.";
  const parts = [
    field("Token", input),
    h("p", { class: "soft" }, prose(help)),
    h("button", { class: "primary" }, "Sign in"),
  ];
  const reason = session.refusal && notice("bad", sentence(session.refusal));
  return h(
    "div",
    { class: "sign-in" },
    card("This warehouse needs a token", form(signIn, { class: "stack" }, reason, parts)),
  );
}

function signIn(values) {
  const pasted = values
    .get("token")
    .replace(/["'\s]/g, "")
    .replace(/^(authorization:)?(bearer)?/i, "");
  if (!/^[\w-]+\.[\w-]+\.[\w-]+$/.test(pasted))
    return signOut("that is not a whole token, which has three parts with dots between them");
  token.set(pasted);
  return ask();
}

async function ask() {
  const [sent, wasAway] = [token.get(), session.isLost || !session.access];
  try {
    const access = await get("v1/access", AbortSignal.timeout(PATIENCE_MS));
    if (sent !== token.get()) return;
    setClock(access.time);
    Object.assign(session, { access, refusal: null, isLost: false });
    if (wasAway) reload();
  } catch (error) {
    if (sent !== token.get()) return;
    if (error.status === 401) signOut(sent ? error.message : "");
    else session.isLost = true;
  }
  redraw();
}
