// Tests that a live page stays current without disturbing its user, and says so when it is not current.

import assert from "node:assert/strict";
import { appendFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";

import { assertAccessible, assertFits, browse, DEVICES, drawn, shoot } from "../browsing.js";
import { binary, scratchCluster, workload } from "../cluster.js";

const { folder, anthill, json, submit } = scratchCluster();
const visit = browse();
const until = (file) => `until [ -e ${file} ]; do sleep 0.1; done`;
const touch = (file) => writeFileSync(join(folder, file), "");
const status = (page, text) => page.locator("#freshness", { hasText: text }).waitFor();
const selected = (page) => page.evaluate(() => getSelection().toString());
const nextUpdate = (page) => page.evaluate(() => new Promise((resolve) => document.addEventListener("anthill:change", () => resolve(), { once: true })));
const pageOf = (page, path) => page.goto(new URL(path, page.url()).href);

before(() => anthill("up", "--detach", "--port", "0", "--cpus", "4", "--collectors", "3"));
after(() => anthill("down"));

for (const [name, device] of Object.entries(DEVICES)) {
  test(`${name}: a job goes from the queue to its end without a reload, or the loss of typed or selected text`, () => {
    const script = `${workload} spin 3; ${until(`mark-${name}`)}; ${binary} mark second-phase; ${until(`end-${name}`)}`;
    const job = submit("followed", script, "--hold");
    return visit(anthill("open", job, "--print"), async (page) => {
      page.on("load", () => assert.fail("the page was loaded again"));
      await page.locator(".job-name").selectText();
      anthill("release", job);
      await drawn(page, "cpu");
      await page.locator("#flame-legend i").first().waitFor();
      assert.equal(await selected(page), "followed");

      await page.getByLabel("Compare with job").fill("12");
      touch(`mark-${name}`);
      await page.locator("#chart-timeline").getByText("second-phase").first().waitFor();
      await page.keyboard.type("3");
      assert.equal(await page.getByLabel("Compare with job").inputValue(), "123");

      await page.locator("h1").selectText();
      touch(`end-${name}`);
      await page.locator("h1 .state", { hasText: "completed" }).waitFor();
      await page.locator("#freshness:empty").waitFor({ state: "attached" });
      assert.match(await selected(page), /^followed/);
    }, device);
  });

  test(`${name}: a click, the focus and a selection stay with their row while rows come and go`, () => {
    const [chosen, other] = ["chosen", "other"].map((kind) => submit(`${kind}-${name}`, "true", "--hold"));
    return visit(anthill("open", "--print"), async (page) => {
      await pageOf(page, "/jobs?state=pending");
      const link = page.getByRole("link", { name: `chosen-${name}` });
      await link.focus();
      await link.selectText();
      const newer = submit(`newer-${name}`, "true", "--hold");
      anthill("cancel", other);
      await page.getByRole("link", { name: `other-${name}` }).waitFor({ state: "detached" });
      await page.getByRole("link", { name: `newer-${name}` }).waitFor();
      assert.equal((await selected(page)).trim(), `chosen-${name}`);
      assert.ok(await link.evaluate((one) => one === document.activeElement));

      await link.hover();
      await page.mouse.down();
      anthill("cancel", newer);
      await (await page.waitForResponse(/\/jobs\?/)).finished();
      await page.waitForTimeout(200);
      await page.mouse.up();
      await page.waitForURL(`**/jobs/${chosen}`);
      anthill("cancel", chosen);
    }, device);
  });

  test(`${name}: output follows its end, but stays still while it is scrolled back`, () => {
    const job = submit("talker", `seq -f 'line %g' 100; tail -F more-${name} 2>/dev/null`);
    const say = (text) => appendFileSync(join(folder, `more-${name}`), text);
    return visit(anthill("open", job, "--print"), async (page) => {
      const log = page.locator(".tail");
      await log.getByText("line 100").waitFor();
      say("followed\n");
      await log.getByText("followed").waitFor();
      const view = () => log.evaluate((box) => [box.scrollTop, box.scrollHeight, box.textContent]);
      await log.evaluate((box) => box.scrollBy(0, -200));
      const before = await view();
      say("later\n".repeat(300));
      await page.locator(".tail[data-paused]").waitFor();
      await nextUpdate(page);
      assert.deepEqual(await view(), before);
      await shoot(page, `output-paused-${name}`);
      await log.press("End");
      await log.getByText("later").waitFor();
      anthill("cancel", job);
    }, device);
  });

  test(`${name}: a page says that its collector is frozen, and is current soon after it thaws`, () =>
    visit(anthill("open", "--print"), async (page) => {
      const { pid } = json("status").collectors.find(({ url }) => page.url().startsWith(url));
      await status(page, "Live");
      process.kill(pid, "SIGSTOP");
      try {
        await status(page, "Not updating");
        assert.match(await page.locator("#trouble").innerText(), /This page is from .*\d.* The collector does not answer/);
        await assertAccessible(page);
        await shoot(page, `frozen-${name}`);
        await page.waitForTimeout(15_000);
        assert.equal(await page.locator("#freshness").innerText(), "Not updating");
      } finally {
        process.kill(pid, "SIGCONT");
      }
      await status(page, "Live");
      await page.getByText("can survive the loss of any one collector").waitFor();
      assert.equal(await page.locator("#trouble").innerText(), "");
    }, device));

  test(`${name}: a page asks for a sign-in once its session is revoked, and revives after one`, () =>
    visit(anthill("open", "--print"), async (page) => {
      anthill("token", "revoke", "--all");
      await page.locator("#trouble", { hasText: "You are signed out" }).waitFor();
      assert.equal(await page.getByRole("link", { name: "Sign in" }).getAttribute("href"), "/sign-in?next=%2F");
      await assertAccessible(page);
      await (await page.context().newPage()).goto(anthill("open", "--print"));
      await status(page, "Live");
    }, { ...device, expected: /status of 40[13]/ }));
}

test("a page's refreshes are timed by its cost and its deadlines, and not by one stall", () =>
  visit(anthill("open", "--print"), async (page) => {
    const response = await page.request.get(page.url());
    const held = [];
    await page.route(page.url(), (route) => held.push(route));
    await page.clock.install({ time: 0 });
    await page.clock.pauseAt(1000);
    await Promise.all([page.reload(), page.waitForRequest(page.url()).then(() => nextRequest()).then((route) => route.fulfill({ response }))]);

    async function nextRequest() {
      for (const deadline = Date.now() + 30_000; held.length === 0; await new Promise((resolve) => setTimeout(resolve, 20))) {
        assert.ok(Date.now() < deadline, "the page did not ask again");
      }
      return held.shift();
    }
    const freshness = () => page.locator("#freshness").innerText();
    // Checks that the page waits for `intervalMs`, and answers after `tookMs`. Returns its status just before the answer.
    async function answer(intervalMs, tookMs) {
      await page.clock.runFor(intervalMs - 1);
      await new Promise((resolve) => setTimeout(resolve, 200));
      assert.equal(held.length, 0, "the page asked too soon");
      await page.clock.runFor(1);
      const route = await nextRequest();
      await page.clock.runFor(tookMs);
      const before = await freshness();
      await page.evaluate(() => void (window.updated = new Promise((resolve) => document.addEventListener("anthill:change", () => resolve()))));
      await route.fulfill({ response });
      await page.evaluate(() => window.updated);
      return before;
    }
    assert.equal(await answer(2000, 3999), "Live");
    assert.equal(await answer(2000, 4000), "Not updating");
    await answer(2000, 1000);
    assert.equal(await freshness(), "Updates every 10 s");
    await answer(10_000, 3500);
    await answer(10_000, 3500);
    await answer(10_000, 3500);
    await answer(30_000, 0);
    await page.clock.runFor(2000);
    await nextRequest();
    await page.clock.runFor(29_999);
    const abandoned = page.waitForEvent("requestfailed");
    await page.clock.runFor(1);
    await abandoned;
    await answer(2000, 0);
    assert.equal(await freshness(), "Live");
  }));

test("a patched element equals its newest copy, whatever came before", () =>
  visit(anthill("open", "--print"), async (page) => {
    const failure = await page.evaluate(async () => {
      const { patcher } = await import(document.querySelector("script[src$='/live.js']").src.replace("live.js", "patch.js"));
      let seed = 1;
      const pick = (choices) => choices[(seed = (seed * 48271) % 2147483647) % choices.length];
      const html = (depth) => Array.from({ length: pick([0, 1, 3, 6]) }, () => {
        const tag = pick(["div", "section", "span", ""]);
        if (!tag || depth === 0) return pick(["a", "ab", "b😀", "b😁", " ", "<!--c-->"]);
        return `<${tag} ${pick(["", "id=x", "id=y", "class=c", "class='c d'", "tabindex=0"])}>${html(depth - 1)}</${tag}>`;
      }).join("");
      const shown = document.body.appendChild(document.createElement("div"));
      const patch = patcher(shown, () => false);
      for (let round = 0; round < 2000; round++) {
        const newer = Object.assign(document.createElement("div"), { innerHTML: html(3) });
        const wanted = newer.cloneNode(true);
        pick([...shown.querySelectorAll("[tabindex]"), shown]).focus();
        patch(newer);
        if (!shown.isEqualNode(wanted)) return `round ${round}: ${shown.innerHTML} is not ${wanted.innerHTML}`;
      }
      return null;
    });
    assert.equal(failure, null);
  }));

test("every page names the lost collectors, and the queue promises no start without a quorum", () => {
  const ahead = submit("ahead", "sleep 600", "--cpus", "4", "--time", "10m");
  submit("behind", "true", "--cpus", "4", "--time", "1m");
  return visit(anthill("open", "--print"), async (page) => {
    const others = json("status").collectors.filter(({ url }) => !page.url().startsWith(url));
    await page.getByText("can survive the loss of any one collector").waitFor();
    process.kill(others[0].pid, "SIGKILL");
    await page.locator("#verdict", { hasText: `${others[0].name} is unreachable` }).waitFor();
    await pageOf(page, "/queue");
    await page.locator("#waiting time").waitFor();
    process.kill(others[1].pid, "SIGKILL");
    const banner = page.locator("#no-quorum", { hasText: `cannot reach ${others[0].name} or ${others[1].name}` });
    await banner.waitFor();
    assert.equal(await page.locator("#waiting time").count(), 0);
    for (const { viewport } of Object.values(DEVICES)) {
      await page.setViewportSize(viewport);
      for (const path of ["/", "/queue", "/jobs", "/alerts", "/usage", "/budgets", "/reservations", "/nodes/node-1", "/nodes/missing", `/jobs/${ahead}`]) {
        await pageOf(page, path);
        await banner.waitFor();
        await assertFits(page);
      }
    }
    await page.getByRole("button", { name: "Cancel job" }).click();
    await page.getByRole("alertdialog").getByRole("button", { name: "Cancel job" }).click();
    await page.locator("#outcome", { hasText: "no quorum" }).waitFor();
    await assertAccessible(page);
    await shoot(page, "no-quorum-phone");
  }, { expected: /status of (404|503)/ });
});
