// The chart that the server describes, and what every kind of plot needs to draw one.

/**
 * @typedef {(number | null)[]} Values A gap is null
 * @typedef {[number, number]} Range The first and last second, or the lowest and highest value
 *
 * @typedef {object} Trace
 * @property {string} name
 * @property {"area" | "line" | "stacked" | "row"} style
 * @property {number} from The first value's second
 * @property {number} interval
 * @property {Values} values
 * @property {[Values, Values] | null} band
 *
 * @typedef {{label: string, value: number, is_limit: boolean}} Level
 * @typedef {{kind: "step" | "mark" | "event" | "alert", label: string, at: string, until: string | null}} TimelineEvent
 *
 * @typedef {object} Chart
 * @property {string} id
 * @property {string} unit
 * @property {Range} span
 * @property {boolean} is_elapsed
 * @property {Trace[]} traces
 * @property {Level[]} levels
 * @property {TimelineEvent[]} events
 *
 * @typedef {object} Viewport
 * @property {Range} range The seconds that show
 * @property {number} width The plotting area's width, in pixels
 * @property {number} height
 *
 * @typedef {{text: string, colour?: string}} Reading One line of what the cursor points at
 *
 * @typedef {object} Plot
 * @property {Element[]} parts The content of the plotting area. Each part is placed in percentages, so it prints at any width
 * @property {number[]} stops The seconds at which the cursor can stand, in order
 * @property {(second: number, row: number) => Reading[]} read
 * @property {number} [rows] How many rows a heat map has
 * @property {number} [height] The pixels that the plot needs, if its content decides that
 */

export const COLOURS = ["#3b82dc", "#e08a1e", "#2fa36b", "#a266d6", "#d6558a", "#1fa5b3", "#a97c5b", "#a39a17", "#7b8594", "#d65252"];

const ruler = document.createElement("canvas").getContext("2d");
if (ruler) ruler.font = "11px system-ui, sans-serif";

/**
 * Returns how far along a range a number is, from 0 to 100.
 * @param {number} number
 * @param {Range} range
 */
export function percentOf(number, [first, last]) {
  return (100 * (number - first)) / (last - first);
}

/**
 * Creates an element. Its text is never read as HTML, since a name can contain anything.
 * @param {string} className
 * @param {string} [style]
 * @param {string} [text]
 */
export function part(className, style = "", text = "") {
  return Object.assign(document.createElement("span"), { className, style, textContent: text });
}

/** @param {string} text */
export function textWidth(text) {
  return ruler?.measureText(text).width ?? 7 * text.length;
}

/**
 * Shortens a label to fit. The middle is cut, because related names often differ only at the end.
 * @param {string} text
 * @param {number} width In pixels
 */
export function fitted(text, width) {
  const letters = [...text];
  let shown = text;
  for (let kept = Math.min(letters.length - 1, Math.ceil(width / 3)); kept > 1 && textWidth(shown) > width; kept--) {
    const head = Math.floor(kept / 3);
    shown = `${letters.slice(0, head).join("")}…${letters.slice(head - kept).join("")}`;
  }
  return shown;
}

/** @param {Trace} trace */
export function secondsOf({ from, interval, values }) {
  return values.map((_, n) => from + n * interval);
}

/**
 * Returns the index of a trace's point that is nearest to a second. It may lie outside the trace.
 * @param {Trace} trace
 * @param {number} second
 */
export function indexAt({ from, interval }, second) {
  return Math.round((second - from) / interval);
}

/**
 * Returns the cursor's *stops*: every second at which one of the traces has a point or a gap, in order.
 * @param {Trace[]} traces
 */
export function stopsOf(traces) {
  const grids = new Map(traces.map((trace) => [`${trace.from} ${trace.interval} ${trace.values.length}`, trace]));
  return [...new Set([...grids.values()].flatMap(secondsOf))].sort((a, b) => a - b);
}

/**
 * Returns the smallest range that holds every value and the given range.
 * @param {Values[]} lists
 * @param {Range} least
 * @returns {Range}
 */
export function extent(lists, [low, high]) {
  for (const values of lists) {
    for (const value of values) {
      if (value !== null) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
  }
  return [low, high];
}
