// The reservation calendar, which draws nodes against time in the browser's time zone. This file
// connects the page's controls to the parts in `calendar/`.
//
// The address's fragment holds the days that are shown, as in `#day=2027-02-08&days=7`. A link may
// give an instant as the day, since it cannot know the browser's zone.

import { open } from "./calendar/form.js";
import { days, draw, grid, include, load, local, turnTo } from "./calendar/grid.js";
import { dropStaleOffers } from "./calendar/pointer.js";
import { part, say } from "./calendar/reservations.js";
import { MINUTE } from "./calendar/times.js";

const QUARTER_HOUR = 15 * MINUTE;

/** `Date` would read a date without a time in UTC. */
const parseDay = (/** @type {string} */ text) => Date.parse(text.includes("T") ? text : `${text}T00:00`);

/** @param {number} time */
function show(time) {
  say(part("refusal"));
  turnTo(time);
  history.replaceState(null, "", `#day=${part("day").value}&days=${days()}`);
}

/** Shows the days that the address names, and returns whether it names any. */
function followAddress() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const time = parseDay(asked.get("day") ?? "");
  if (!asked.has("day") || Number.isNaN(time)) return false;
  part("days").value = asked.get("days") === "7" ? "7" : "1";
  show(time);
  part("day").scrollIntoView({ block: "nearest" });
  return true;
}

part("book").addEventListener("click", () => {
  const from = Math.ceil(Math.max(Date.now(), local(0, 9)) / QUARTER_HOUR) * QUARTER_HOUR;
  open(null, { from, until: from + 60 * MINUTE, on: [] });
});
part("earlier").addEventListener("click", () => show(local(-days())));
part("later").addEventListener("click", () => show(local(days())));
part("today").addEventListener("click", () => show(Date.now()));
// While a year is being typed, the field holds years such as 20, which are below its minimum.
part("day").addEventListener("change", () => part("day").validity.valid && show(parseDay(part("day").value)));
part("days").addEventListener("change", () => {
  grid.parentElement?.scrollTo({ left: 0 });
  show(local(0));
});
part("only").addEventListener("input", draw);
addEventListener("hashchange", followAddress);
document.addEventListener("anthill:change", () => load().then(dropStaleOffers));
document.addEventListener("anthill:booked", (event) => {
  if (event instanceof CustomEvent) include(event.detail);
  load();
  document.dispatchEvent(new Event("anthill:refresh"));
});
if (!followAddress()) turnTo(Date.now());
