// What the calendar's parts share: the shape of a reservation, and how to ask for a change to one.

import { explain, showOutcome } from "../actions.js";
import { api, ApiError } from "../api.js";
import { shown } from "./times.js";

/**
 * @typedef {{ node: string, cpus: number, gpus: number }} NodeAllocation
 * @typedef {{ id: string, user: string, outcome: string }} Displaced
 * @typedef {{ id: string, series: string | null, name: string, holder: string, users: string[], state: string,
 *   from: string, until: string, whole_nodes: boolean, maintenance: boolean, allocation: NodeAllocation[],
 *   intrusions: unknown[], displaced: Displaced[], sequence: number, changed_at: string, url: string | null,
 *   jobs?: { running: string[], waiting: number } }} Reservation
 * @typedef {{ node: string, with: string, holder: string | null, from: string | null, until: string | null,
 *   free_from: string[] }} Conflict
 * @typedef {{ from: number, until: number, on: string[] }} Slot A period in Unix milliseconds, and its nodes.
 */

export const part = (/** @type {string} */ id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
export const counted = (/** @type {number} */ count, /** @type {string} */ noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const size = (/** @type {{ cpus: number, gpus: number }} */ { cpus, gpus }) => counted(cpus, "CPU") + (gpus ? `, ${counted(gpus, "GPU")}` : "");
/** Lists up to five names, and counts the rest. */
export const listed = (/** @type {string[]} */ names, count = names.length) => names.slice(0, 5).join(", ") + (count > 5 ? ` and ${count - 5} more` : "");

const viewer = part("calendar").dataset;
export const isOver = (/** @type {Reservation} */ one) => ["ended", "released"].includes(one.state);
export const isMember = (/** @type {Reservation} */ one) => [one.holder, ...one.users].includes(viewer.user ?? "");
export const mayChange = (/** @type {Reservation} */ one) => !isOver(one) && (one.holder === viewer.user || "admin" in viewer);
export const slotOf = (/** @type {Reservation} */ one) => ({ from: Date.parse(one.from), until: Date.parse(one.until), on: one.allocation.map(({ node }) => node) });
export const startingAt = (/** @type {Slot} */ slot, /** @type {number} */ from) => ({ ...slot, from, until: from + slot.until - slot.from });
export const written = (/** @type {Slot} */ { from, until, on }) => ({ from: new Date(from), until: new Date(until), on });

/** @param {Reservation} one */
export function describe(one) {
  const each = one.whole_nodes || one.allocation.length === 0 ? "" : ` (${size(one.allocation[0])})`;
  return `${listed(slotOf(one).on)}${each} from ${shown(one.from)} to ${shown(one.until)}`;
}

/**
 * @param {string} tag
 * @param {string} className
 * @param {(string | Element)[]} content
 */
export function element(tag, className, ...content) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...content);
  return made;
}

export const button = (/** @type {string} */ label, /** @type {() => unknown} */ onclick) => Object.assign(element("button", "", label), { type: "button", onclick });

/**
 * Shows a message in a box, or hides the box if there is none.
 * @param {HTMLElement} box
 * @param {(string | Element)[]} message
 */
export function say(box, ...message) {
  box.replaceChildren(...message);
  box.hidden = message.length === 0;
  if (!box.hidden) box.scrollIntoView({ block: "nearest" });
}

/**
 * Books or changes a reservation, and returns its occurrences as they now are.
 * @param {string} path The route under /api/v1/reservations.
 * @param {object} body
 * @returns {Promise<Reservation[]>}
 * @throws {ApiError}
 */
export async function send(path, body) {
  /** @type {Reservation[]} */
  let all = [];
  try {
    all = [await api(`reservations${path}`, { method: "POST", body })].flat();
    const displaced = all.filter((one) => !isOver(one)).flatMap((one) => one.displaced);
    const each = displaced.map(({ id, user, outcome }) => `${id.startsWith("r") ? "reservation" : "job"} ${id} of ${user} (${outcome})`);
    say(part("displaced"), ...(each.length > 0 ? [`The maintenance displaces ${each.join(", ")}.`] : []));
    return all;
  } finally {
    document.dispatchEvent(new CustomEvent("anthill:booked", { detail: all }));
  }
}

/**
 * Tells the user what a reservation now is.
 * @param {Reservation[]} occurrences
 * @param {string} warning
 */
export function announce([first, ...later], warning = "") {
  const repeats = later.length > 0 ? `, and ${counted(later.length, "more time")}` : "";
  const news = isOver(first) ? `Released ${first.id}.` : `${first.holder} has ${describe(first)}${repeats}, as ${first.id}.`;
  showOutcome(warning ? "warning" : "fine", `${news} ${warning}`.trim());
}

/**
 * Puts a refusal into words. A conflict comes with a button for each start that would be accepted.
 * @param {unknown} error
 * @param {(from: number) => unknown} choose
 */
export function explainRefusal(error, choose, isSeries = false) {
  if (!(error instanceof ApiError) || error.needsSignIn || !error.body) return explain(error);
  /** @type {Conflict | undefined} */
  const conflict = error.body.clash;
  if (!conflict) return [`That did not work: ${error.message}.`];
  const { holder, node, from, until, free_from: starts } = conflict;
  const cause = holder ? `${holder} has booked ${node} from ${shown(from ?? 0)} to ${shown(until ?? 0)}.`
    : `Job ${conflict.with} on ${node} ${until ? `may run until ${shown(until)}` : "has no time limit"}.`;
  const offer = starts.length === 0 ? "" : isSeries ? " The whole series is free if it starts at:" : " It is free from:";
  return [cause + offer, ...starts.map((start) => button(shown(start), () => choose(Date.parse(start))))];
}
