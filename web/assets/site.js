// Refreshes a live page, follows links within it without a full reload, and switches the theme.
// This script sends the event "anthill:change" to the other scripts after each update.
// charts.js and selection.js send "anthill:go" to load a page, and calendar.js sends "anthill:refresh".
// In a saved report, charts.js sends "anthill:zoom" to selection.js instead.

const REFRESH_MS = 2000;
const notice = document.getElementById("freshness");
/** Whether each fold that the user has opened or closed is open, by its id. @type {Map<string, boolean>} */
const chosenFolds = new Map();

function announce() {
  document.dispatchEvent(new Event("anthill:change"));
}

/** @param {string | null} theme */
function useTheme(theme) {
  document.documentElement.style.colorScheme = theme ?? "";
  announce();
}

function switchTheme() {
  const isDark = (document.documentElement.style.colorScheme || (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "")) === "dark";
  const theme = isDark ? "light" : "dark";
  useTheme(theme);
  localStorage.setItem("anthill-theme", theme);
}

/** @param {ParentNode} page */
function useLocalTime(page) {
  for (const time of page.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
  }
}

/**
 * Replaces a part of the page, keeping the keyboard focus and tables' horizontal scroll positions.
 * @param {Element} old
 * @param {Element} part
 */
function replace(old, part) {
  const stops = (/** @type {Element} */ root) => [...root.querySelectorAll("a, button, select, summary, [tabindex]")];
  const [before, after] = [stops(old), stops(part)];
  const scrolls = before.map((stop) => [stop.scrollLeft, stop.scrollTop]);
  const focused = before.findIndex((stop) => stop === document.activeElement);
  old.replaceWith(part);
  after.forEach((stop, n) => scrolls[n]?.some(Boolean) && stop.scrollTo(scrolls[n][0], scrolls[n][1]));
  const href = before[focused]?.getAttribute("href");
  const heir = after.find((stop) => href && stop.getAttribute("href") === href) ?? after[Math.min(focused, after.length - 1)];
  if (heir instanceof HTMLElement) heir.focus({ preventScroll: true });
}

/**
 * Updates the parts that differ in a newer copy of this page.
 * @param {Document} newer
 */
function adopt(newer) {
  const figures = [...newer.querySelectorAll("figure")];
  if (figures.length !== document.querySelectorAll("figure").length) return location.reload();
  useLocalTime(newer);
  for (const part of newer.querySelectorAll("[data-fresh]")) {
    const old = document.getElementById(part.id);
    for (const fold of part.querySelectorAll("details")) fold.open = chosenFolds.get(fold.id) ?? fold.open;
    const isBeingCopied = old && getSelection()?.toString() && getSelection()?.containsNode(old, true);
    if (old && !isBeingCopied && old.innerHTML !== part.innerHTML) replace(old, document.importNode(part, true));
  }
  for (const fresh of figures) {
    const figure = document.getElementById(fresh.id);
    if (figure) figure.dataset.chart = fresh.dataset.chart;
    figure?.querySelector(".plot")?.setAttribute("style", fresh.querySelector(".plot")?.getAttribute("style") ?? "");
  }
  document.querySelector("main")?.toggleAttribute("data-live", newer.querySelector("[data-live]") !== null);
  announce();
}

/** Returns whether the collector answered. */
async function refresh() {
  // The fragment belongs to the flame graph, and may change while the page is being fetched.
  const current = () => location.pathname + location.search;
  const address = current();
  const response = await fetch(address).catch(() => null);
  const text = response?.ok ? await response.text().catch(() => null) : null;
  if (text !== null && address === current()) adopt(new DOMParser().parseFromString(text, "text/html"));
  const isLive = document.querySelector("[data-live]") !== null;
  if (notice) notice.textContent = text === null ? "Not updating: the collector does not answer" : isLive ? "Live" : "";
  return text !== null;
}

/** @param {string} address */
function go(address) {
  history.pushState(null, "", address);
  if (notice) notice.textContent = "Loading";
  refresh();
}

async function stayLive() {
  for (let tookMs = 0; document.querySelector("[data-live]") && notice; ) {
    notice.textContent ||= "Live";
    // Refresh less often if the page is slow for the collector to produce.
    await new Promise((resolve) => setTimeout(resolve, Math.max(REFRESH_MS, 10 * tookMs)));
    const asked = performance.now();
    tookMs = !document.hidden && (await refresh()) ? performance.now() - asked : 0;
  }
}

document.addEventListener("click", (event) => {
  if (!(event.target instanceof Element)) return;
  const fold = event.target.closest("summary")?.parentElement;
  if (fold instanceof HTMLDetailsElement) chosenFolds.set(fold.id, !fold.open);
  const link = event.target.closest("a[data-soft], a[data-shows]");
  if (link instanceof HTMLAnchorElement && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    if ("soft" in link.dataset) go(link.href);
    if (link.dataset.shows) document.getElementById(link.dataset.shows)?.scrollIntoView();
  }
});
document.addEventListener("anthill:refresh", refresh);
document.addEventListener("anthill:go", (event) => event instanceof CustomEvent && go(event.detail));
addEventListener("popstate", () => document.querySelector("[data-zoomable], #comparison") && refresh());
document.getElementById("theme")?.addEventListener("click", switchTheme);
if (location.hash.startsWith("#key=")) {
  localStorage.setItem("anthill-key", location.hash.slice("#key=".length));
  history.replaceState(null, "", location.pathname + location.search);
}
useTheme(localStorage.getItem("anthill-theme"));
useLocalTime(document);
stayLive();

export {};
