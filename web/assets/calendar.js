// The reservation calendar. Draws nodes against time in the browser's time zone, and books
// reservations by dragging or through a form.

/**
 * @typedef {{ name: string, cpus: number, gpus: number }} Node
 * @typedef {{ node: string, cpus: number, gpus: number }} NodeAllocation
 * @typedef {{ id: string, series: string | null, name: string, holder: string, users: string[], state: string,
 *   from: string, until: string, whole_nodes: boolean, maintenance: boolean, allocation: NodeAllocation[],
 *   intrusions: unknown[], displaced: Displaced[], url: string | null }} Reservation
 * @typedef {{ node: string, with: string, holder: string | null, from: string | null, until: string | null,
 *   free_from: string[] }} Conflict
 * @typedef {{ id: string, user: string, outcome: string }} Displaced
 * @typedef {{ error: string, clash?: Conflict }} ErrorBody
 * @typedef {{ from: number, until: number, on: string[] }} Slot A period in Unix milliseconds, and its nodes.
 */

const MINUTE = 60_000;
const MAX_LANES = 200;
const ROW_REM = 1.6;

const part = (/** @type {string} */ id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
const grid = part("calendar");
const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("booking"));
const form = /** @type {HTMLFormElement} */ (dialog.querySelector("form"));
const field = (/** @type {string} */ name) => /** @type {HTMLInputElement} */ (form.querySelector(`[name="${name}"]`));

let firstDay = new Date();
/** @type {Node[]} */
let nodes = [];
/** @type {Reservation[]} */
let reservations = [];
/** @type {Reservation | null} The reservation being edited in the form. */
let opened = null;
let isDragging = false;
let drawn = "";

/**
 * @param {string} tag
 * @param {string} className
 * @param {(string | Element)[]} content
 */
function element(tag, className, ...content) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...content);
  return made;
}

/** The time that is `days` and `hours` after the first midnight. A day may have 23 or 25 hours. */
const local = (/** @type {number} */ days, hours = 0) => +new Date(firstDay.getFullYear(), firstDay.getMonth(), firstDay.getDate() + days, hours);
const days = () => Number(part("days").value);
const share = (/** @type {number} */ time) => Math.min(1, Math.max(0, (time - local(0)) / (local(days()) - local(0))));
const shown = (/** @type {number | string} */ time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
const clock = (/** @type {number} */ time) => new Date(time).toLocaleTimeString(undefined, { timeStyle: "short" });
const typed = (/** @type {number} */ time) => new Date(time - new Date(time).getTimezoneOffset() * MINUTE).toISOString().slice(0, 16);
const names = (/** @type {string} */ text) => text.split(/[\s,;]+/).filter(Boolean);
const counted = (/** @type {number} */ count, /** @type {string} */ noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const size = (/** @type {Node | NodeAllocation} */ { cpus, gpus }) => counted(cpus, "CPU") + (gpus ? `, ${counted(gpus, "GPU")}` : "");
const isOver = (/** @type {Reservation} */ one) => ["ended", "released"].includes(one.state);
const mayChange = (/** @type {Reservation} */ one) => !isOver(one) && (one.holder === grid.dataset.user || "admin" in grid.dataset);
const slotOf = (/** @type {Reservation} */ one) => ({ from: Date.parse(one.from), until: Date.parse(one.until), on: one.allocation.map((allocation) => allocation.node) });
const written = (/** @type {Slot} */ { from, until, on }) => ({ from: new Date(from), until: new Date(until), on });

/**
 * @param {HTMLElement} block
 * @param {Slot} slot
 */
function place(block, { from, until }) {
  Object.assign(block.style, { left: `${100 * share(from)}%`, width: `${100 * (share(until) - share(from))}%` });
  return block;
}

/** @param {Node} node */
function lane(node) {
  /** @type {number[]} When each row is free again. */
  const rows = [];
  const blocks = reservations.flatMap((one) => {
    const [allocation, slot] = [one.allocation.find((allocation) => allocation.node === node.name), slotOf(one)];
    if (!allocation) return [];
    const free = rows.findIndex((end) => end <= slot.from);
    const row = free < 0 ? rows.length : free;
    rows[row] = slot.until;
    const label = `${one.holder}: ${one.name}${one.whole_nodes ? "" : ` (${size(allocation)})`}`;
    const block = place(element("button", "slot", label), slot);
    const marks = { own: [one.holder, ...one.users].includes(grid.dataset.user ?? ""), maintenance: one.maintenance, over: isOver(one), intruded: one.intrusions.length > 0, movable: mayChange(one) };
    for (const [mark, isOn] of Object.entries(marks)) block.classList.toggle(mark, isOn);
    if (marks.movable) block.append(element("span", "edge"));
    [block.dataset.id, block.title] = [one.id, `${one.id}, ${label}, ${shown(one.from)} to ${shown(one.until)}`];
    return [{ block, row, isWhole: one.whole_nodes }];
  });
  const count = Math.max(2, rows.length);
  for (const { block, row, isWhole } of blocks) {
    Object.assign(block.style, { top: `calc(${(100 * row) / count}% + 2px)`, height: `calc(${isWhole ? 100 : 100 / count}% - 4px)` });
  }
  const made = element("div", "lane", ...blocks.map(({ block }) => block));
  [made.dataset.node, made.style.minHeight] = [node.name, `${count * ROW_REM}rem`];
  return [element("div", "node", node.name, element("small", "", size(node))), made];
}

function draw() {
  const wanted = nodes.filter((node) => node.name.includes(part("only").value.trim().toLowerCase()));
  const state = JSON.stringify([local(0), days(), wanted, reservations]);
  grid.style.setProperty("--past", `${100 * share(Date.now())}%`);
  if (isDragging || state === drawn) return;
  drawn = state;
  const isDay = days() === 1;
  const ticks = Array.from({ length: isDay ? 12 : 7 }, (_, n) => {
    const time = isDay ? local(0, 2 * n) : local(n);
    const tick = element("span", "", isDay ? clock(time) : new Date(time).toLocaleDateString(undefined, { weekday: "short", day: "numeric" }));
    tick.style.left = `${100 * share(time)}%`;
    return tick;
  });
  const period = new Intl.DateTimeFormat(undefined, { dateStyle: isDay ? "full" : "medium" });
  part("period").textContent = period.formatRange(local(0), local(days() - 1));
  const rest = wanted.length > MAX_LANES ? [element("p", "quiet", `And ${wanted.length - MAX_LANES} more nodes; search by name to see them.`)] : [];
  grid.style.setProperty("--tick", `${100 / (isDay ? 24 : 7)}%`);
  grid.replaceChildren(element("div", ""), element("div", "ruler", ...ticks), ...wanted.slice(0, MAX_LANES).flatMap(lane), ...rest);
}

async function load() {
  const read = async (/** @type {string} */ path) => {
    const response = await fetch(`${grid.dataset.api}/${path}`).catch(() => null);
    return response?.ok ? response.json() : null;
  };
  const period = () => `from=${local(0) / 1000}&to=${local(days()) / 1000}`;
  const asked = period();
  const [all, booked] = await Promise.all([nodes.length ? nodes : read("nodes"), read(`reservations?${asked}`)]);
  if (!all || !booked || asked !== period()) return;
  nodes = all;
  reservations = booked.filter((/** @type {Reservation & { changed_at: string }} */ one) => !isOver(one) || Date.parse(one.changed_at) > Date.parse(one.from));
  draw();
}

/** @param {Reservation[]} booked */
function tellDisplaced(booked) {
  const displaced = booked.filter((one) => !isOver(one)).flatMap((one) => one.displaced);
  const each = displaced.map(({ id, user, outcome }) => `${id.startsWith("r") ? "reservation" : "job"} ${id} of ${user} (${outcome})`);
  part("displaced").hidden = each.length === 0;
  part("displaced").textContent = `The maintenance displaces ${each.join(", ")}.`;
}

/**
 * @param {string} path
 * @param {object} body
 * @returns {Promise<ErrorBody | null>}
 */
async function send(path, body) {
  const key = grid.dataset.key || localStorage.getItem("anthill-key");
  if (!key) return { error: "To book from this browser, sign in with a fresh link from `anthill open`" };
  const request = { method: "POST", headers: { "X-Anthill-Key": key }, body: JSON.stringify(body) };
  const response = await fetch(`${grid.dataset.api}/reservations${path}`, request).catch(() => null);
  if (response?.ok) tellDisplaced([await response.json()].flat());
  await load();
  document.dispatchEvent(new Event("anthill:refresh"));
  return response?.ok ? null : ((await response?.json().catch(() => null)) ?? { error: "The collector does not answer" });
}

/**
 * @param {HTMLElement} box
 * @param {ErrorBody | null} failure
 * @param {(from: number) => void} choose Called with the free start time that the user picks.
 */
function explain(box, failure, choose) {
  box.hidden = !failure;
  if (!failure) return;
  const conflict = failure.clash;
  const words = !conflict ? failure.error
    : conflict.holder ? `${conflict.holder} has booked ${conflict.node} from ${shown(conflict.from ?? 0)} to ${shown(conflict.until ?? 0)}`
    : `Job ${conflict.with} on ${conflict.node} ${conflict.until ? `may run until ${shown(conflict.until)}` : "has no time limit"}`;
  const choices = (conflict?.free_from ?? []).map((start) => {
    const from = Math.ceil(Date.parse(start) / MINUTE) * MINUTE;
    return Object.assign(element("button", "", shown(from)), { type: "button", onclick: () => choose(from) });
  });
  box.replaceChildren(`${words}.${choices.length ? " It is free from:" : ""}`, ...choices);
}

/** @param {Slot} slot */
function fill({ from, until, on }) {
  [field("from").value, field("until").value, field("on").value] = [typed(from), typed(until), on.join(", ")];
  part("fault").hidden = true;
}

/**
 * @param {Reservation | null} one
 * @param {Slot} slot
 */
function open(one, slot) {
  opened = one;
  form.reset();
  const mode = !one ? "new" : mayChange(one) ? "own" : "other";
  for (const item of form.querySelectorAll("[data-for]")) item.toggleAttribute("hidden", !item.getAttribute("data-for")?.includes(mode));
  part("onward").hidden ||= !one?.series;
  part("booking-title").textContent = one ? `${one.id}: ${one.name}` : "Book";
  const profile = one?.url ? [" ", Object.assign(element("a", "", "Profile"), { href: `jobs/${one.id}` })] : [];
  const about = one ? `Held by ${[one.holder, ...one.users].join(", ")}, from ${shown(one.from)} to ${shown(one.until)}.` : "";
  part("about").replaceChildren(about, ...profile);
  fill(slot);
  dialog.showModal();
}

/** @param {string} action */
async function act(action) {
  const slot = { from: +new Date(field("from").value), until: +new Date(field("until").value), on: names(field("on").value) };
  const number = (/** @type {string} */ name, unit = 1) => (field(name).value ? Math.round(Number(field(name).value) * unit) : undefined);
  const [onward, to, every] = [field("onward").checked, field("to").value.trim(), field("every").value];
  let failure = null;
  if (action === "book") {
    failure = await send("", {
      ...written(slot),
      name: field("name").value,
      cpus: number("cpus"),
      memory_bytes: number("memory", 2 ** 30),
      gpus: number("gpus"),
      users: names(field("users").value),
      group: field("group").value.trim().toLowerCase() || undefined,
      maintenance: field("maintenance")?.checked,
      repeat: every ? { every, times: number("times"), zone: Intl.DateTimeFormat().resolvedOptions().timeZone } : undefined,
    });
  } else if (opened && action === "release") {
    failure = await send(`/${opened.id}/release`, { onward });
  } else if (opened && action === "save") {
    // The form has no seconds, so an unedited time keeps its original value.
    const old = slotOf(opened);
    const [from, until] = [[old.from, slot.from], [old.until, slot.until]].map(([was, is]) => (typed(was) === typed(is) ? was : is));
    if (JSON.stringify(old) !== JSON.stringify({ from, until, on: slot.on })) failure = await send(`/${opened.id}/move`, written({ ...slot, from, until }));
    if (to) failure ??= await send(`/${opened.id}/hand-over`, { to, onward });
  }
  explain(part("fault"), failure, (from) => fill({ ...slot, from, until: from + slot.until - slot.from }));
  if (!failure) dialog.close();
}

/**
 * @param {Reservation} one
 * @param {Slot} slot
 */
async function move(one, slot) {
  const failure = await send(`/${one.id}/move`, written(slot));
  explain(part("refusal"), failure, (from) => move(one, { ...slot, from, until: from + slot.until - slot.from }));
}

/** @param {PointerEvent} down */
function drag(down) {
  const target = /** @type {HTMLElement} */ (down.target);
  const lanes = [...grid.querySelectorAll("div")].filter((one) => one.matches(".lane"));
  const one = reservations.find((one) => one.id === target.closest("button")?.dataset.id);
  if (down.button !== 0 || !target.closest(".lane") || (one && !mayChange(one))) return;
  const step = (days() === 1 ? 15 : 60) * MINUTE;
  const point = (/** @type {PointerEvent} */ { clientX, clientY }) => {
    const { left, width } = lanes[0].getBoundingClientRect();
    const row = Math.max(0, lanes.findLastIndex((lane) => lane.getBoundingClientRect().top <= clientY));
    return { row, steps: (Math.min(1, Math.max(0, (clientX - left) / width)) * (local(days()) - local(0))) / step };
  };
  const start = point(down);
  const slotAt = (/** @type {PointerEvent} */ event) => {
    const end = point(event);
    const on = lanes.slice(Math.min(start.row, end.row), Math.max(start.row, end.row) + 1).map((lane) => lane.dataset.node ?? "");
    if (!one) {
      const [first, last] = [Math.floor(Math.min(start.steps, end.steps)), Math.floor(Math.max(start.steps, end.steps)) + 1];
      const from = Math.max(local(0) + first * step, Math.floor(Date.now() / MINUTE) * MINUTE);
      return { from, until: Math.max(local(0) + last * step, from + MINUTE), on };
    }
    const [old, shift] = [slotOf(one), Math.round(end.steps - start.steps) * step];
    if (target.matches(".edge")) return { ...old, until: Math.max(old.until + shift, old.from + MINUTE) };
    return { from: old.from + shift, until: old.until + shift, on: old.on.length === 1 ? [lanes[end.row].dataset.node ?? ""] : old.on };
  };
  const listening = new AbortController();
  const preview = (/** @type {Slot | null} */ slot) => {
    grid.querySelectorAll(".draft").forEach((draft) => draft.remove());
    for (const lane of lanes) {
      if (slot?.on.includes(lane.dataset.node ?? "")) lane.append(place(element("div", "slot draft", `${clock(slot.from)} to ${clock(slot.until)}`), slot));
    }
  };
  const finish = (/** @type {PointerEvent} */ event) => {
    const slot = event.type === "pointerup" && slotAt(event);
    listening.abort();
    preview(null);
    isDragging = false;
    if (slot && !one) open(null, slot);
    else if (slot && one && JSON.stringify(slot) !== JSON.stringify(slotOf(one))) {
      // Ignore the click event that follows the drag.
      addEventListener("click", (click) => click.stopPropagation(), { capture: true, signal: AbortSignal.timeout(0) });
      move(one, slot);
    }
  };
  isDragging = true;
  addEventListener("pointermove", (event) => preview(slotAt(event)), listening);
  addEventListener("pointerup", finish, listening);
  addEventListener("pointercancel", finish, listening);
}

/** @param {Date} day */
function turnTo(day) {
  firstDay = day;
  load();
}

grid.addEventListener("pointerdown", drag);
grid.addEventListener("click", ({ target }) => {
  const one = reservations.find((one) => target instanceof Element && one.id === target.closest("button")?.dataset.id);
  if (one) open(one, slotOf(one));
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  // Enter presses the first button, which is "book", even when that is hidden. For an existing
  // reservation, treat that as "save".
  const action = event.submitter?.getAttribute("value") ?? "close";
  act(opened && action === "book" ? "save" : action);
});
part("book").addEventListener("click", () => {
  const from = Math.ceil(Math.max(Date.now(), local(0, 9)) / (15 * MINUTE)) * 15 * MINUTE;
  open(null, { from, until: from + 60 * MINUTE, on: [] });
});
part("earlier").addEventListener("click", () => turnTo(new Date(local(-days()))));
part("later").addEventListener("click", () => turnTo(new Date(local(days()))));
part("today").addEventListener("click", () => turnTo(new Date()));
part("days").addEventListener("change", load);
part("only").addEventListener("input", draw);
document.addEventListener("anthill:change", load);
load();

export {};
