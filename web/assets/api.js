// Sends requests to the collector, each with a deadline. Without one, a request to a frozen
// collector would stay open for minutes, and the page could not tell the user.

export const DEADLINE_MS = 30_000;

/** The path prefix of every address, which is empty unless a proxy adds one. */
export const base = document.body.dataset.base ?? "";
/** Clusters behind one proxy share an origin, so each stores its key under its own prefix. */
const STORED_KEY = `anthill-key${base}`;

/** A request that was refused, or that got no answer. Its message is meant for the user. */
export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status The HTTP status, or 0 if there was no answer, which leaves the outcome unknown.
   * @param {any} body The JSON of the refusal, if it has any.
   */
  constructor(message, status, body = null) {
    super(message);
    this.status = status;
    this.body = body;
    this.needsSignIn = status === 401 || body?.needs_sign_in === true;
  }
}

/**
 * Returns the element that holds the page key of a user whom a proxy signed in.
 * @param {Document} page
 * @returns {HTMLMetaElement | null}
 */
export function proxiedKey(page) {
  return page.querySelector("meta[name=anthill-key]");
}

/**
 * A proxy redirects to its sign-in page once its own session has ended. A request must not follow, or
 * that page would pass for the collector's answer.
 * @param {Response} response The answer to a request that was made with `redirect: "manual"`.
 */
export function isSignedOut(response) {
  return response.status === 401 || response.type === "opaqueredirect";
}

/** @param {string} text */
function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

/**
 * Calls a route under /api/v1, and returns its JSON, or null if it has none.
 * @param {string} path For example, "jobs/12/hold".
 * @param {{method?: string, body?: unknown}} options
 * @returns {Promise<any>}
 * @throws {ApiError}
 */
export async function api(path, { method = "GET", body } = {}) {
  // The cookie alone allows only reading. Another site cannot read the key, so it cannot forge a change.
  const key = proxiedKey(document)?.content ?? localStorage.getItem(STORED_KEY) ?? "none";
  const isChange = method !== "GET";
  let response;
  let answer;
  try {
    response = await fetch(`${base}/api/v1/${path}`, {
      method,
      redirect: "manual",
      headers: isChange ? { "X-Anthill-Key": key, "Content-Type": "application/json" } : {},
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(DEADLINE_MS),
    });
    answer = parse(await response.text());
  } catch {
    throw new ApiError(`The collector did not answer${isChange ? ", so the change may or may not have been made" : ""}.`, 0);
  }
  if (response.ok) return answer;
  if (isSignedOut(response)) throw new ApiError("You are signed out.", 401, answer);
  if (answer?.needs_sign_in) throw new ApiError("To make changes from this browser, you need to sign in again.", response.status, answer);
  throw new ApiError(answer?.error ?? `The collector answered with status ${response.status}.`, response.status, answer);
}

/** Returns a link that signs the user in, and then comes back to this page. */
export function signInLink() {
  const here = location.pathname + location.search;
  // A proxy signs its users in on the way to any page.
  const href = proxiedKey(document) ? here : `${base}/sign-in?next=${encodeURIComponent(here)}`;
  return Object.assign(document.createElement("a"), { href, textContent: "Sign in" });
}

export async function signOut() {
  // Signing out needs no key, so the key goes even if the rest fails.
  localStorage.removeItem(STORED_KEY);
  await api("sign-out", { method: "POST" }).catch((error) => {
    if (error.status !== 401) throw error;
  });
  location.assign(`${base}/signed-out`);
}

// Signing in ends at an address whose fragment holds the key.
if (location.hash.startsWith("#key=")) {
  localStorage.setItem(STORED_KEY, location.hash.slice("#key=".length));
  history.replaceState(null, "", location.pathname + location.search);
}
