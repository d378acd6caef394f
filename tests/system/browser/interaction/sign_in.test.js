// Signs in through a real OpenID provider, a proxy with a path prefix and three collectors. Also
// tests signing out, revoking, and expiry.

import assert from "node:assert/strict";
import { once } from "node:events";
import http from "node:http";
import { after, before, test } from "node:test";

import { assertAccessible, assertFits, browse, button, DEVICES, shoot } from "../browsing.js";
import { eventually } from "../cluster.js";
import { CLIENT, CLIENT_SECRET, COLLECTORS, ISSUER, Site, URL_PREFIX } from "./single_sign_on.js";

const HOUR = 3600;
const site = new Site();
const visitAny = browse();
before(() => site.start());
after(() => site.stop());

function visit(path, check, options = {}) {
  return visitAny(`${URL_PREFIX}${path}`, check, { ignoreHTTPSErrors: true, expected: /status of (40[013]|502)/, ...options }, "http");
}

const link = (page, name) => page.getByRole("link", { name, exact: true });
const shows = (page, text) => page.getByText(text).first().waitFor();

async function logIn(page, login) {
  await page.getByLabel("Login").fill(login);
  await button(page, "Log in").click();
}

async function signIn(page, login, user = login) {
  await link(page, "Sign in").click();
  await logIn(page, login);
  await link(page, user).waitFor();
  await page.waitForFunction(() => localStorage.getItem("anthill-key/hpc") && !location.hash);
}

async function sessionCookie(page) {
  const cookies = await page.context().cookies(`${URL_PREFIX}/`);
  return cookies.find(({ name }) => name.startsWith("anthill-") && name !== "anthill-zone");
}

/** Waits until every collector answers a request that has this cookie with `status`. */
async function awaitEverywhere({ name, value }, status) {
  for (const port of Object.values(COLLECTORS)) {
    const ask = () => fetch(`http://127.0.0.1:${port}/api/v1/status`, { headers: { cookie: `${name}=${value}` } });
    await eventually(`port ${port} answers ${status}`, async () => (await ask()).status === status);
  }
}

const listed = (user) => JSON.parse(site.anthill("c1", "token", "list", "--user", user, "--json"));

test("while the provider is down, its error is shown and a link from `anthill open` still works", () =>
  visit("/", async (page) => {
    await link(page, "Sign in").click();
    await shows(page, /Cannot read the OpenID provider's configuration.*503/);
    site.route = () => "c1";
    await page.goto(site.anthill("c1", "open", "--print"));
    await link(page, "root").waitFor();
  }).finally(() => {
    site.route = Site.acrossCollectors;
    site.replaceProvider();
  }));

for (const [name, device] of Object.entries(DEVICES)) {
  test(`on a ${name}, a user signs in, comes back to the same page, and signs out everywhere`, () =>
    visit("/jobs?name=a%26b", async (page) => {
      site.stripsPrefix = name === "phone";
      await assertAccessible(page);
      await shoot(page, `sign-in-${name}`);
      await signIn(page, "u1");
      assert.equal(page.url(), `${URL_PREFIX}/jobs?name=a%26b`);
      const cookie = await sessionCookie(page);
      assert.deepEqual([cookie.path, cookie.secure, cookie.httpOnly, cookie.sameSite], ["/hpc", true, true, "Lax"]);
      await awaitEverywhere(cookie, 200);

      await button(page, "Sign out").press("Enter");
      await shows(page, "You are signed out of Anthill");
      await assertAccessible(page);
      await assertFits(page);
      assert.equal(await sessionCookie(page), undefined);
      await awaitEverywhere(cookie, 401);
      await link(page, "Sign out at the provider").click();
      await button(page, "Log out").click();
      await shows(page, "Logged out");
      await page.goto(`${URL_PREFIX}/sign-in?next=//example.org/`);
      await logIn(page, "u2");
      await page.waitForURL(`${URL_PREFIX}/`);
    }, device));

  test(`on a ${name}, revoking another session makes that browser ask for a sign-in`, () =>
    visit("/sessions", async (lost) => {
      await signIn(lost, "u1");
      const row = lost.getByRole("row").filter({ hasText: "This session" });
      const id = (await row.getAttribute("id")).replace("credential-", "");
      await visit("/sessions", async (page) => {
        await signIn(page, "u1");
        await shows(page, "Chrome on Linux, through the OpenID provider");
        await assertAccessible(page);
        await assertFits(page);
        await shoot(page, `sessions-${name}`);
        const revoke = button(page, `Revoke the session ${id}`);
        const { x, width } = await revoke.boundingBox();
        assert.ok(x + width <= page.viewportSize().width, "the button is on the screen");
        await (name === "phone" ? revoke.tap() : revoke.press("Enter"));
        await page.getByRole("alertdialog", { name: `Revoke the session ${id}?` }).getByRole("button", { name: "Revoke" }).click();
        await revoke.waitFor({ state: "detached" });
        await awaitEverywhere(await sessionCookie(lost), 401);
        await link(lost, "Sign in").waitFor();

        await button(page, "Revoke all").click();
        await page.getByRole("alertdialog").getByRole("button", { name: "Revoke all" }).click();
        await shows(page, "You are signed out of Anthill");
        await eventually("nothing is listed", () => listed("u1").length === 0);
      }, { ...device, colorScheme: name === "phone" ? "dark" : "light" });
    }));
}

test("a claim that is not a person's verified account is refused, with the reason", async () => {
  for (const [login, reason] of Object.entries({
    unverified: 'has not verified that the address "u1@example.org" is yours',
    "unverified-string": "has not verified",
    foreign: "only users of example.org may sign in",
    unknown: 'knows you as "<b>u3</b>", but this cluster has no such user',
    root: "is a system account, with uid 0",
    service: "is a system account, with uid 999",
    nobody: "is a system account, with uid 65534",
    wrong: "did not sign you in: the login is wrong",
  })) {
    await visit("/sign-in", async (page) => {
      await logIn(page, login);
      await shows(page, reason);
      await link(page, "Sign out at the provider").waitFor();
      assert.equal(await sessionCookie(page), undefined, login);
    });
  }
});

test("a callback works once, only in the browser that began the sign-in, and in several tabs at once", () =>
  visit("/sign-in?next=/hpc/queue", async (first) => {
    const second = await first.context().newPage();
    await second.goto(`${URL_PREFIX}/sign-in?next=/hpc/usage`);
    const called = first.waitForRequest(/\/sign-in\/callback/);
    await logIn(first, "u1");
    await first.waitForURL(`${URL_PREFIX}/queue`);
    await logIn(second, "u1");
    await second.waitForURL(`${URL_PREFIX}/usage`);

    const callback = (await called).url();
    await first.goto(callback);
    await shows(first, "This sign-in is already over");
    await visit(callback.replace(URL_PREFIX, ""), (page) => shows(page, "began in another browser"));
  }));

test("a page on another port of the same host can change nothing, although the browser sends the cookie", async () => {
  const neighbour = http.createServer((_, response) => response.writeHead(200, { "content-type": "text/html" }).end("<p>Another service"));
  await once(neighbour.listen(9445, "127.0.0.1"), "listening");
  await visit("/sessions", async (page) => {
    await signIn(page, "u2");
    const before = listed("u2");
    await page.goto("http://127.0.0.1:9445/");
    for (const path of ["sign-out", `credentials/${before[0].id}/revoke`]) {
      const address = `http://127.0.0.1:${COLLECTORS.c1}/hpc/api/v1/${path}`;
      const answer = page.waitForResponse(address);
      await page.evaluate((address) => fetch(address, { method: "POST", mode: "no-cors", credentials: "include" }).catch(() => {}), address);
      assert.equal((await answer).status(), 403);
      const withHeader = (address) => fetch(address, { method: "POST", credentials: "include", headers: { "X-Anthill-Key": "none" } });
      await assert.rejects(page.evaluate(withHeader, address), /Failed to fetch/);
    }
    assert.deepEqual(listed("u2"), before);
  }, { expected: /status of 40[13]|CORS|ERR_FAILED/ }).finally(() => neighbour.close().closeAllConnections());
});

test("behind a proxy that signs users in, a page renews its key, and claims no success once the proxy's session ends", () => {
  site.proxySession = { user: "u2", hasExpired: false };
  return visit("/sessions", async (page) => {
    async function revokeAll() {
      await button(page, "Revoke all").click();
      await button(page.getByRole("alertdialog"), "Revoke all").click();
    }
    const key = () => page.locator("meta[name=anthill-key]").getAttribute("content");
    // Each round revokes the key that it used.
    for (let round = 0; round < 2; round++) {
      await revokeAll();
      await page.locator("#outcome", { hasText: "Revoked them all" }).getByRole("button").click();
      const old = await key();
      await eventually("the page has a new key", async () => (await key()) !== old);
    }
    site.proxySession.hasExpired = true;
    await revokeAll();
    await link(page.locator("#outcome", { hasText: "You are signed out" }), "Sign in").click();
    await shows(page, "Log in at the proxy");
  }).finally(() => (site.proxySession = null));
});

test("a client may post its secret or have none, and the provider may send its claims as strings", async () => {
  for (const [method, secret] of [["client_secret_post", CLIENT_SECRET], ["none", undefined]]) {
    site.replaceProvider({ clientAuthMethods: [method], clients: [{ ...CLIENT, client_secret: secret, token_endpoint_auth_method: method }], conformIdTokenClaims: method === "none" });
    const standard = site.provider;
    const authorizations = [];
    site.provider = (request, response) => {
      if (request.url === "/token") authorizations.push(request.headers.authorization);
      return standard(request, response);
    };
    await site.restart({ hasSecret: secret !== undefined });
    await visit("/", (page) => signIn(page, "strings", "u1"));
    assert.deepEqual(authorizations, [undefined], method);
  }
  site.replaceProvider();
});

test("the user name may be in a claim of the site's own in the ID token, and the provider may change its key", async () => {
  await site.restart({ users: 'user_claim = "unix_name"' });
  await visit("/", (page) => signIn(page, "u1"));
  site.replaceProvider({ conformIdTokenClaims: false });
  const standard = site.provider;
  site.provider = (request, response) => (request.url === "/me" ? response.writeHead(500).end() : standard(request, response));
  await visit("/", (page) => signIn(page, "u1"));
  site.replaceProvider();
  await visit("/sign-in", async (page) => {
    await logIn(page, "u2");
    await shows(page, "sent no text in the claim unix_name");
  });
});

test("on a moved clock, a sign-in lapses after 15 minutes, an ID token when it says, and a session after 12 hours", () =>
  visit("/queue", async (page) => {
    await signIn(page, "u1");
    const cookie = await sessionCookie(page);
    await visit("/sign-in", async (slow) => {
      assert.ok(slow.url().startsWith(ISSUER));
      await site.restart({ secondsAhead: 16 * 60 });
      await logIn(slow, "u1");
      await shows(slow, "took more than 15 minutes");
      await link(slow, "Sign in").click();
      await link(slow, "u1").waitFor();
    });

    await site.restart({ secondsAhead: 11.5 * HOUR });
    await awaitEverywhere(cookie, 200);
    await site.restart({ secondsAhead: 12.5 * HOUR });
    await awaitEverywhere(cookie, 401);
    assert.deepEqual(listed("u1"), []);
    await link(page, "Sign in").click();
    await shows(page, /Cannot verify the OpenID provider's ID token: Expired/);
  }));
