// Applies the choice of a clock, rank, thread, step or command to the functions and the flame graph.
// A served page keeps the choice in its query, and fetches itself again. A saved report keeps it in
// the fragment, and has each view that it offers in a template.

const isSaved = document.querySelector("template[data-view]") !== null;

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

function showSavedView() {
  const key = ["clock", "rank", "against"].map((name) => menu(name)?.value ?? "").join("-");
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
  if (isSaved) {
    address.hash = withChoices(new URLSearchParams(address.hash.slice(1)));
    history.replaceState(null, "", address);
    showSavedView();
  } else {
    address.search = withChoices(address.searchParams);
    document.dispatchEvent(new CustomEvent("anthill:go", { detail: address.href }));
  }
});

if (isSaved) {
  const link = new URLSearchParams(location.hash.slice(1));
  for (const one of menus()) {
    if ([...one.options].some(({ value }) => value === link.get(one.name))) one.value = link.get(one.name) ?? "";
  }
  showSavedView();
}

export {};
