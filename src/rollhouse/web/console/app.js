// Chooses the page by the link, keeps its data current, and says when that fails.
//
// A page has `load(place, signal)`, which fetches its data, and `view(data, place)`, which describes it. It names the
// `scope` that it needs. Unless it `isStill`, it is loaded again and again.

import { outcomes } from "./actions.js";
import { ApiError, now, token } from "./api.js";
import { h, render } from "./dom.js";
import { explorerPage } from "./explorer/page.js";
import { ago, sentence } from "./format.js";
import { currentPlace, linkTo, LOOKS } from "./link.js";
import { activityPage } from "./pages/activity.js";
import { deadLetterPage, deadLettersPage } from "./pages/dead-letters.js";
import { pipelinePage } from "./pages/pipeline.js";
import { sqlPage } from "./pages/sql.js";
import { tablePage } from "./pages/table.js";
import { attach, redraw } from "./screen.js";
import { keepInTouch, may, session, signInForm, signOut } from "./session.js";
import { button, empty, failure, notice, prose, soft } from "./widgets.js";

const PAUSE_MS = { least: 2000, most: 30000 };
const OVERDUE_MS = 8000;
const PAGES = {
  "": pipelinePage,
  activity: activityPage,
  "dead-letters": deadLettersPage,
  datasets: explorerPage,
  sql: sqlPage,
};

// `loaded` has the last data, with the page and the question that it is for, and its time.
const state = { loaded: null, error: null, askedAt: null, question: null, loading: new AbortController() };

const isOpen = (page) => may(page.scope) && (page === explorerPage || !session.access.is_limited);
const questionOf = (place) =>
  linkTo(place.page, place.subject, Object.fromEntries(LOOKS.map((name) => [name, null])), place.choices);

function pageAt({ page, subject }) {
  if (page === "tables" && subject) return tablePage;
  if (page === "dead-letters" && subject) return deadLetterPage;
  return Object.hasOwn(PAGES, page) ? PAGES[page] : pipelinePage;
}

async function load() {
  state.loading.abort();
  const { signal } = (state.loading = new AbortController());
  const place = currentPlace();
  const [page, question] = [pageAt(place), questionOf(place)];
  const isElsewhere = state.loaded?.page !== page || (state.loaded.subject !== place.subject && page !== explorerPage);
  if (isElsewhere || !session.access) state.loaded = null;
  Object.assign(state, { error: null, askedAt: null, question });
  if (session.access && !isOpen(page) && (page === pipelinePage || session.access.is_limited)) {
    const landing = ["datasets", "sql"].find((name) => isOpen(PAGES[name]));
    if (landing) return location.replace(linkTo(landing));
  }
  redraw();
  while (session.access && isOpen(page) && !signal.aborted) {
    const started = now();
    if (!document.hidden || !state.loaded) await loadOnce(page, place, question, signal);
    if (page.isStill) break;
    // A slow page leaves the warehouse most of its time.
    const pause = Math.min(PAUSE_MS.most, Math.max(PAUSE_MS.least, 3 * (now() - started)));
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}

async function loadOnce(page, place, question, signal) {
  const isFirst = !state.loaded;
  state.askedAt = now();
  try {
    const data = await page.load(place, signal);
    if (signal.aborted) return;
    Object.assign(state, { loaded: { page, subject: place.subject, question, data, at: now() }, error: null });
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return signOut(error.message);
    if (!(error instanceof ApiError)) reportError(error);
    state.error = error instanceof ApiError ? error : new ApiError(500, "this page could not be loaded");
  }
  state.askedAt = null;
  redraw();
  if (isFirst) scrollTo(0, history.state?.scrolled ?? 0); // The browser would try while the page is still empty.
}

// Returns why the figures on the page may no longer be true, if there is a reason.
function trouble(page) {
  const age = state.loaded ? ` What you see is from ${ago(state.loaded.at)}.` : "";
  if (session.isLost || state.error?.status === 0)
    return `Contact with Rollhouse is lost. This page keeps trying.${age}`;
  if (state.loaded && state.error) return sentence(state.error.message) + age;
  const isOverdue = state.askedAt && now() - state.askedAt > OVERDUE_MS && !page.isStill;
  return state.loaded && isOverdue ? `Rollhouse is slow to answer.${age}` : null;
}

function content(page, place) {
  if (session.refusal !== null) return signInForm();
  if (session.access && !isOpen(page)) {
    return failure(
      session.access.is_limited && may(page.scope)
        ? "this token is limited to some rows"
        : `this page needs a token with the scope \`${page.scope}\``,
    );
  }
  if (state.loaded?.page === page)
    return h("div", { key: page.title, class: "stack" }, page.view(state.loaded.data, place));
  return state.error?.status ? failure(state.error.message) : !session.isLost && empty("Loading…");
}

function header(page) {
  const links = Object.entries(PAGES).map(
    ([name, each]) =>
      session.access &&
      isOpen(each) &&
      h("a", { href: linkTo(name), "aria-current": each.title === page.title && "page" }, each.title),
  );
  return h(
    "header",
    null,
    h("a", { class: "brand", href: "#/" }, h("img", { src: "console/icon.svg", alt: "" }), "Rollhouse"),
    h("nav", { "aria-label": "Pages" }, links),
    h("span", { class: "age" }, state.loaded && soft(`Updated ${ago(state.loaded.at)}`)),
    token.get() && button("Sign out", () => signOut()),
    button("Light or dark", switchTheme),
  );
}

function draw() {
  const place = currentPlace();
  const page = pageAt(place);
  const warning = trouble(page);
  const isBehind = state.loaded && (state.loaded.question !== questionOf(place) || (page.isStill && state.askedAt));
  const isLoading = Boolean(isBehind && !warning);
  const focused = document.activeElement;
  document.title = [place.subject, page.title, "Rollhouse"].filter(Boolean).join(" · ");
  render(
    document.querySelector("#app"),
    header(page),
    h("main", { tabindex: -1, class: warning && "outdated", "aria-busy": String(isLoading) }, content(page, place)),
    h(
      "aside",
      { "aria-label": "Messages" },
      outcomes(),
      isLoading && notice("soft", "Loading…"),
      warning && notice("bad", prose(warning)),
    ),
  );
  if (!focused.isConnected)
    (document.querySelector("[name=token]") ?? document.querySelector("main")).focus({ preventScroll: true });
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  localStorage.setItem("theme", (localStorage.getItem("theme") ?? system) === "dark" ? "light" : "dark");
  document.documentElement.dataset.theme = localStorage.getItem("theme");
  redraw();
}

addEventListener("hashchange", () => {
  const place = currentPlace();
  if (questionOf(place) === state.question) return redraw();
  if (pageAt(place) !== state.loaded?.page) document.querySelector("main").focus({ preventScroll: true });
  return load();
});
addEventListener("scrollend", () => state.loaded && history.replaceState({ scrolled: scrollY }, ""));
history.scrollRestoration = "manual";
document.addEventListener("visibilitychange", () => document.hidden || pageAt(currentPlace()).isStill || load());
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
attach({ draw, load });
setInterval(redraw, 1000);
redraw();
keepInTouch();
