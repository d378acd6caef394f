// Formats and parses the calendar's times, in the browser's time zone. A time is in Unix milliseconds.

export const MINUTE = 60_000;
export const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

const dateAndTime = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const timeOfDay = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });

export const shown = (/** @type {number | string} */ time) => dateAndTime.format(new Date(time));
export const clock = (/** @type {number} */ time) => timeOfDay.format(time);
export const thisMinute = () => Math.floor(Date.now() / MINUTE) * MINUTE;
/** Formats a time as a `datetime-local` field holds it. */
export const typed = (/** @type {number} */ time) => new Date(time - new Date(time).getTimezoneOffset() * MINUTE).toISOString().slice(0, 16);

/**
 * Returns the times that a `datetime-local` field's value can mean: none if the clocks skip it, and two if they repeat it. `Date`
 * alone would silently shift a skipped time, and silently pick one of two repeated times.
 * @param {string} text
 */
export function meanings(text) {
  return [0, 30, 60, 120].map((minutes) => Date.parse(text) + minutes * MINUTE).filter((time) => typed(time) === text);
}
