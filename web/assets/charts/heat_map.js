// Draws a heat map, with one row for each trace.

import { formatValue } from "./axes.js";
import { COLOURS, extent, fitted, indexAt, part, percentOf, stopsOf } from "./model.js";

/** @import { Chart, Plot, Range, Viewport } from "./model.js" */

const ROW_LABEL = { width: 62, height: 14 };
/** The opacity of the lowest value, out of 255. A gap has none, and so differs from zero. */
const FAINTEST = 36;

/**
 * Paints one pixel for each cell. Cells that must share a pixel show their highest value, so that
 * one busy row among thousands still makes a stripe.
 * @param {Chart} chart
 * @param {Range} scale
 * @param {Range} seconds The first and last column
 * @param {Viewport} viewport
 */
function cells({ traces }, scale, [first, last], viewport) {
  const columns = Math.round((last - first) / traces[0].interval) + 1;
  const [width, height] = [Math.min(columns, viewport.width), Math.min(traces.length, viewport.height)];
  const image = new ImageData(width, height);
  const colour = [1, 3, 5].map((digit) => parseInt(COLOURS[0].slice(digit, digit + 2), 16));
  for (let pixel = 0; pixel < image.data.length; pixel += 4) image.data.set(colour, pixel);
  traces.forEach((trace, row) => {
    const start = width * Math.floor((row * height) / traces.length);
    for (let column = 0; column < columns; column++) {
      const value = trace.values[indexAt(trace, first + column * traces[0].interval)] ?? null;
      if (value === null) continue;
      const alpha = 4 * (start + Math.floor((column * width) / columns)) + 3;
      image.data[alpha] = Math.max(image.data[alpha], FAINTEST + ((255 - FAINTEST) * percentOf(value, scale)) / 100);
    }
  });
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return canvas;
}

/**
 * @param {Chart} chart
 * @param {Viewport} viewport
 * @returns {Plot}
 */
export function heatMap(chart, viewport) {
  const { traces, unit } = chart;
  const [low, high] = extent(traces.map(({ values }) => values), [0, unit === "%" ? 100 : 0]);
  /** @type {Range} */
  const scale = [low, high > low ? high : low + 1];
  const [stops, half] = [stopsOf(traces), traces[0].interval / 2];
  const shown = stops.filter((second) => second + half > viewport.range[0] && second - half < viewport.range[1]);
  const frame = part("cells");
  if (shown.length > 0) {
    const [first, last] = [shown[0], shown[shown.length - 1]];
    const [left, right] = [first - half, last + half].map((second) => percentOf(second, viewport.range));
    frame.appendChild(cells(chart, scale, [first, last], viewport)).style = `left: ${left}%; width: ${right - left}%`;
  }
  const every = Math.ceil((traces.length * ROW_LABEL.height) / viewport.height);
  const labels = traces.flatMap(({ name }, row) =>
    row % every === 0 ? [part("value-tick", `top: ${(100 * (row + 0.5)) / traces.length}%`, fitted(name, ROW_LABEL.width))] : []);
  const key = part("colour-key");
  key.append(formatValue(scale[0]), part("", `background: linear-gradient(to right, ${COLOURS[0]}${FAINTEST.toString(16)}, ${COLOURS[0]})`), formatValue(scale[1], unit));
  const read = (/** @type {number} */ second, /** @type {number} */ row) =>
    traces.slice(row, row + 1).map((trace) => ({ text: `${trace.name}: ${formatValue(trace.values[indexAt(trace, second)], unit)}` }));
  return { parts: [frame, ...labels, key], stops, read, rows: traces.length };
}
