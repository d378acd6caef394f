// Draws the charts that the server describes, and handles the mouse, touch and keyboard on them.
// All charts share one time axis, one cursor and one zoom. The drawing is done in charts/.

import { nearestStop, showCursor, visibleStops } from "./charts/cursor.js";
import { display, drawAll, drawings } from "./charts/figures.js";

/** @import { Cursor } from "./charts/cursor.js" */
/** @import { Drawing } from "./charts/figures.js" */
/** @import { Range } from "./charts/model.js" */

/** A shorter drag, in pixels, is a click. */
const MIN_DRAG = 6;

/** @type {Cursor | null} */
let cursor = null;
let shownQuery = location.search;

/** @param {Cursor | null} moved */
function moveCursor(moved) {
  cursor = moved;
  showCursor(cursor);
}

function redraw() {
  drawAll();
  showCursor(cursor);
}

/**
 * Zooms all charts at once, or with null shows everything. A page that has finer points then fetches them.
 * @param {Range | null} range
 */
function zoomTo(range) {
  /** @type {Range | null} */
  const seconds = range && [Math.floor(range[0]), Math.max(Math.ceil(range[1]), Math.floor(range[0]) + 1)];
  display.zoom = seconds;
  cursor &&= { ...cursor, anchor: null };
  redraw();
  if (!document.querySelector("[data-zoomable]")) {
    document.dispatchEvent(new CustomEvent("anthill:zoom", { detail: seconds }));
    return;
  }
  const address = new URL(location.href);
  ["from", "to"].forEach((name, n) => (seconds ? address.searchParams.set(name, String(seconds[n] + n)) : address.searchParams.delete(name)));
  if (address.href !== location.href) document.dispatchEvent(new CustomEvent("anthill:go", { detail: address.href }));
}

/**
 * @param {number} from
 * @param {number} to
 */
function zoomBetween(from, to) {
  zoomTo([Math.min(from, to), Math.max(from, to)]);
}

/**
 * Multiplies the length of the visible range, keeping one second where it is.
 * @param {Drawing} drawing
 * @param {number} second
 * @param {number} factor
 */
function zoomAround({ range, chart: { span } }, second, factor) {
  const [from, to] = range.map((end) => second + factor * (end - second));
  if (document.querySelector("[data-zoomable]")) zoomTo([from, to]);
  else zoomTo(to - from >= span[1] - span[0] ? null : [Math.max(from, span[0]), Math.min(to, span[1])]);
}

/**
 * Returns the figure whose plot an event happened on, and its drawing.
 * @param {Event} event
 */
function targetOf({ target }) {
  const figure = target instanceof Element ? target.closest(".plot")?.closest("figure") : null;
  const drawing = figure && drawings.get(figure);
  return figure && drawing ? { figure, drawing } : null;
}

/**
 * Returns the cursor that a pointer stands for, or null if the pointer is on no plot.
 * @param {PointerEvent} event
 * @returns {Cursor | null}
 */
function pointedAt(event) {
  const target = targetOf(event);
  if (!target) return null;
  const { area, range: [first, last], plot: { rows = 1 } } = target.drawing;
  const box = area.getBoundingClientRect();
  const [x, y] = [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height].map((share) => Math.min(Math.max(share, 0), 1));
  const anchor = cursor?.device === event.pointerType ? cursor.anchor : null;
  return { figure: target.figure, second: first + x * (last - first), row: Math.min(Math.floor(y * rows), rows - 1), anchor, device: event.pointerType };
}

/**
 * Acts on a key. Returns whether the key means anything on a chart.
 * @param {Drawing} drawing
 * @param {Cursor} at
 * @param {string} key
 * @param {boolean} isSelecting
 */
function press(drawing, at, key, isSelecting) {
  const stops = visibleStops(drawing);
  const [stop, page] = [nearestStop(stops, at.second), Math.ceil(stops.length / 10)];
  const along = { ArrowLeft: -1, ArrowRight: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity }[key];
  const down = { ArrowUp: -1, ArrowDown: 1 }[key];
  if (along) {
    const second = stops[Math.min(Math.max(stop + along, 0), stops.length - 1)] ?? at.second;
    moveCursor({ ...at, second, anchor: isSelecting ? at.anchor ?? stops[stop] ?? null : null });
  } else if (down && drawing.plot.rows) moveCursor({ ...at, row: Math.min(Math.max(at.row + down, 0), drawing.plot.rows - 1) });
  else if (key === "Enter" && at.anchor !== null) zoomBetween(at.anchor, at.second);
  else if (["Enter", "+", "="].includes(key)) zoomAround(drawing, at.second, 0.5);
  else if (key === "-") zoomAround(drawing, at.second, 2);
  else if (key === "Escape" && at.anchor !== null) moveCursor({ ...at, anchor: null });
  else if (key === "Escape") zoomTo(null);
  else return false;
  return true;
}

/**
 * Returns the keyboard's cursor on a figure. It starts where the cursor last was.
 * @param {{figure: HTMLElement, drawing: Drawing}} target
 * @returns {Cursor}
 */
function keyboardCursor({ figure, drawing }) {
  if (cursor?.figure === figure) return { ...cursor, device: "keyboard" };
  return { figure, second: cursor?.second ?? drawing.range[0], row: 0, anchor: null, device: "keyboard" };
}

/** @param {Event} event */
function touchButtonOf({ target }) {
  return target instanceof HTMLButtonElement && target.closest(".touch-zoom") ? target : null;
}

document.addEventListener("pointerdown", (event) => {
  if (event.button !== 0 || touchButtonOf(event)) return;
  const pointed = pointedAt(event);
  // A touch only shows values. If it selected a range, then every swipe would zoom.
  if (!pointed || event.pointerType === "touch") return moveCursor(pointed);
  pointed.figure.querySelector(".plot")?.setPointerCapture(event.pointerId);
  moveCursor({ ...pointed, anchor: pointed.second });
});
document.addEventListener("pointermove", (event) => {
  const pointed = touchButtonOf(event) ? null : pointedAt(event);
  if (pointed || cursor?.device === "mouse") moveCursor(pointed);
});
document.addEventListener("pointerup", () => {
  const drawing = cursor && drawings.get(cursor.figure);
  if (!drawing || !cursor || cursor.anchor === null) return;
  const pixels = (drawing.area.clientWidth * Math.abs(cursor.second - cursor.anchor)) / (drawing.range[1] - drawing.range[0]);
  if (pixels >= MIN_DRAG) zoomBetween(cursor.anchor, cursor.second);
  else moveCursor({ ...cursor, anchor: null });
});
document.addEventListener("pointercancel", () => moveCursor(null));
document.addEventListener("click", (event) => {
  const [button, target] = [touchButtonOf(event), targetOf(event)];
  if (button && target && cursor) press(target.drawing, cursor, button.value, false);
});
document.addEventListener("dblclick", (event) => targetOf(event) && cursor?.device !== "touch" && zoomTo(null));
document.addEventListener("keydown", (event) => {
  const target = event.ctrlKey || event.metaKey || event.altKey || touchButtonOf(event) ? null : targetOf(event);
  if (target && press(target.drawing, keyboardCursor(target), event.key, event.shiftKey)) event.preventDefault();
});
document.addEventListener("focusin", (event) => {
  const target = targetOf(event);
  if (target && document.activeElement?.matches(".plot:focus-visible")) moveCursor(keyboardCursor(target));
  else if (!target && cursor?.device === "keyboard") moveCursor(null);
});
document.addEventListener("anthill:change", () => {
  if (shownQuery !== location.search) [shownQuery, display.zoom] = [location.search, null];
  redraw();
});
addEventListener("resize", redraw);
for (const name of ["beforeprint", "afterprint"]) {
  addEventListener(name, () => {
    display.isPrinting = name === "beforeprint";
    drawAll();
  });
}
drawAll();

export {};
