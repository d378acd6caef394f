// Fetches the reservations of the days that are shown, and draws each as a *block* in its node's row, which is called a *lane*.

import { api } from "../api.js";
import { element, isMember, isOver, mayChange, part, size, slotOf } from "./reservations.js";
import { shown, typed, ZONE } from "./times.js";

/**
 * @typedef {import("./reservations.js").Reservation} Reservation
 * @typedef {import("./reservations.js").NodeAllocation} NodeAllocation
 * @typedef {import("./reservations.js").Slot} Slot
 * @typedef {{ name: string, cpus: number, gpus: number }} Node
 */

const MAX_LANES = 200;
const ROW_REM = 1.6;
/** The width of the shortest block, as a share of its lane's. */
const LEAST_SHARE = 0.005;

export const grid = part("calendar");

let firstDay = new Date();
/** @type {Node[]} */
let nodes = [];
/** @type {Reservation[]} */
let reservations = [];
let isFrozen = false;
let drawn = "";
/** Counts the fetches, so that a slow answer cannot replace a newer one. */
let fetches = 0;
let newestAnswer = 0;

/** The time that is `days` and `hours` after the first midnight. A day may have 23 or 25 hours. */
export const local = (/** @type {number} */ days, hours = 0) => +new Date(firstDay.getFullYear(), firstDay.getMonth(), firstDay.getDate() + days, hours);
export const days = () => Number(part("days").value);
export const find = (/** @type {string | undefined} */ id) => reservations.find((one) => one.id === id);
const share = (/** @type {number} */ time) => Math.min(1, Math.max(0, (time - local(0)) / (local(days()) - local(0))));

/**
 * Returns where a slot's block begins and ends, as shares of its lane.
 * @param {Slot} slot
 */
function extent({ from, until }) {
  const left = Math.min(share(from), 1 - LEAST_SHARE);
  return { left, right: Math.max(share(until), left + LEAST_SHARE) };
}

/**
 * @param {HTMLElement} block
 * @param {Slot} slot
 */
export function place(block, slot) {
  const { left, right } = extent(slot);
  Object.assign(block.style, { left: `${100 * left}%`, width: `${100 * (right - left)}%` });
  return block;
}

/**
 * @param {Reservation} one
 * @param {NodeAllocation} allocation
 */
function block(one, allocation) {
  const label = `${one.holder}: ${one.name}${one.whole_nodes ? "" : ` (${size(allocation)})`}`;
  const made = element("button", "slot", label);
  const marks = { own: isMember(one), maintenance: one.maintenance, over: isOver(one), intruded: one.intrusions.length > 0, movable: mayChange(one) };
  for (const [mark, isOn] of Object.entries(marks)) made.classList.toggle(mark, isOn);
  if (marks.movable) made.append(element("span", "edge"));
  made.dataset.id = one.id;
  made.title = made.ariaLabel = `${label}, ${one.id} on ${allocation.node}, ${shown(one.from)} to ${shown(one.until)}`;
  return made;
}

/**
 * Blocks that would overlap on the screen go in separate rows, even if their times do not overlap.
 * @param {Node} node
 * @param {{ one: Reservation, slot: Slot, allocation: NodeAllocation }[]} entries The earliest first.
 */
function lane(node, entries) {
  /** @type {number[]} Where each row is free again. */
  const rows = [];
  const blocks = entries.map(({ one, slot, allocation }) => {
    const { left, right } = extent(slot);
    const isAfterOthers = rows.every((end) => end <= left);
    const free = rows.findIndex((end) => end <= left);
    const row = free < 0 ? rows.length : free;
    rows[row] = right;
    return { made: place(block(one, allocation), slot), left, right, row, mayFill: one.whole_nodes && isAfterOthers };
  });
  const count = Math.max(2, rows.length);
  blocks.forEach(({ made, right, row, mayFill }, n) => {
    const fills = mayFill && right <= (blocks[n + 1]?.left ?? 1);
    Object.assign(made.style, { top: `calc(${(100 * row) / count}% + 2px)`, height: `calc(${fills ? 100 : 100 / count}% - 4px)` });
  });
  const made = element("div", "lane", ...blocks.map(({ made }) => made));
  made.dataset.node = node.name;
  made.style.minHeight = `${count * ROW_REM}rem`;
  return [element("div", "node", node.name, element("small", "", size(node))), made];
}

/** @param {Node[]} shownNodes */
function lanes(shownNodes) {
  /** @type {Map<string, Parameters<typeof lane>[1]>} */
  const entries = new Map(shownNodes.map(({ name }) => [name, []]));
  for (const one of reservations) {
    const slot = slotOf(one);
    if (slot.until <= local(0) || slot.from >= local(days())) continue;
    for (const allocation of one.allocation) entries.get(allocation.node)?.push({ one, slot, allocation });
  }
  return shownNodes.flatMap((node) => lane(node, entries.get(node.name) ?? []));
}

function ruler() {
  const isDay = days() === 1;
  const ticks = Array.from({ length: isDay ? 12 : 7 }, (_, n) => {
    const time = isDay ? local(0, 2 * n) : local(n);
    const tick = element("span", "", new Date(time).toLocaleString(undefined, isDay ? { hour: "numeric" } : { weekday: "short", day: "numeric" }));
    tick.style.left = `${100 * share(time)}%`;
    return tick;
  });
  return element("div", "ruler", ...ticks);
}

export function draw() {
  const wanted = nodes.filter((node) => node.name.includes(part("only").value.trim().toLowerCase()));
  const state = JSON.stringify([local(0), days(), wanted, reservations]);
  grid.style.setProperty("--past", `${100 * share(Date.now())}%`);
  if (isFrozen || state === drawn) return;
  drawn = state;
  const period = new Intl.DateTimeFormat(undefined, { dateStyle: days() === 1 ? "full" : "medium" });
  part("period").textContent = `${period.formatRange(local(0), local(days() - 1))}, in ${ZONE}`;
  const note = wanted.length > MAX_LANES ? `And ${wanted.length - MAX_LANES} more nodes; search by name to see them.`
    : wanted.length === 0 && nodes.length > 0 ? "No node has that in its name." : "";
  const focused = document.activeElement?.closest("#calendar .slot");
  const sameBlock = `[data-node="${focused?.parentElement?.dataset.node}"] [data-id="${focused?.getAttribute("data-id")}"]`;
  grid.style.setProperty("--tick", `${100 / (days() === 1 ? 24 : 7)}%`);
  grid.replaceChildren(element("div", "corner"), ruler(), ...lanes(wanted.slice(0, MAX_LANES)), ...(note ? [element("p", "quiet", note)] : []));
  if (focused) /** @type {HTMLElement | null} */ (grid.querySelector(sameBlock))?.focus({ preventScroll: true });
}

/**
 * Pauses or resumes drawing. A redraw during a drag would replace the elements under the pointer.
 * @param {boolean} isOn
 */
export function freeze(isOn) {
  isFrozen = isOn;
}

/** @param {Reservation[]} all */
function adopt(all) {
  reservations = all.filter((one) => !isOver(one) || Date.parse(one.changed_at) > Date.parse(one.from));
  draw();
}

/**
 * Shows the user's own change at once, so that their next one does not start from an outdated copy.
 * @param {Reservation[]} changed
 */
export function include(changed) {
  newestAnswer = ++fetches;
  const others = reservations.filter((one) => !changed.some(({ id }) => id === one.id));
  adopt([...others, ...changed].sort((a, b) => Date.parse(a.from) - Date.parse(b.from)));
}

/** A failure leaves the grid as it is. The page's own refresh says that it is out of date. */
export async function load() {
  const number = ++fetches;
  const period = () => `from=${new Date(local(0)).toISOString()}&to=${new Date(local(days())).toISOString()}`;
  const asked = period();
  const answers = await Promise.all([nodes.length > 0 ? nodes : api("nodes"), api(`reservations?${asked}`)]).catch(() => null);
  if (!answers || asked !== period() || number < newestAnswer) return;
  newestAnswer = number;
  nodes = answers[0];
  adopt(answers[1]);
}

/**
 * Shows the days that begin with the one that holds this time. On a narrow screen, it also scrolls
 * to that time.
 * @param {number} time
 */
export async function turnTo(time) {
  firstDay = new Date(time);
  // Setting the field's value would interrupt a date that is being typed there.
  if (part("day").value !== typed(time).slice(0, 10)) part("day").value = typed(time).slice(0, 10);
  await load();
  const width = grid.querySelector(".ruler")?.clientWidth ?? 0;
  if (time > local(0)) grid.parentElement?.scrollTo({ left: (share(time) - 1 / 24) * width });
}
