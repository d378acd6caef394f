// Applies the choice of a clock, rank, thread, step, command or period to the functions and the flame graph.
// A served page keeps the choice in its query, and fetches itself again. A saved report keeps it in
// the fragment, and has each view that it offers in a compressed template.

const savedViews = document.getElementById("saved-views");

/** @returns {HTMLSelectElement[]} */
function menus() {
  return [...document.querySelectorAll("#selection select")].filter((menu) => menu instanceof HTMLSelectElement);
}

/** @param {string} name */
function menu(name) {
  return menus().find((one) => one.name === name);
}

/**
 * Ensures that the two ranks in a comparison differ.
 * @param {HTMLSelectElement} changed
 */
function pairRanks(changed) {
  const [rank, against] = [menu("rank"), menu("against")];
  if (!rank || !against?.value || (rank.value && rank.value !== against.value)) return;
  if (changed !== against) against.value = "";
  else rank.value = [rank.dataset.busiest, ...[...rank.options].map(({ value }) => value)].find((value) => value && value !== against.value) ?? "";
}

/** The menus that select a saved report's ranks, its threads and its periods. */
const SAVED_PARTS = [["rank", "against"], ["thread"], ["period"]];

/**
 * Clears the other kinds of part, since a saved report has no view that combines two.
 * @param {HTMLSelectElement} changed
 */
function selectOnly(changed) {
  if (!changed.value || changed.name === "clock") return;
  const others = SAVED_PARTS.filter((names) => !names.includes(changed.name)).flat();
  for (const one of menus().filter(({ name }) => others.includes(name))) one.value = "";
}

/**
 * Returns the saved period that is most like a zoomed range, or "" if the whole run is.
 * @param {HTMLSelectElement} periods
 * @param {[number, number]} seconds
 */
function nearestPeriod(periods, [from, to]) {
  const saved = [...periods.options].slice(1).map(({ value }) => ({ value, ends: value.split("_").map((ms) => Number(ms) / 1000) }));
  const all = saved.flatMap(({ ends }) => ends);
  const whole = { value: "", ends: [Math.min(...all), Math.max(...all)] };
  const likeness = (/** @type {number[]} */ [first, last]) =>
    (Math.min(last, to) - Math.max(first, from)) / (Math.max(last, to) - Math.min(first, from));
  return saved.reduce((best, one) => (likeness(one.ends) > likeness(best.ends) ? one : best), whole).value;
}

function showSavedView() {
  const key = menus().filter(({ value }) => value).map(({ name, value }) => `${name}=${value}`).join(",");
  const view = [...document.querySelectorAll("template")].find((template) => template.dataset.view === key);
  if (view) document.getElementById("functions")?.replaceChildren(view.content.cloneNode(true));
  document.dispatchEvent(new Event("anthill:change"));
}

/** @param {URLSearchParams} link */
function withChoices(link) {
  for (const { name, value } of menus()) {
    if (value) link.set(name, value);
    else link.delete(name);
  }
  return link.toString();
}

document.addEventListener("change", ({ target }) => {
  if (!(target instanceof HTMLSelectElement && menus().includes(target))) return;
  pairRanks(target);
  const address = new URL(location.href);
  if (savedViews) {
    selectOnly(target);
    address.hash = withChoices(new URLSearchParams(address.hash.slice(1)));
    history.replaceState(null, "", address);
    showSavedView();
  } else {
    address.search = withChoices(address.searchParams);
    document.dispatchEvent(new CustomEvent("anthill:go", { detail: address.href }));
  }
});

document.addEventListener("anthill:zoom", (event) => {
  const periods = menu("period");
  if (!periods || !(event instanceof CustomEvent)) return;
  periods.value = event.detail ? nearestPeriod(periods, event.detail) : "";
  periods.dispatchEvent(new Event("change", { bubbles: true }));
});

if (savedViews) {
  const packed = new Blob([Uint8Array.from(atob(savedViews.dataset.packed ?? ""), (byte) => byte.charCodeAt(0))]);
  savedViews.innerHTML = await new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).text();
  const link = new URLSearchParams(location.hash.slice(1));
  for (const one of menus()) {
    if ([...one.options].some(({ value }) => value === link.get(one.name))) one.value = link.get(one.name) ?? "";
  }
  showSavedView();
}

export {};
