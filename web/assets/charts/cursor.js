// Shows one cursor across all charts, with the values under it and the range being selected.

import { formatMoment } from "./axes.js";
import { drawings } from "./figures.js";
import { part, percentOf } from "./model.js";

/** @import { Drawing } from "./figures.js" */

/**
 * @typedef {object} Cursor
 * @property {HTMLElement} figure
 * @property {number} second
 * @property {number} row The row of a heat map
 * @property {number | null} anchor The second at which a selection began
 * @property {string} device "keyboard", or the type of pointer
 */

const KEY_HELP = "Arrows move, and with Shift select. Enter or + zooms in, − zooms out, and Escape shows all.";

const overlay = { readout: part("readout"), brush: part("brush"), row: part("row-cursor") };
/** Each area's vertical line. @type {WeakMap<HTMLElement, HTMLElement>} */
const cursorLines = new WeakMap();
/** A swipe scrolls the page, so a touch screen zooms with buttons. They press the equivalent key. */
const touchButtons = part("touch-zoom");
for (const [textContent, value] of [["Closer", "+"], ["Wider", "-"]]) {
  touchButtons.append(Object.assign(document.createElement("button"), { type: "button", textContent, value }));
}
const spokenReadout = Object.assign(part("spoken-readout"), { ariaLive: "polite" });
document.body.append(spokenReadout);

/**
 * Returns the seconds within the visible range at which the cursor can stand.
 * @param {Drawing} drawing
 */
export function visibleStops({ plot, range }) {
  return plot.stops.filter((second) => second >= range[0] && second <= range[1]);
}

/**
 * Returns the index of the stop that is nearest to a second.
 * @param {number[]} stops
 * @param {number} second
 */
export function nearestStop(stops, second) {
  return stops.reduce((best, stop, n) => (Math.abs(stop - second) < Math.abs(stops[best] - second) ? n : best), 0);
}

/**
 * @param {Drawing} drawing
 * @param {Cursor} cursor
 * @param {number} second
 */
function showReadout({ chart, plot, range, area }, { row, device }, second) {
  const readings = [{ text: formatMoment(chart, second), colour: undefined }, ...plot.read(second, row)];
  overlay.readout.replaceChildren(...readings.map(({ text, colour }) => part(colour ? "swatch" : "", colour ? `--swatch: ${colour}` : "", text)));
  if (device === "keyboard") {
    overlay.readout.append(part("quiet", "", KEY_HELP));
    spokenReadout.textContent = readings.map(({ text }) => text).join(". ");
  }
  if (device === "touch") overlay.readout.append(touchButtons);
  area.append(overlay.readout);
  // The readout stands beside the cursor, but never reaches past the figure's edges.
  const [x, width] = [(area.clientWidth * percentOf(second, range)) / 100, overlay.readout.offsetWidth];
  overlay.readout.style.left = `${Math.max(x + 12 + width <= area.clientWidth ? x + 12 : x - 12 - width, -area.offsetLeft)}px`;
}

/** @param {Cursor | null} cursor */
export function showCursor(cursor) {
  Object.values(overlay).forEach((element) => element.remove());
  const drawing = cursor && drawings.get(cursor.figure);
  const stops = drawing ? visibleStops(drawing) : [];
  const second = cursor ? stops[nearestStop(stops, cursor.second)] ?? cursor.second : NaN;
  for (const { area, range } of drawings.values()) {
    const [line, left] = [cursorLines.get(area) ?? part("cursor"), percentOf(second, range)];
    cursorLines.set(area, line);
    if (left >= 0 && left <= 100) area.appendChild(line).style.left = `${left}%`;
    else line.remove();
  }
  if (!cursor || !drawing) return;
  if (cursor.anchor !== null) {
    const [from, to] = [cursor.anchor, cursor.second].map((end) => percentOf(end, drawing.range));
    drawing.area.appendChild(overlay.brush).style = `left: ${Math.min(from, to)}%; width: ${Math.abs(to - from)}%`;
  }
  const { rows } = drawing.plot;
  if (rows) drawing.area.appendChild(overlay.row).style = `top: ${(100 * cursor.row) / rows}%; height: ${100 / rows}%`;
  showReadout(drawing, cursor, second);
}
