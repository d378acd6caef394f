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
  const key = document.querySelector("meta[name=anthill-key]")?.getAttribute("content") ?? localStorage.getItem(STORED_KEY) ?? "none";
  const isChange = method !== "GET";
  let response;
  let answer;
  try {
    response = await fetch(`${base}/api/v1/${path}`, {
      method,
      headers: isChange ? { "X-Anthill-Key": key, "Content-Type": "application/json" } : {},
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(DEADLINE_MS),
    });
    answer = parse(await response.text());
  } catch {
    throw new ApiError(`The collector did not answer${isChange ? ", so the change may or may not have been made" : ""}.`, 0);
  }
  if (response.ok) return answer;
  if (response.status === 401) throw new ApiError("You are signed out.", 401, answer);
  if (answer?.needs_sign_in) throw new ApiError("To make changes from this browser, you need to sign in again.", response.status, answer);
  throw new ApiError(answer?.error ?? `The collector answered with status ${response.status}.`, response.status, answer);
}

/** Returns a link that signs the user in, and then comes back to this page. */
export function signInLink() {
  const href = `${base}/sign-in?next=${encodeURIComponent(location.pathname + location.search)}`;
  return Object.assign(document.createElement("a"), { href, textContent: "Sign in" });
}

export async function signOut() {
  await api("sign-out", { method: "POST" }).catch((error) => {
    if (error.status !== 401) throw error;
  });
  localStorage.removeItem(STORED_KEY);
  location.assign(`${base}/signed-out`);
}

// Signing in ends at an address whose fragment holds the key.
if (location.hash.startsWith("#key=")) {
  localStorage.setItem(STORED_KEY, location.hash.slice("#key=".length));
  history.replaceState(null, "", location.pathname + location.search);
}
