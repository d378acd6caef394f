// Keeps each figure on the page drawn from its data, with its legend, over the range that all share.

import { timeAxis } from "./axes.js";
import { heatMap } from "./heat_map.js";
import { colourOf, linePlot } from "./lines.js";
import { part } from "./model.js";
import { timelinePlot } from "./timeline.js";

/** @import { Chart, Plot, Range } from "./model.js" */

/**
 * @typedef {object} Drawing
 * @property {string} source The JSON that `chart` was parsed from
 * @property {string} settings Everything else that the drawing depends on
 * @property {Chart} chart
 * @property {Range} range
 * @property {Plot} plot
 * @property {HTMLElement} area The plotting area, inside the axes
 */

/** The narrowest plotting area that a sheet of paper is expected to give, in pixels. */
const PRINTED_WIDTH = 520;

/** @type {Map<HTMLElement, Drawing>} */
export const drawings = new Map();
/** The zoomed range, until the server has handled the zoom, and whether the page is being printed. */
export const display = { zoom: /** @type {Range | null} */ (null), isPrinting: false };
/** The names of the traces that the user has hidden, by figure. @type {Map<string, Set<string>>} */
const hiddenTraces = new Map();

/**
 * Gives each trace a button that hides it.
 * @param {HTMLElement} figure
 * @param {Chart} chart
 * @param {Set<string>} hidden
 */
function updateLegend(figure, chart, hidden) {
  const legend = figure.querySelector(".legend");
  const title = figure.querySelector("h2")?.textContent;
  const listed = chart.traces.filter(({ name, style }) => style !== "row" && (name !== title || chart.traces.length > 1));
  // The buttons are kept if possible, since one of them may have the focus.
  if (!legend || [...legend.children].map((button) => button.textContent).join("\n") === listed.map(({ name }) => name).join("\n")) return;
  legend.replaceChildren(...listed.map((trace) => {
    const button = Object.assign(document.createElement("button"), { type: "button", ariaPressed: String(!hidden.has(trace.name)) });
    button.append(Object.assign(document.createElement("i"), { style: `background: ${colourOf(chart, trace)}` }), trace.name);
    button.addEventListener("click", () => {
      if (!hidden.delete(trace.name)) hidden.add(trace.name);
      button.ariaPressed = String(!hidden.has(trace.name));
      drawAll();
    });
    return button;
  }));
}

/**
 * @param {HTMLElement} figure
 * @param {HTMLElement} area
 * @param {number} width
 * @param {number} height
 */
function draw(figure, area, width, height) {
  const hidden = hiddenTraces.get(figure.id) ?? new Set();
  hiddenTraces.set(figure.id, hidden);
  const [source, old] = [figure.dataset.chart ?? "", drawings.get(figure)];
  const settings = JSON.stringify([display.zoom, width, [...hidden]]);
  if (old?.source === source && old.settings === settings && old.area === area) return;
  /** @type {Chart} */
  const chart = old?.source === source ? old.chart : JSON.parse(source);
  const viewport = { range: display.zoom ?? chart.span, width, height };
  updateLegend(figure, chart, hidden);
  if (chart.traces.length + chart.events.length === 0) {
    drawings.delete(figure);
    return area.replaceChildren();
  }
  const plot = chart.traces.length === 0 ? timelinePlot(chart, viewport)
    : chart.traces[0].style === "row" ? heatMap(chart, viewport)
    : linePlot(chart, chart.traces.filter(({ name }) => !hidden.has(name)), viewport);
  area.replaceChildren(...plot.parts, ...timeAxis(chart, viewport));
  area.style.minHeight = `${plot.height ?? 0}px`;
  area.dataset.range = viewport.range.join(" ");
  drawings.set(figure, { source, settings, chart, range: viewport.range, plot, area });
}

/** Draws the figures whose data, range or width has changed. */
export function drawAll() {
  for (const figure of drawings.keys()) if (!figure.isConnected) drawings.delete(figure);
  const areas = [...document.querySelectorAll("figure[data-chart] .plot")].map((plot) =>
    plot.firstElementChild instanceof HTMLElement ? plot.firstElementChild : plot.appendChild(part("plot-area")));
  // Everything is measured before anything is drawn, so that the browser lays the page out once.
  const sizes = areas.map(({ clientWidth, clientHeight }) => [clientWidth || PRINTED_WIDTH, clientHeight || 1]);
  areas.forEach((area, n) => {
    const [figure, [width, height]] = [area.closest("figure"), sizes[n]];
    if (figure) draw(figure, area, display.isPrinting ? Math.min(width, PRINTED_WIDTH) : width, height);
  });
}
