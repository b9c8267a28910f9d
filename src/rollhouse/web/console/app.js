// Chooses the page by the URL, and keeps it up to date. A page gives its element and a function that refreshes it.

import { datasetsPage } from "./datasets.js";
import { card, h, notice, prose, show } from "./parts.js";
import { lettersPage, pipelinePage, tablePage } from "./pipeline.js";

const REFRESH_MS = 2000;
const main = document.querySelector("main");
const signOut = document.querySelector("#sign-out");
let visit = 0;

async function open(event) {
  const mine = ++visit;
  const [path, query] = location.hash.slice(2).split("?");
  const [name, subject] = path.split("/").map((part) => new URLSearchParams(`p=${part}`).get("p"));
  const make = { tables: tablePage, datasets: datasetsPage, "dead-letters": lettersPage }[name] ?? pipelinePage;
  for (const link of document.querySelectorAll("nav a")) {
    const isCurrent = link.dataset.page === (make === tablePage || make === pipelinePage ? "pipeline" : name);
    isCurrent ? link.setAttribute("aria-current", "page") : link.removeAttribute("aria-current");
  }
  signOut.hidden = !sessionStorage.getItem("token");
  document.title = subject ? `${subject} · Rollhouse` : "Rollhouse";
  const page = make(subject, new URLSearchParams(query));
  const trouble = h("div", { hidden: "" });
  main.replaceChildren(trouble, page.element);
  if (event) main.focus();
  while (mine === visit) {
    try {
      if (!document.hidden) await page.refresh();
      trouble.hidden = true;
    } catch (error) {
      if (mine !== visit) return;
      if (error.status === 401) return askForToken(sessionStorage.getItem("token") && error.message);
      show(trouble, notice("bad", error.message));
      trouble.hidden = false;
    }
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  }
}

function askForToken(complaint) {
  const input = h("input", { type: "password", required: "", autocomplete: "off", pattern: "\\s*[\\w.\\-]+\\s*" });
  const submit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", input.value.trim());
    open(event);
  };
  const form = h(
    "form",
    { onsubmit: submit },
    complaint && notice("bad", complaint),
    h("label", { class: "field" }, "Token", input),
    h("p", { class: "soft" }, prose("`rollhouse token --scope admin` prints one. It is kept until this tab is closed.")),
    h("button", null, "Sign in"),
  );
  main.replaceChildren(h("div", { class: "sign-in" }, card("This warehouse needs a token", form)));
  input.focus();
}

function setTheme(theme) {
  if (theme) document.documentElement.dataset.theme = theme;
}

document.querySelector("#theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  localStorage.setItem("theme", (localStorage.getItem("theme") ?? system) === "dark" ? "light" : "dark");
  setTheme(localStorage.getItem("theme"));
});
signOut.addEventListener("click", (event) => {
  sessionStorage.removeItem("token");
  open(event);
});
addEventListener("hashchange", open);
setTheme(localStorage.getItem("theme"));
open();
