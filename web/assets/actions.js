// Carries out the actions that a page's buttons describe, and shows their results.
//
// A button has these `data-` attributes:
// - `action`, `method` and `body`: the route under /api/v1, and the JSON to send. The method is POST by default.
// - `confirm` and `detail`: a question to ask first, for an action that destroys work.
// - `form` and `title`: the id of a dialog whose fields add to the body, and the heading to give it.
// - `done`: what to say afterwards. `then` is an address to load instead.

import { api, ApiError, signInLink, signOut } from "./api.js";
import { confirmAction } from "./confirm.js";

const SUCCESS_SHOWN_MS = 8000;

const outcome = /** @type {HTMLElement} */ (document.getElementById("outcome"));
/** The actions whose requests are in flight, so that a double click sends only one. @type {Set<string>} */
const inFlight = new Set();
let dismissal = 0;

/**
 * Shows an action's result. A success disappears by itself, and anything else stays until the user dismisses it.
 * @param {"fine" | "warning" | "critical"} tone
 * @param {(string | Element)[]} content
 */
export function showOutcome(tone, ...content) {
  const dismiss = () => outcome.replaceChildren();
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: "Dismiss", onclick: dismiss });
  outcome.className = `card verdict ${tone}`;
  outcome.replaceChildren(...content, button);
  clearTimeout(dismissal);
  if (tone === "fine") dismissal = setTimeout(dismiss, SUCCESS_SHOWN_MS);
}

/** @param {string} message */
function sentence(message) {
  return `${message.charAt(0).toUpperCase()}${message.slice(1).replaceAll("`", "")}${message.endsWith(".") ? "" : "."}`;
}

/** @param {unknown} error */
export function explain(error) {
  if (!(error instanceof ApiError)) throw error;
  return error.needsSignIn ? [`${error.message} `, signInLink()] : [sentence(error.message)];
}

/**
 * Sends an action's request, unless it is in flight already. Returns whether it succeeded.
 * @param {DOMStringMap} action
 * @param {object} fields
 * @param {(...content: (string | Element)[]) => void} showRefusal
 */
async function send({ action = "", method = "POST", body = "{}", done = "Done.", then }, fields, showRefusal) {
  if (inFlight.has(action + body)) return false;
  inFlight.add(action + body);
  document.body.classList.add("busy");
  try {
    const answer = await api(action, { method, body: method === "DELETE" ? undefined : { ...JSON.parse(body), ...fields } });
    const warnings = answer?.warnings ?? [];
    if (then) location.assign(then);
    else if (answer?.unchanged) showOutcome("warning", sentence(answer.unchanged));
    else showOutcome(warnings.length > 0 ? "warning" : "fine", [done, ...warnings.map(sentence)].join(" "));
    return true;
  } catch (error) {
    showRefusal(...explain(error));
    return false;
  } finally {
    inFlight.delete(action + body);
    document.body.classList.toggle("busy", inFlight.size > 0);
    if (!then) document.dispatchEvent(new Event("anthill:refresh"));
  }
}

/**
 * Returns the fields to send. Those that the user has left alone are not among them unless they are
 * required, or saving would undo a change that was made elsewhere.
 * @param {HTMLFormElement} form
 */
function editedFields(form) {
  return [...form.querySelectorAll("input")].filter((input) => input.value.trim() && (input.required || input.value !== input.defaultValue));
}

/**
 * Asks about each field that has a question, unless the new value matches its `data-harmless`.
 * @param {HTMLInputElement[]} fields
 */
async function confirmFields(fields) {
  for (const { value, dataset: { confirm, detail, harmless = "$^" } } of fields) {
    if (!confirm || new RegExp(harmless, "i").test(value.trim())) continue;
    if (!(await confirmAction({ title: confirm, detail, verb: "Change it" }))) return false;
  }
  return true;
}

/** Returns a random whole number that JSON can hold exactly. */
export function newRequestId() {
  return Number(crypto.getRandomValues(new BigUint64Array(1))[0] >> 11n);
}

/** @param {DOMStringMap} action */
function openForm(action) {
  const dialog = /** @type {HTMLDialogElement} */ (document.getElementById(action.form ?? ""));
  const form = /** @type {HTMLFormElement} */ (dialog.querySelector("form"));
  const refusal = /** @type {HTMLElement} */ (form.querySelector("[role=alert]"));
  // A retry after a lost answer keeps its id, so that "+30m" is not added twice.
  let requestId = newRequestId();
  form.oninput = () => (requestId = newRequestId());
  form.onsubmit = async (event) => {
    if (event.submitter?.hasAttribute("formnovalidate")) return;
    event.preventDefault();
    const edited = editedFields(form);
    if ("update" in form.dataset && edited.length === 0) return refusal.replaceChildren("Give at least one field a new value.");
    if (!(await confirmFields(edited))) return;
    const fields = Object.fromEntries(edited.map((input) => [input.name, input.type === "number" ? input.valueAsNumber : input.value.trim()]));
    const body = "update" in form.dataset ? { ...fields, request_id: requestId } : fields;
    // The dialog may be gone by the time of the answer, if the user closed it or its job has ended.
    const showRefusal = (/** @type {(string | Element)[]} */ ...why) => (dialog.open && dialog.isConnected ? refusal.replaceChildren(...why) : showOutcome("critical", ...why));
    if (await send(action, body, showRefusal)) dialog.close();
  };
  form.reset();
  refusal.replaceChildren();
  form.querySelector("h2")?.replaceChildren(action.title ?? "");
  dialog.showModal();
}

/** @param {HTMLButtonElement} button */
async function act(button) {
  // A refresh may change the button while a dialog is open.
  const action = { ...button.dataset };
  if (action.form) return openForm(action);
  if (action.confirm && !(await confirmAction({ title: action.confirm, detail: action.detail, verb: button.textContent?.trim() ?? "" }))) return;
  // A job may end while the question is open, and the page then no longer offers the action.
  if (!button.isConnected) return showOutcome("warning", "Nothing was done, because the action no longer applies.");
  await send(action, {}, (...why) => showOutcome("critical", ...why));
}

document.addEventListener("click", ({ target, detail: clicks }) => {
  const button = target instanceof Element && target.closest("button[data-action]");
  // The second click of a double click could land on the button that has replaced the first.
  if (button instanceof HTMLButtonElement && clicks < 2) act(button);
});
document.getElementById("sign-out")?.addEventListener("click", () => signOut().catch((error) => showOutcome("critical", ...explain(error))));
