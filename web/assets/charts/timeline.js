// Draws a job's timeline. Steps are bars, and marks, events and alerts are points. Each kind has its
// own lanes, and takes as many as it needs to keep its labels apart.

import { COLOURS, fitted, part, percentOf, textWidth } from "./model.js";

/** @import { Chart, Plot, Viewport } from "./model.js" */
/** @typedef {{kind: string, label: string, from: number, to: number}} Entry An event, with its ends in seconds */

const EVENT_KINDS = ["step", "mark", "event", "alert"];
const LANE_PIXELS = 18;
/** The most lanes with labels for one kind. Further events share one more lane, without labels. */
const MAX_LANES = 12;
/** The pixels between a point and its label. */
const LABEL_GAP = 9;
/** How many seconds outside the samples an event may lie, and still be drawn at their edge. */
const EDGE_SECONDS = 2;
const MAX_READINGS = 20;

/**
 * Lays out the events of one kind, each in the first lane where it overlaps nothing.
 * @param {Entry[]} entries
 * @param {number} firstLane
 * @param {Viewport} viewport
 */
function lanesOf(entries, firstLane, { range, width }) {
  const place = (/** @type {number} */ second) => Math.min(Math.max(percentOf(second, range), 0), 100);
  const top = (/** @type {number} */ lane) => `top: ${(firstLane + lane + 0.5) * LANE_PIXELS}px`;
  /** The pixel up to which each lane is taken. @type {number[]} */
  const taken = [];
  const parts = [part("value-tick", top(0), `${entries[0].kind}s`)];
  let unlabelled = 0;
  for (const { kind, label, from, to } of entries) {
    const [left, right] = [place(from), place(to)];
    const x = (left * width) / 100;
    const isFlipped = x > width / 2 && x + LABEL_GAP + textWidth(label) > width;
    const text = fitted(label, (isFlipped ? x : width - x) - LABEL_GAP);
    const reach = LABEL_GAP + textWidth(text);
    const free = taken.findIndex((end) => end + LABEL_GAP <= (isFlipped ? x - reach : x));
    const lane = free >= 0 ? free : taken.length;
    const style = `${top(lane)}; left: ${left}%`;
    const colour = `color: ${COLOURS[EVENT_KINDS.indexOf(kind)]}`;
    parts.push(part("event-bar", `${style}; ${colour}; width: ${right - left}%`), part(`event-point is-${kind}`, `${style}; ${colour}`));
    if (lane === MAX_LANES) {
      unlabelled++;
      continue;
    }
    taken[lane] = Math.max((right * width) / 100, isFlipped ? x : x + reach);
    parts.push(part(isFlipped ? "event-label is-flipped" : "event-label", style, text));
  }
  if (unlabelled === 0) return { parts, lanes: taken.length };
  return { parts: [...parts, part("value-tick", top(MAX_LANES), `${unlabelled} more`)], lanes: MAX_LANES + 1 };
}

/**
 * @param {Chart} chart
 * @param {Viewport} viewport
 * @returns {Plot}
 */
export function timelinePlot({ events, span }, viewport) {
  const [first, last] = viewport.range;
  const entries = events.map(({ kind, label, at, until }) => {
    const from = Date.parse(at) / 1000;
    return { kind, label, from, to: until ? Date.parse(until) / 1000 : kind === "step" ? Math.max(from, span[1]) : from };
  }).filter(({ from, to }) => from <= last + EDGE_SECONDS && to >= first - EDGE_SECONDS);
  const parts = [];
  let lanes = 0;
  for (const ofKind of EVENT_KINDS.map((kind) => entries.filter((entry) => entry.kind === kind)).filter((all) => all.length > 0)) {
    const laidOut = lanesOf(ofKind, lanes, viewport);
    parts.push(...laidOut.parts);
    lanes += laidOut.lanes;
  }
  const stopOf = (/** @type {Entry} */ { from }) => Math.min(Math.max(from, first), last);
  const read = (/** @type {number} */ second) => {
    const near = entries.filter((entry) => Math.abs(stopOf(entry) - second) <= (3 * (last - first)) / viewport.width);
    // The list starts at the cursor, so that moving on brings the rest into view.
    const start = Math.max(Math.min(near.findIndex((entry) => stopOf(entry) >= second), near.length - MAX_READINGS), 0);
    const listed = near.slice(start, start + MAX_READINGS).map(({ kind, label }) => ({ text: label, colour: COLOURS[EVENT_KINDS.indexOf(kind)] }));
    return near.length > listed.length ? [...listed, { text: `and ${near.length - listed.length} more` }] : listed;
  };
  return { parts, stops: [...new Set(entries.map(stopOf))].sort((a, b) => a - b), read, height: lanes * LANE_PIXELS };
}
