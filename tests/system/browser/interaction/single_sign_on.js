// Runs a site with single sign-on: an OpenID provider, and three collectors behind a proxy that
// provides HTTPS and a path prefix. It needs root, and a network namespace for its fixed ports.

import { execFileSync, spawn } from "node:child_process";
import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, openSync, readFileSync, writeFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { join } from "node:path";
import { text } from "node:stream/consumers";

import Provider from "oidc-provider";

import { binary, eventually } from "../cluster.js";

export const URL_PREFIX = "https://127.0.0.1:9443/hpc";
// To a browser, this host and the proxy are different sites.
export const ISSUER = "https://localhost:9444";
export const CLIENT_SECRET = "a secret with + and %";
const PROXY_SECRET = "the secret of the proxy that signs users in";
export const CLIENT = { client_id: "anthill", redirect_uris: [`${URL_PREFIX}/sign-in/callback`] };
export const COLLECTORS = { c1: 9101, c2: 9102, c3: 9103 };

/** The provider's accounts, by login. Only u1 and u2 are people with an account on the cluster. */
const ACCOUNTS = {
  u1: { email: "U1@example.org", email_verified: true, unix_name: "u1" },
  u2: { email: "u2@example.org", email_verified: true },
  // Some providers send these claims as strings, against the standard.
  strings: { email: "u1@example.org", email_verified: "true", updated_at: "2020-01-02T03:04:05.678Z" },
  "unverified-string": { email: "u1@example.org", email_verified: "false" },
  unverified: { email: "u1@example.org", email_verified: false },
  foreign: { email: "u1@example.net", email_verified: true },
  unknown: { email: "<b>u3</b>@example.org", email_verified: true },
  root: { email: "root@example.org", email_verified: true },
  service: { email: "service@example.org", email_verified: true },
  nobody: { email: "nobody@example.org", email_verified: true },
};
const PASSWD = Object.entries({ root: 0, service: 999, u1: 1000, u2: 1001, nobody: 65534 })
  .map(([name, uid]) => `${name}:x:${uid}:${uid}::/:/bin/sh\n`)
  .join("");

/** Returns the provider's request handler. Each one has a new signing key and no sessions. */
function openIdProvider(options) {
  const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
  const provider = new Provider(ISSUER, {
    clients: [{ ...CLIENT, client_secret: CLIENT_SECRET }],
    jwks: { keys: [key] },
    cookies: { keys: ["test"] },
    pkce: { required: () => true },
    claims: { openid: ["sub"], email: ["email", "email_verified"], profile: ["unix_name", "updated_at"] },
    ttl: { AccessToken: 3600, Grant: 3600, IdToken: 3600, Interaction: 3600, Session: 3600 },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...ACCOUNTS[sub] }) }),
    // The provider's own pages would load fonts from the internet.
    features: {
      devInteractions: { enabled: false },
      rpInitiatedLogout: {
        logoutSource: (context, form) => (context.body = `<!doctype html>${form}<button form="op.logoutForm" name="logout" value="yes">Log out</button>`),
        postLogoutSuccessSource: (context) => (context.body = "<!doctype html><h1>Logged out</h1>"),
      },
    },
    ...options,
  });
  const standard = provider.callback();
  return async (request, response) => {
    if (!request.url.startsWith("/interaction/")) return standard(request, response);
    if (request.method === "GET") {
      return response.writeHead(200, { "content-type": "text/html" }).end('<form method="post"><label>Login<input name="login"></label><button>Log in</button></form>');
    }
    const accountId = new URLSearchParams(await text(request)).get("login");
    if (!ACCOUNTS[accountId]) return provider.interactionFinished(request, response, { error: "access_denied", error_description: "the login is wrong" });
    const grant = new provider.Grant({ accountId, clientId: "anthill" });
    grant.addOIDCScope("openid profile email");
    return provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
  };
}

export class Site {
  /** One collector begins a sign-in, another finishes it, and the third serves the pages. */
  static acrossCollectors = (path) => (path.includes("/sign-in/callback") ? "c2" : path.includes("/sign-in") ? "c1" : "c3");

  folder = mkdtempSync(join(process.env.ANTHILL_TEST_DIR, "sign-in-"));
  /** Chooses the collector for a path. */
  route = Site.acrossCollectors;
  stripsPrefix = true;
  /** The provider's request handler, or null while it is down. */
  provider = null;
  /** Set if the proxy signs users in itself: `{user, hasExpired}`. */
  proxySession = null;
  #daemons = new Map();
  #servers = [];

  anthill(machine, ...words) {
    return execFileSync(binary, words, { env: this.#environment(machine), encoding: "utf8", stdio: "pipe" }).trim();
  }

  #environment(machine) {
    return { ...process.env, ANTHILL_DIR: join(this.folder, machine), SSL_CERT_FILE: join(this.folder, "certificate.pem") };
  }

  replaceProvider(options = {}) {
    this.provider = openIdProvider(options);
  }

  async start() {
    const request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem -subj /CN=localhost";
    const extensions = "-addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE";
    execFileSync("openssl", `${request} ${extensions}`.split(" "), { cwd: this.folder, stdio: "pipe" });
    const [key, cert] = ["key.pem", "certificate.pem"].map((name) => readFileSync(join(this.folder, name)));
    writeFileSync(join(this.folder, "passwd"), PASSWD);
    writeFileSync(join(this.folder, "secret"), `${CLIENT_SECRET}\n`, { mode: 0o600 });
    writeFileSync(join(this.folder, "proxy-secret"), PROXY_SECRET, { mode: 0o600 });
    const asProvider = (request, response) => (this.provider && request.url !== "/favicon.ico" ? this.provider(request, response) : response.writeHead(this.provider ? 204 : 503).end());
    this.#servers = [
      https.createServer({ key, cert }, (request, response) => this.#forward(request, response)).listen(9443, "127.0.0.1"),
      https.createServer({ key, cert }, asProvider).listen(9444, "127.0.0.1"),
    ];
    for (const [name, port] of Object.entries(COLLECTORS)) {
      mkdirSync(join(this.folder, name));
      const enrol = name === "c1" ? ["init", "--name", name] : ["join", this.anthill("c1", "invite", name, "--role", "collector")];
      this.anthill(name, ...enrol, "--address", `127.0.0.1:${port}`);
      this.#spawn(name, {});
      await this.#awaitQuorum(name);
    }
  }

  #forward(request, response) {
    if (request.url === "/login") return response.writeHead(200, { "content-type": "text/html" }).end('<link rel="icon" href="data:,"><h1>Log in at the proxy</h1>');
    if (this.proxySession?.hasExpired) return response.writeHead(302, { location: "/login" }).end();
    if (this.proxySession) Object.assign(request.headers, { "x-remote-user": this.proxySession.user, "x-anthill-proxy-secret": PROXY_SECRET });
    const path = this.stripsPrefix ? request.url.replace(/^\/hpc/, "") : request.url;
    const port = COLLECTORS[this.route(request.url)];
    const onward = http.request({ host: "127.0.0.1", port, path, method: request.method, headers: request.headers, agent: false });
    onward.on("response", (answer) => answer.pipe(response.writeHead(answer.statusCode, answer.headers)));
    onward.on("error", () => (response.headersSent ? response.destroy() : response.writeHead(502).end()));
    request.pipe(onward);
  }

  /** Starts a collector in a mount namespace of its own, in which it sees the test's users. */
  #spawn(name, { users = 'user_claim = "email"\nuser_domain = "example.org"', hasSecret = true, preload = "" }) {
    const secret = hasSecret ? `client_secret_file = "${join(this.folder, "secret")}"` : "";
    const client = `issuer = "${ISSUER}"\nclient_id = "anthill"\n${secret}`;
    const collector = `url = "${URL_PREFIX}"\nproxy_secret_file = "${join(this.folder, "proxy-secret")}"`;
    writeFileSync(join(this.folder, name, "anthill.toml"), `[collector]\n${collector}\n[collector.openid]\n${client}\n${users}\n`);
    const script = 'mount --bind passwd /etc/passwd && LD_PRELOAD=$1 exec "$0" collector';
    const stdio = ["ignore", "ignore", openSync(join(this.folder, `${name}.log`), "a")];
    const daemon = spawn("unshare", ["--mount", "sh", "-c", script, binary, preload], { env: this.#environment(name), cwd: this.folder, stdio });
    this.#daemons.set(daemon, once(daemon, "exit"));
  }

  #awaitQuorum(name) {
    return eventually(`${name} has a quorum`, () => JSON.parse(this.anthill(name, "status", "--json")).quorum);
  }

  async #stopCollectors() {
    for (const daemon of this.#daemons.keys()) daemon.kill();
    await Promise.all(this.#daemons.values());
    this.#daemons.clear();
  }

  /** Restarts the collectors, with other settings for `users`, without a client secret, or with their clocks `secondsAhead`. */
  async restart({ users, hasSecret, secondsAhead = 0 }) {
    await this.#stopCollectors();
    const preload = join(this.folder, "skew.so");
    execFileSync("cc", ["-shared", "-fPIC", `-DSECONDS=${secondsAhead}`, "-o", preload, join(import.meta.dirname, "../../../skew.c")]);
    for (const name of Object.keys(COLLECTORS)) this.#spawn(name, { users, hasSecret, preload });
    for (const name of Object.keys(COLLECTORS)) await this.#awaitQuorum(name);
  }

  async stop() {
    await this.#stopCollectors();
    for (const server of this.#servers) server.close().closeAllConnections();
  }
}
