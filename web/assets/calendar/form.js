// The form that books a reservation, and that shows, changes or releases an existing one.

import { newRequestId } from "../actions.js";
import { api, ApiError, base } from "../api.js";
import { confirmAction } from "../confirm.js";
import { days, grid, local, turnTo } from "./grid.js";
import { announce, button, counted, describe, element, explainRefusal, listed, mayChange, part, say, send, slotOf, startingAt, written } from "./reservations.js";
import { meanings, thisMinute, typed, ZONE } from "./times.js";

/**
 * @typedef {import("./reservations.js").Reservation} Reservation
 * @typedef {import("./reservations.js").Slot} Slot
 * @typedef {object} Draft What the form holds, from when it opens until it closes.
 * @property {Reservation | null} one The reservation as the form shows it, or null for a new one.
 * @property {Slot} slot The exact values behind the fields, which have no seconds and no UTC offset.
 * @property {number} openedAt
 * @property {Map<string, { id: number, unanswered?: string }>} requests For each route, the id that
 *   makes a retry safe, and the body of the first try that got no answer.
 * @property {string} warning
 * @property {boolean} isSending
 */

const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("booking"));
const form = /** @type {HTMLFormElement} */ (dialog.querySelector("form"));
const field = (/** @type {string} */ name) => /** @type {HTMLInputElement} */ (form.querySelector(`[name="${name}"]`));
const fault = part("fault");
const ENDS = /** @type {const} */ (["from", "until"]);

/** @type {Draft} */
let draft;

/** @param {Slot} slot */
function fill(slot) {
  draft.slot = slot;
  for (const end of ENDS) field(end).value = typed(slot[end]);
  field("on").value = slot.on.join(", ");
  say(fault);
}

/** @param {Reservation | null} one */
function present(one) {
  draft.one = one;
  const mode = !one ? "new" : mayChange(one) ? "own" : "other";
  for (const item of form.querySelectorAll("[data-for]")) item.toggleAttribute("hidden", !item.getAttribute("data-for")?.includes(mode));
  part("onward").hidden ||= !one?.series;
  part("booking-title").textContent = one ? `${one.id}: ${one.name}` : "Book";
  const about = one ? `${listed([one.holder, ...one.users])}: ${describe(one)}. ` : "";
  const profile = one?.url ? [" ", Object.assign(element("a", "", "Profile"), { href: `${base}/jobs/${one.id}` })] : [];
  part("about").replaceChildren(`${about}Times are in ${ZONE}.`, ...profile);
}

/**
 * @param {Reservation | null} one
 * @param {Slot} slot
 */
export function open(one, slot) {
  draft = { one, slot, openedAt: thisMinute(), requests: new Map(), warning: "", isSending: false };
  form.reset();
  present(one);
  fill(slot);
  say(part("refusal"));
  dialog.showModal();
}

/** Reads the times and the nodes. If the clocks skip or repeat a time, says so and returns null. */
function readSlot() {
  // The collector expands host lists such as `node[1-4]`, so the text is sent as it is.
  const slot = { ...draft.slot, on: [field("on").value.trim()].filter(Boolean) };
  for (const end of ENDS.filter((end) => field(end).value !== typed(draft.slot[end]))) {
    const times = meanings(field(end).value);
    if (times.length === 1) {
      slot[end] = times[0];
      continue;
    }
    const choices = times.map((time) => button(new Date(time).toLocaleTimeString(undefined, { hour: "numeric", minute: "2-digit", timeZoneName: "shortOffset" }), () => {
      draft.slot = { ...draft.slot, [end]: time };
      say(fault);
      field(end).focus();
    }));
    const time = `${field(end).value.replace("T", " ")} in ${ZONE}`;
    say(fault, times.length > 0 ? `The clocks go back, so ${time} happens twice. Which do you mean?` : `The clocks go forward past ${time}, so choose another time.`, ...choices);
    return null;
  }
  return slot;
}

/**
 * Sends a request under the same id as any earlier try that may have arrived.
 * @param {Draft} own
 * @param {string} route
 * @param {object} body
 */
async function sendOnce(own, route, body) {
  const request = own.requests.get(route) ?? { id: newRequestId() };
  own.requests.set(route, request);
  const path = own.one ? `/${own.one.id}/${route}` : "";
  try {
    const all = await send(path, { ...body, request_id: request.id, if_sequence: own.one?.sequence });
    if (request.unanswered && request.unanswered !== JSON.stringify(body)) own.warning = "Your first try may have arrived, in which case your later edits were not applied.";
    own.requests.delete(route);
    return all;
  } catch (error) {
    if (error instanceof ApiError && (error.status === 0 || error.status >= 500)) request.unanswered ??= JSON.stringify(body);
    throw error;
  }
}

/**
 * @param {Draft} own
 * @param {Slot} slot
 */
function book(own, slot) {
  const number = (/** @type {string} */ name, unit = 1) => (field(name).value ? Math.round(Number(field(name).value) * unit) : undefined);
  const every = field("every").value;
  return sendOnce(own, "book", {
    ...written(slot),
    // A start that has passed while the form was open means "now". An earlier one is a mistake.
    may_start_late: slot.from >= Math.min(own.openedAt, own.slot.from),
    name: field("name").value,
    cpus: number("cpus"),
    all_cpus: !field("cpus").value,
    memory_bytes: number("memory", 2 ** 30),
    gpus: number("gpus"),
    users: field("users").value.split(/[\s,;]+/).filter(Boolean),
    group: field("group").value.trim().toLowerCase() || undefined,
    maintenance: field("maintenance")?.checked,
    repeat: every ? { every, times: number("times"), zone: ZONE } : undefined,
  });
}

/**
 * Returns the values of the slot that the user has edited.
 * @param {Reservation} one
 * @param {Slot} slot
 * @returns {Partial<Slot>}
 */
function edits(one, slot) {
  const old = { ...slotOf(one), on: [slotOf(one).on.join(", ")] };
  return Object.fromEntries(/** @type {const} */ ([...ENDS, "on"]).filter((key) => `${slot[key]}` !== `${old[key]}`).map((key) => [key, slot[key]]));
}

/**
 * @param {Draft} own
 * @param {Reservation} one
 * @param {Slot} slot
 */
async function save(own, one, slot) {
  const handOver = { to: field("to").value.trim(), onward: field("onward").checked };
  if (Object.keys(edits(one, slot)).length > 0) {
    [own.one] = await sendOnce(own, "move", written(slot));
    if (own === draft) {
      present(own.one);
      fill(slotOf(own.one));
    }
  }
  return handOver.to ? sendOnce(own, "hand-over", handOver) : [own.one ?? one];
}

/**
 * Says what releasing a reservation would destroy, which may be nothing.
 * @param {Reservation} one
 * @param {boolean} onward
 */
async function losses({ state, jobs: { running, waiting } = { running: [], waiting: 0 } }, onward) {
  // The name of another user's job is hidden.
  const named = await Promise.all(running.slice(0, 5).map((id) => api(`jobs/${id}`).then(({ name }) => `${id} (${name})`, () => id)));
  return [
    state === "active" && "It ends now.",
    running.length > 0 && `This kills the running ${running.length === 1 ? "job" : "jobs"} ${listed(named, running.length)}.`,
    waiting > 0 && `${counted(waiting, "job")} waiting for it will be cancelled, unless a later occurrence remains.`,
    onward && "Its later occurrences are released too, and the jobs that wait for them are cancelled.",
  ].filter(Boolean).join(" ");
}

/**
 * @param {Draft} own
 * @param {Reservation} one
 */
async function release(own, one) {
  const onward = field("onward").checked;
  const detail = await losses(await api(`reservations/${one.id}`), onward);
  const isAgreed = !detail || (await confirmAction({ title: `Release ${one.id}, ${one.name}?`, detail, verb: "Release" }));
  return isAgreed ? sendOnce(own, "release", { onward }) : null;
}

/**
 * Explains a refusal. If the reservation has been changed elsewhere, the form shows it as it now is,
 * with the user's own edits on top.
 * @param {Draft} own
 * @param {unknown} error
 * @param {Slot} slot
 */
async function refused(own, error, slot) {
  const isInvalid = error instanceof ApiError && error.status === 400;
  /** @type {Reservation | null} */
  const current = own.one && isInvalid ? await api(`reservations/${own.one.id}`).catch(() => null) : null;
  if (own !== draft || !dialog.open) return say(part("refusal"), ...explainRefusal(error, (from) => open(own.one, startingAt(slot, from))));
  if (own.one && current && current.sequence !== own.one.sequence) {
    fill({ ...slotOf(current), ...edits(own.one, slot) });
    present(current);
  }
  const take = (/** @type {number} */ from) => {
    fill({ ...startingAt(slot, from), on: [field("on").value] });
    /** @type {HTMLElement | null} */ (form.querySelector(".primary:not([hidden])"))?.focus();
  };
  const retry = error instanceof ApiError && error.status === 0 ? [" It is safe to try again."] : [];
  say(fault, ...explainRefusal(error, take, !own.one && field("every").value !== ""), ...retry);
}

/**
 * @param {Draft} own
 * @param {boolean} isRelease
 */
async function submit(own, isRelease) {
  const slot = isRelease ? own.slot : readSlot();
  if (!slot) return;
  own.isSending = true;
  try {
    const all = await (!own.one ? book(own, slot) : isRelease ? release(own, own.one) : save(own, own.one, slot));
    if (!all) return;
    announce(all, own.warning);
    if (own === draft) dialog.close();
    const { from, until } = slotOf(all[0]);
    if (!isRelease && (until <= local(0) || from >= local(days()))) turnTo(from);
  } catch (error) {
    await refused(own, error, slot);
  } finally {
    own.isSending = false;
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  // Enter presses the first button, which is Book, even where the form shows Save instead.
  const action = event.submitter?.getAttribute("value");
  if (action === "close") dialog.close();
  else if (!draft.isSending) submit(draft, action === "release");
});
// The second click of a double click on a lane would land on whichever button has opened under it.
form.addEventListener("click", (event) => event.detail > 1 && event.target instanceof HTMLButtonElement && event.preventDefault());
// The reservation's element that opened the form may have been redrawn since, and then cannot get the focus back.
dialog.addEventListener("close", () => {
  const block = grid.querySelector(`[data-id="${draft.one?.id}"]`) ?? part("book");
  if (block instanceof HTMLElement && document.activeElement === document.body) block.focus({ preventScroll: true });
});
