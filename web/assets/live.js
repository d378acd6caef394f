// Keeps a live page up to date, says so when it cannot, and follows links within a page without a
// full load. This script must run before any other changes the page; `patch.js` explains why.
//
// It sends the event "anthill:change" after each update. Other scripts send "anthill:refresh" to
// update the page now, and "anthill:go" to load the address in the event's detail.

import { DEADLINE_MS, isSignedOut, proxiedKey, signInLink } from "./api.js";
import { patcher } from "./patch.js";

const SHORTEST_INTERVAL_MS = 2000;
const LONGEST_INTERVAL_MS = 30_000;
/** How long an answer may take before the page stops calling itself live. */
const OVERDUE_MS = 4000;
/** How long a pressed button delays an update, which could move the target of the click. */
const LONGEST_PRESS_MS = 5000;
const NO_ANSWER = "The collector does not answer.";

const part = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const main = part("content");
const patch = patcher(main, pauseLog);
/** The fragment is left out, because it belongs to the flame graph. */
const currentAddress = () => location.pathname + location.search;

let shownAddress = currentAddress();
let updatedAt = new Date();
/** How long the last three answers took, in milliseconds. */
let durations = [0, 0, 0];
/** Ends the refresh that is in progress, and the wait for the next. */
let refreshing = new AbortController();
/** Settles once no mouse button or finger is down. @type {Promise<unknown>} */
let released = Promise.resolve();

/**
 * A page that is slow to produce is fetched less often. The fastest recent answer counts, so that one
 * stall is not taken for the page's cost.
 */
function intervalMs() {
  return Math.min(Math.max(SHORTEST_INTERVAL_MS, 10 * Math.min(...durations)), LONGEST_INTERVAL_MS);
}

/**
 * Shows the page's status, and why it is out of date if it is.
 * @param {string} status
 * @param {(string | Element)[]} trouble
 */
function showStatus(status, ...trouble) {
  const since = `This page is from ${updatedAt.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" })}. `;
  const notice = document.createElement("p");
  if (trouble.length > 0) notice.append(since, ...trouble);
  // A screen reader would announce the same words again each time that they were set.
  if (part("freshness").textContent !== status) part("freshness").textContent = status;
  if (part("trouble").innerHTML !== notice.innerHTML) part("trouble").replaceChildren(...notice.childNodes);
}

function showCurrent() {
  const seconds = Math.ceil(intervalMs() / 5000) * 5;
  showStatus(!("live" in main.dataset) ? "" : seconds > 5 ? `Updates every ${seconds} s` : "Live");
}

/** @param {(string | Element)[]} why */
function showTrouble(...why) {
  showStatus("Not updating", ...why);
}

/**
 * Returns whether the user has scrolled back in a log, or has selected text in it that the update would remove.
 * @param {Element} log
 * @param {Element | null} newer
 */
function isBeingRead(log, newer) {
  const selection = getSelection();
  const isSelected = selection?.isCollapsed === false && log.contains(selection.anchorNode);
  // A log's scroll position counts back from its end.
  return log.scrollTop < -4 || (isSelected && !newer?.textContent?.startsWith(log.textContent?.trimEnd() ?? ""));
}

/**
 * Pauses a log that is being read, since only its end is served and the lines in view could vanish.
 * @param {Element} shown
 * @param {Element} newer
 */
function pauseLog(shown, newer) {
  return shown.matches(".tail") && shown.toggleAttribute("data-paused", isBeingRead(shown, newer));
}

function resumeLogs() {
  for (const log of main.querySelectorAll(".tail[data-paused]")) {
    if (isBeingRead(log, null)) continue;
    log.removeAttribute("data-paused");
    refresh();
  }
}

/**
 * Fetches this page again, or returns null if the collector does not answer.
 * @param {AbortSignal} signal
 */
async function fetchPage(signal) {
  const overdue = setTimeout(() => signal.aborted || showTrouble(NO_ANSWER), OVERDUE_MS);
  const askedAt = performance.now();
  try {
    const response = await fetch(currentAddress(), { redirect: "manual", signal: AbortSignal.any([signal, AbortSignal.timeout(DEADLINE_MS)]) });
    const text = await response.text();
    durations = [...durations.slice(1), response.ok ? performance.now() - askedAt : 0];
    return { response, page: new DOMParser().parseFromString(text, "text/html") };
  } catch {
    if (!signal.aborted) durations.fill(0);
    return null;
  } finally {
    clearTimeout(overdue);
  }
}

/**
 * Updates the page from an answer, or shows why it cannot. Returns whether it did.
 * @param {{response: Response, page: Document}} answer
 */
function adopt({ response, page }) {
  const newer = page.getElementById(main.id);
  const version = (/** @type {Document} */ one) => one.querySelector("link[rel=stylesheet]")?.getAttribute("href");
  const reloadLink = Object.assign(document.createElement("a"), { href: currentAddress(), textContent: "Reload" });
  if (isSignedOut(response)) showTrouble("You are signed out. ", signInLink());
  else if (!newer) showTrouble(NO_ANSWER);
  else if (!response.ok) showTrouble(newer.querySelector("[role=alert]:not(#no-quorum), #failure")?.textContent ?? response.statusText);
  else if (version(page) !== version(document)) showTrouble("Anthill has been upgraded. ", reloadLink);
  else {
    patch(newer);
    document.title = page.title;
    // The key that came with the page may have expired or been revoked since.
    proxiedKey(document)?.setAttribute("content", proxiedKey(page)?.content ?? "none");
    updatedAt = new Date();
    showCurrent();
    document.dispatchEvent(new Event("anthill:change"));
    return true;
  }
  return false;
}

/** Updates the page now, in place of any refresh that is in progress or due. */
async function refresh() {
  refreshing.abort();
  refreshing = new AbortController();
  const { signal } = refreshing;
  shownAddress = currentAddress();
  const answer = await fetchPage(signal);
  await released;
  if (signal.aborted) return;
  if (!answer) showTrouble(NO_ANSWER);
  const isCurrent = answer !== null && adopt(answer);
  if (!isCurrent || "live" in main.dataset) schedule(signal);
}

/**
 * A hidden page is not refreshed, and catches up when it is shown again.
 * @param {AbortSignal} signal
 */
function schedule(signal) {
  const whenVisible = () => {
    if (signal.aborted) return;
    if (!document.hidden) return void refresh();
    if (!part("trouble").hasChildNodes()) showStatus("Updating");
    document.addEventListener("visibilitychange", whenVisible, { once: true });
  };
  setTimeout(whenVisible, intervalMs());
}

/** @param {string} address */
function go(address) {
  history.pushState(null, "", address);
  showStatus("Loading");
  refresh();
}

addEventListener("pointerdown", ({ button }) => {
  if (button !== 0) return;
  const pressed = new AbortController();
  released = new Promise((resolve) => {
    // The click follows the release, so wait for one more task.
    for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => setTimeout(resolve), { capture: true, signal: pressed.signal });
    setTimeout(resolve, LONGEST_PRESS_MS);
  }).then(() => pressed.abort());
}, { capture: true });
document.addEventListener("click", (event) => {
  const link = event.target instanceof Element && event.target.closest("a[data-soft]");
  if (!(link instanceof HTMLAnchorElement) || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(link.href);
});
document.addEventListener("scroll", resumeLogs, { capture: true });
document.addEventListener("selectionchange", resumeLogs);
document.addEventListener("anthill:refresh", refresh);
document.addEventListener("anthill:go", (event) => event instanceof CustomEvent && go(event.detail));
addEventListener("popstate", () => shownAddress !== currentAddress() && refresh());
showCurrent();
if ("live" in main.dataset) schedule(refreshing.signal);
