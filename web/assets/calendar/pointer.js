// What a click or a drag does on the grid. On a touch screen only taps count, because a swipe must scroll the grid.

import { open } from "./form.js";
import { days, draw, find, freeze, grid, local, place } from "./grid.js";
import { announce, button, element, explainRefusal, mayChange, part, say, send, slotOf, startingAt, written } from "./reservations.js";
import { clock, MINUTE, thisMinute } from "./times.js";

/**
 * @typedef {import("./reservations.js").Reservation} Reservation
 * @typedef {import("./reservations.js").Slot} Slot
 */

/** A press that moves less than this far is a click. */
const LEAST_DRAG_PIXELS = 4;

const refusal = part("refusal");
/** The reservation whose move was refused, as it was then. @type {Reservation | null} */
let unmoved = null;
/** Whether the latest press became a drag, whose closing click must do nothing. */
let hasDragged = false;

const stepMs = () => (days() === 1 ? 15 : 60) * MINUTE;
const lanes = () => [...grid.querySelectorAll("div")].filter((one) => one.matches(".lane"));
const pressed = (/** @type {Element} */ target) => find(target.closest("button")?.dataset.id);

/**
 * Returns the lane that a pointer is in, and how many steps of time it is from the first midnight.
 * @param {MouseEvent} event
 */
function locate({ clientX, clientY }) {
  const all = lanes();
  const { left, width } = all[0].getBoundingClientRect();
  const row = Math.max(0, all.findLastIndex((lane) => lane.getBoundingClientRect().top <= clientY));
  return { row, steps: (Math.min(1, Math.max(0, (clientX - left) / width)) * (local(days()) - local(0))) / stepMs() };
}

/**
 * Returns the free time and the nodes between two points.
 * @param {ReturnType<typeof locate>} start
 * @param {ReturnType<typeof locate>} end
 */
function span(start, end) {
  const on = lanes().slice(Math.min(start.row, end.row), Math.max(start.row, end.row) + 1).map((lane) => lane.dataset.node ?? "");
  const from = Math.max(local(0) + Math.floor(Math.min(start.steps, end.steps)) * stepMs(), thisMinute());
  const until = local(0) + (Math.floor(Math.max(start.steps, end.steps)) + 1) * stepMs();
  return { from, until: until > from ? until : from + stepMs(), on };
}

/**
 * @param {Reservation} one
 * @param {Slot} slot
 */
async function move(one, slot) {
  say(refusal);
  try {
    announce(await send(`/${one.id}/move`, { ...written(slot), if_sequence: one.sequence }));
  } catch (error) {
    const why = explainRefusal(error, (from) => move(one, startingAt(slot, from)));
    unmoved = why.some((piece) => piece instanceof HTMLButtonElement) ? one : null;
    say(refusal, ...(unmoved ? [`${one.id} has not moved. `] : []), ...why, button("Dismiss", () => say(refusal)));
  }
}

/** Removes the starts that were suggested after a refused move, once its reservation has changed or is out of view. */
export function dropStaleOffers() {
  if (!unmoved || find(unmoved.id)?.sequence === unmoved.sequence) return;
  unmoved = null;
  say(refusal);
}

/** @param {Slot | null} slot */
function preview(slot) {
  grid.querySelectorAll(".draft").forEach((draft) => draft.remove());
  for (const lane of lanes()) {
    if (slot?.on.includes(lane.dataset.node ?? "")) lane.append(place(element("div", "slot draft", `${clock(slot.from)} to ${clock(slot.until)}`), slot));
  }
}

/** @param {PointerEvent} down */
function drag(down) {
  hasDragged = false;
  const target = /** @type {HTMLElement} */ (down.target);
  const one = pressed(target);
  if (down.button !== 0 || down.pointerType === "touch" || !target.closest(".lane") || (one && !mayChange(one))) return;
  const start = locate(down);
  const slotAt = (/** @type {PointerEvent} */ event) => {
    const end = locate(event);
    if (!one) return span(start, end);
    const old = slotOf(one);
    const shift = Math.round(end.steps - start.steps) * stepMs();
    if (target.matches(".edge")) return { ...old, until: Math.max(old.until + shift, old.from + MINUTE) };
    return { ...startingAt(old, old.from + shift), on: old.on.length === 1 ? [lanes()[end.row].dataset.node ?? ""] : old.on };
  };
  const listening = new AbortController();
  const stop = () => {
    listening.abort();
    preview(null);
    freeze(false);
    // Drawing now would remove the target of the click that follows.
    setTimeout(draw);
  };
  freeze(true);
  addEventListener("pointermove", (event) => {
    hasDragged ||= Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) >= LEAST_DRAG_PIXELS;
    if (hasDragged) preview(slotAt(event));
  }, listening);
  addEventListener("keydown", ({ key }) => {
    if (key !== "Escape") return;
    hasDragged = true;
    stop();
  }, listening);
  addEventListener("pointercancel", stop, listening);
  addEventListener("pointerup", (event) => {
    const slot = slotAt(event);
    stop();
    if (hasDragged && !one) open(null, slot);
    else if (one && hasDragged && JSON.stringify(slot) !== JSON.stringify(slotOf(one))) move(one, slot);
  }, listening);
}

grid.addEventListener("pointerdown", drag);
// A tap opens the form at its click, and not at its release. Otherwise that click would land on the form.
grid.addEventListener("click", (event) => {
  const target = /** @type {HTMLElement} */ (event.target);
  // A click from the keyboard has a count of 0. A count above 1 is the rest of a double click on the form.
  if (!target.closest(".lane") || event.detail > 1 || (hasDragged && event.detail > 0)) return;
  const one = pressed(target);
  if (one) return open(one, slotOf(one));
  const slot = span(locate(event), locate(event));
  open(null, { ...slot, until: slot.from + 60 * MINUTE });
});
