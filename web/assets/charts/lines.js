// Draws lines, areas and stacks, with their bands, reference lines and marks.

import { formatValue, valueAxis } from "./axes.js";
import { COLOURS, extent, indexAt, part, percentOf, secondsOf, stopsOf } from "./model.js";

/** @import { Chart, Plot, Range, Trace, Values, Viewport } from "./model.js" */

/**
 * @typedef {object} Layer The part of a trace that shows
 * @property {Trace} trace
 * @property {string} colour
 * @property {number[]} seconds
 * @property {Values} line
 * @property {[Values, Values] | null} fill The lower and upper edge of what is shaded
 */

/** The kinds of code. Each has the same colour in every chart and in the page's bars. */
const CODE_KINDS = ["the program", "MPI", "maths libraries", "other libraries", "the kernel"];

/**
 * @param {Chart} chart
 * @param {Trace} trace
 */
export function colourOf(chart, trace) {
  const kind = trace.style === "stacked" ? CODE_KINDS.indexOf(trace.name) : -1;
  return COLOURS[kind >= 0 ? kind : chart.traces.indexOf(trace) % COLOURS.length];
}

/**
 * @param {Chart} chart
 * @param {Trace[]} traces
 * @param {Range} range
 * @returns {Layer[]}
 */
function layersOf(chart, traces, [first, last]) {
  /** The height of the stack so far, by second. @type {Map<number, number>} */
  const stack = new Map();
  return traces.map((trace) => {
    const [start, end] = [Math.floor((first - trace.from) / trace.interval), Math.ceil((last - trace.from) / trace.interval) + 1];
    const cut = /** @type {<T>(all: T[]) => T[]} */ (all) => all.slice(Math.max(start, 0), Math.max(end, 0));
    const [seconds, values, colour] = [cut(secondsOf(trace)), cut(trace.values), colourOf(chart, trace)];
    if (trace.band) return { trace, colour, seconds, line: values, fill: [cut(trace.band[0]), cut(trace.band[1])] };
    if (trace.style !== "stacked") return { trace, colour, seconds, line: values, fill: trace.style === "area" ? [values.map(() => 0), values] : null };
    const base = seconds.map((second) => stack.get(second) ?? 0);
    const line = values.map((value, n) => (value === null ? null : base[n] + value));
    line.forEach((top, n) => top !== null && stack.set(seconds[n], top));
    return { trace, colour, seconds, line, fill: [base, line] };
  });
}

/**
 * Returns the indexes of each stretch between gaps. Nothing is drawn across a gap.
 * @param {Values[]} lists
 */
function stretches(...lists) {
  /** @type {number[][]} */
  const all = [[]];
  lists[0].forEach((_, n) => (lists.some((values) => values[n] === null) ? all.push([]) : all[all.length - 1].push(n)));
  return all.filter((stretch) => stretch.length > 0);
}

/**
 * @param {string} name
 * @param {Record<string, string>} attributes
 */
function shape(name, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

/**
 * @param {Layer} layer
 * @param {Range} range
 * @param {Range} scale
 */
function paths({ trace, colour, seconds, line, fill }, range, scale) {
  const points = (/** @type {number[]} */ indexes, /** @type {Values} */ values) =>
    indexes.map((n) => `${percentOf(seconds[n], range).toFixed(3)},${(100 - percentOf(values[n] ?? 0, scale)).toFixed(3)}`).join("L");
  const runs = stretches(line);
  const outlines = {
    fill: fill ? stretches(...fill).map((run) => `M${points(run, fill[1])}L${points(run.toReversed(), fill[0])}Z`) : [],
    line: runs.filter((run) => run.length > 1).map((run) => `M${points(run, line)}`),
    // A point between two gaps has no line to show it.
    dots: runs.filter((run) => run.length === 1).map((run) => `M${points(run, line)}h0`),
  };
  const group = shape("g", { class: `is-${trace.style}`, color: colour, "data-name": trace.name });
  group.append(...Object.entries(outlines).map(([kind, pieces]) => shape("path", { class: kind, d: pieces.join("") })));
  return group;
}

/**
 * Returns the range of the value axis, which includes zero and the reference lines.
 * @param {Chart} chart
 * @param {Layer[]} layers
 * @returns {Range}
 */
function scaleOf({ levels, unit }, layers) {
  const [low, high] = extent(layers.flatMap(({ line, fill }) => [line, ...(fill ?? [])]), [0, 0]);
  // A known unit has a minimum range, or noise would be scaled up to fill the chart.
  const least = unit === "%" ? 10 : unit || low === high ? 1 : 0;
  return [1.05 * low, Math.max(1.05 * high, least, ...levels.map(({ value }) => 1.14 * value))];
}

/**
 * @param {Chart} chart
 * @param {Trace[]} traces Those that the legend does not hide
 * @param {Viewport} viewport
 * @returns {Plot}
 */
export function linePlot(chart, traces, { range }) {
  const layers = layersOf(chart, traces, range);
  const scale = scaleOf(chart, layers);
  const picture = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "data-scale": scale.join(" ") });
  picture.append(...layers.map((layer) => paths(layer, range, scale)));
  const levels = chart.levels.map(({ label, value, is_limit }) =>
    part(is_limit ? "level is-limit" : "level", `bottom: ${percentOf(value, scale)}%`, label));
  const marks = chart.events.map(({ at }) => percentOf(Date.parse(at) / 1000, range)).filter((left) => left >= 0 && left <= 100);
  const read = (/** @type {number} */ second) => layers.map(({ trace, colour }) => {
    const n = indexAt(trace, second);
    const [low, high] = trace.band?.map((values) => values[n] ?? null) ?? [null, null];
    const band = low === high ? "" : ` (${formatValue(low)} to ${formatValue(high)})`;
    return { colour, text: `${trace.name}: ${formatValue(trace.values[n], chart.unit)}${band}` };
  });
  return {
    parts: [...valueAxis(scale, chart.unit), picture, ...marks.map((left) => part("mark-line", `left: ${left}%`)), ...levels],
    stops: stopsOf(traces),
    read,
  };
}
