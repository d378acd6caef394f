// Chooses the ticks of the axes, and formats times and values. Times are in the browser's zone.

import { part, percentOf } from "./model.js";

/** @import { Chart, Range, Viewport } from "./model.js" */

const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
const MONTH = 30 * DAY;
const TIME_STEPS = [[1, [1, 2, 5, 10, 15, 30]], [MINUTE, [1, 2, 5, 10, 15, 30]], [HOUR, [1, 2, 3, 6, 12]], [DAY, [1, 2, 7, 14]], [MONTH, [1, 2, 3, 6, 12, 24, 60, 120]]]
  .flatMap(([unit, counts]) => [counts].flat().map((count) => count * Number(unit)));
const PIXELS_PER_TIME_TICK = 85;

/** @param {Intl.DateTimeFormatOptions} options */
const dateFormat = (options) => new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
const CLOCK = dateFormat({ timeStyle: "medium" });
const SHORT_CLOCK = dateFormat({ timeStyle: "short" });
const DATE = dateFormat({ month: "short", day: "numeric" });
const MONTH_AND_YEAR = dateFormat({ month: "short", year: "numeric" });
const DATE_AND_CLOCK = dateFormat({ dateStyle: "medium", timeStyle: "medium" });
const PRECISE = new Intl.NumberFormat(undefined, { maximumFractionDigits: 2, maximumSignificantDigits: 3, roundingPriority: "morePrecision" });
const COMPACT = new Intl.NumberFormat(undefined, { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} value */
function isExtreme(value) {
  return value !== 0 && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e15);
}

/**
 * @param {number | null | undefined} value
 * @param {string} [unit]
 */
export function formatValue(value, unit = "") {
  if (value === null || value === undefined) return "no data";
  return `${isExtreme(value) ? value.toExponential(2) : PRECISE.format(value)} ${unit}`.trim();
}

/** @param {number} seconds */
function formatElapsed(seconds) {
  const whole = Math.abs(Math.round(seconds));
  const parts = [`${Math.floor(whole / DAY)}d`, `${Math.floor(whole / HOUR) % 24}h`, `${Math.floor(whole / MINUTE) % 60}m`, `${whole % 60}s`];
  return (seconds < 0 ? "-" : "") + (parts.filter((one) => !one.startsWith("0")).join(" ") || "0s");
}

/**
 * @param {Chart} chart
 * @param {number} second
 */
export function formatMoment(chart, second) {
  return chart.is_elapsed ? `${formatElapsed(second)} from the start` : DATE_AND_CLOCK.format(second * 1000);
}

/**
 * Returns the multiples of a step that lie in a range.
 * @param {number} step
 * @param {Range} range
 */
function multiples(step, [first, last]) {
  const start = Math.ceil(first / step);
  return Array.from({ length: Math.floor(last / step) - start + 1 }, (_, n) => (start + n) * step || 0);
}

/**
 * Returns round local times. They are counted on the wall clock, so that they stay round across a
 * change to daylight saving time.
 * @param {number} step
 * @param {Range} range
 */
function localTicks(step, [first, last]) {
  const dates = [first, last].map((second) => new Date(second * 1000));
  if (step >= MONTH) {
    const [from, to] = dates.map((date) => 12 * date.getFullYear() + date.getMonth());
    return multiples(step / MONTH, [from, to]).map((month) => new Date(Math.floor(month / 12), month % 12));
  }
  if (step <= HOUR) {
    const offset = MINUTE * dates[0].getTimezoneOffset();
    return multiples(step, [first - offset, last - offset]).map((second) => new Date((second + offset) * 1000));
  }
  const [from, to] = dates.map((date) => date.getTime() / 1000 - MINUTE * date.getTimezoneOffset());
  return multiples(step, [from, to]).map((second) => new Date(1970, 0, 1, second / HOUR));
}

/**
 * @param {Chart} chart
 * @param {Viewport} viewport
 */
export function timeAxis(chart, { range, width }) {
  const least = (range[1] - range[0]) / Math.max(width / PIXELS_PER_TIME_TICK, 3);
  const step = TIME_STEPS.find((one) => one >= least) ?? 12 * MONTH * Math.ceil(least / (12 * MONTH));
  const label = (/** @type {Date} */ date) => {
    if (step < MINUTE) return CLOCK.format(date);
    if (step < DAY && date.getHours() + date.getMinutes() > 0) return SHORT_CLOCK.format(date);
    return (step < MONTH ? DATE : MONTH_AND_YEAR).format(date);
  };
  const ticks = chart.is_elapsed
    ? multiples(step, range).map((second) => ({ second, text: formatElapsed(second) }))
    : localTicks(step, range).map((date) => ({ second: date.getTime() / 1000, text: label(date) }));
  return ticks.filter(({ second }) => second >= range[0]).map(({ second, text }) => part("time-tick", `left: ${percentOf(second, range)}%`, text));
}

/**
 * @param {Range} scale
 * @param {string} unit
 */
export function valueAxis(scale, unit) {
  const least = (scale[1] - scale[0]) / 5;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
  const label = (/** @type {number} */ value) =>
    isExtreme(value) ? value.toExponential(1) : (Math.abs(value) >= 1e4 ? COMPACT : PRECISE).format(value);
  const ticks = multiples(step, scale).flatMap((value) => {
    const top = `top: ${100 - percentOf(value, scale)}%`;
    return [part("grid-line", top), part("value-tick", top, label(value))];
  });
  return [...ticks, part("unit", "", unit)];
}
