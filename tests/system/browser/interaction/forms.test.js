// Tests the forms that filter lists, and what the lists say when they are empty, hidden or on a phone.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";

import { assertAccessible, assertFits, browse, button, DEVICES, INPUTS, shoot } from "../browsing.js";
import { binary, eventually, scratchCluster } from "../cluster.js";

// At any moment, at least one of these two zones has a different date from the collector's.
const ZONES = ["Pacific/Kiritimati", "Etc/GMT+12"];
const BEGIN = `${new Date().getFullYear() + 1}-03-01T14:00:00Z`;
const { folder, anthill, json, submit } = scratchCluster();
const visit = browse();
let finished;

const field = (page, label) => page.getByLabel(label, { exact: true });
const at = (page, path) => page.goto(new URL(path, page.url()).href);

async function assertOnScreen(page, target) {
  const { x, width } = await target.boundingBox();
  assert.ok(x >= 0 && x + width <= page.viewportSize().width, `${await target.innerText()} is off the screen`);
}

before(async () => {
  anthill("up", "--detach", "--port", "0", "--cpus", "2", "--nodes", "3");
  finished = submit("finished", "sleep 1");
  anthill("wait", finished);
  submit("ahead", "sleep 600", "--on", "node-1");
  anthill("update", submit("late", "true", "--on", "node-1", "--cpus", "2"), "--begin", BEGIN);
  anthill("node", "drain", "node-2", "--reason", "the fan rattles");
  anthill("node", "down", "node-3");
  for (const name of ["loud", "quiet"]) {
    writeFileSync(join(folder, `${name}.rhai`), `const HOLD = "1s";\nfn fires(node) { node.name == "node-1" }\nfn message(node) { "it is ${name}" }\n`);
    anthill("plugin", "add", `${name}.rhai`);
  }
  anthill("silence", "add", "--plugin", "quiet", "--for", "1h");
  await eventually("both alerts fire", () => json("alerts").length === 2);
});
after(() => anthill("down"));

for (const [timeZone, [name, [device, press]]] of ZONES.flatMap((zone) => Object.entries(INPUTS).map((input) => [zone, input]))) {
  test(`${name}: in ${timeZone}, a search from and to a job's day finds it, even on the first page that is opened`, () => {
    const day = (field) => new Date(json("job", finished)[field]).toLocaleDateString("sv", { timeZone });
    const [from, to] = [day("submitted_at"), day("ended_at")];
    return visit(anthill("open", "--print"), async (page) => {
      await page.locator("#zone", { hasText: timeZone }).waitFor();
      await page.context().clearCookies({ name: "anthill-zone" });
      await page.goto(new URL(`/jobs?from=${from}&to=${to}`, page.url()).href, { waitUntil: "commit" });
      await page.getByText(`From ${from} 00:00 to the end of ${to}, in ${timeZone}.`).waitFor();
      await page.getByRole("link", { name: "finished" }).waitFor();

      await at(page, `/usage?by=account&from=${from}&to=${to}`);
      const [download] = await Promise.all([page.waitForEvent("download"), press(page.getByRole("link", { name: "CSV" }))]);
      assert.equal(download.suggestedFilename(), `usage_by-account_${from}_to_${to}.csv`);
    }, { ...device, timezoneId: timeZone });
  });
}

for (const [name, [device, press]] of Object.entries(INPUTS)) {
  const options = { ...device, timezoneId: "Asia/Tokyo", locale: "en-GB", expected: /status of 400/ };

  test(`${name}: a bad value stays in its form, beside the reason`, () =>
    visit(anthill("open", "--print"), async (page) => {
      for (const [path, label, action] of [["/jobs", "To", "Search"], ["/usage", "From", "Show"], ["/alerts", "Job", "Filter"]]) {
        await at(page, path);
        await field(page, label).fill('31 "Febuary"');
        await press(button(page, action));
        await page.getByRole("alert").getByText(`${label} cannot be “31 "Febuary"”`).waitFor();
        assert.equal(await page.locator("[aria-invalid]").inputValue(), '31 "Febuary"');
        await assertAccessible(page);
        await assertFits(page);
        await shoot(page, `bad-value-${path.slice(1)}-${name}`);
      }
    }, options));

  test(`${name}: a filter that matches nothing is not good news, and a silenced alert is not firing`, () =>
    visit(anthill("open", "--print"), async (page) => {
      assert.equal(await page.locator("#firing").innerText(), "1 alert firing. The latest: it is loud");
      await press(page.locator("#silenced").getByRole("link", { name: "1 alert" }));
      await field(page, "Node").fill("node-2");
      await press(button(page, "Filter"));
      await page.getByText("No firing alert matches this filter").waitFor();
      assert.equal(await page.locator("main .fine").count(), 0);
      await assertAccessible(page);
      await at(page, "/jobs?name=nothing");
      await page.getByText("No job matches this search").waitFor();
    }, options));
}

for (const [name, device] of Object.entries(DEVICES)) {
  for (const colorScheme of ["light", "dark"]) {
    test(`${name}, ${colorScheme}: states and reasons are on the screen, in local time and with enough contrast`, () =>
      visit(anthill("open", "--print"), async (page) => {
        await assertOnScreen(page, page.locator("#nodes").getByText("the fan rattles"));
        await assertOnScreen(page, page.locator("main table .state.running"));
        // Axe checks the contrast of these tiles' names.
        await Promise.all([".drained", ".down"].map((state) => page.locator(`.map.named ${state}`).waitFor()));
        await assertAccessible(page);
        await shoot(page, `lists-${name}-${colorScheme}`);
        await at(page, "/queue");
        const reason = page.locator("#waiting td", { hasText: /waiting until 1 Mar \d+, 23:00:00/ });
        await reason.waitFor();
        await assertOnScreen(page, reason);
        await assertAccessible(page);
        await assertFits(page);
        await shoot(page, `queue-${name}-${colorScheme}`);
      }, { ...device, colorScheme, timezoneId: "Asia/Tokyo", locale: "en-GB" }));
  }
}

test("a user is told that other users' jobs are hidden, instead of being shown zeros", async (context) => {
  const site = scratchCluster();
  const dir = join(site.folder, "cluster");
  mkdirSync(dir);
  site.anthill("init", "--name", "c1", "--address", "127.0.0.1:7170");
  writeFileSync(join(dir, "secret"), "correct horse battery\n", { mode: 0o600 });
  writeFileSync(join(dir, "anthill.toml"), `[collector]\nproxy_secret_file = "${join(dir, "secret")}"\n`);
  const collector = spawn(binary, ["collector"], { env: { ...process.env, ANTHILL_DIR: dir }, stdio: "ignore" });
  context.after(() => collector.kill() && once(collector, "exit"));
  await eventually("the collector has a quorum", () => site.json("status").quorum);
  site.anthill("policy", "--public-queue", "off");
  const extraHTTPHeaders = { "X-Remote-User": "u1", "X-Anthill-Proxy-Secret": "correct horse battery" };
  for (const [name, device] of Object.entries(DEVICES)) {
    await visit("http://127.0.0.1:7170/", async (page) => {
      for (const path of ["/", "/queue", "/jobs?user=root", "/usage?user=root", "/alerts", "/users/root"]) {
        await at(page, path);
        await page.getByText("Other users' jobs are hidden from you").waitFor();
        assert.doesNotMatch(await page.locator("main").innerText(), /No jobs here|Nothing is|\b0 (ran|core-hours)/, path);
        await assertAccessible(page);
      }
      await shoot(page, `hidden-${name}`);
    }, { ...device, extraHTTPHeaders });
  }
});
