// Lets any part ask for the page to be drawn or loaded again, without knowing the application.

const LONGEST_PRESS_MS = 2000;
const CLICK_MS = 50;
let handlers;
let heldUntil = 0;
let timer;

export function attach(given) {
  handlers = given;
  // Nothing moves under a finger or a mouse button, or its click would land elsewhere.
  addEventListener("pointerdown", () => (heldUntil = Date.now() + LONGEST_PRESS_MS), true);
  for (const type of ["pointerup", "pointercancel", "change"]) addEventListener(type, release, true);
}

export function redraw() {
  clearTimeout(timer);
  if (Date.now() < heldUntil) timer = setTimeout(redraw, heldUntil - Date.now());
  else handlers.draw();
}

export const reload = () => handlers.load();

function release() {
  heldUntil = Math.min(heldUntil, Date.now() + CLICK_MS);
  clearTimeout(timer);
  timer = setTimeout(redraw, CLICK_MS);
}
