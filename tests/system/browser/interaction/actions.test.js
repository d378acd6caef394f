// Tests the buttons that act on jobs, nodes and alerts.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";

import { assertAccessible, assertFits, browse, button, INPUTS, shoot } from "../browsing.js";
import { eventually, scratchCluster } from "../cluster.js";

const HOSTILE = '"><img src=x onerror=alert(1)>';
const { folder, anthill, json, submit } = scratchCluster();
const visit = browse();
const outcome = (page, text) => page.locator("#outcome", { hasText: text }).waitFor();
const state = (page, text) => page.locator("h1 .state", { hasText: text }).waitFor();

before(() => {
  anthill("up", "--detach", "--port", "0", "--cpus", "2");
  writeFileSync(join(folder, "always.rhai"), 'const HOLD = "1s";\nfn fires(node) { true }\n');
  anthill("plugin", "add", "always.rhai");
});
after(() => anthill("down"));

for (const [name, [device, press]] of Object.entries(INPUTS)) {
  const options = { ...device, expected: /status of 400/ };

  test(`${name}: a hold that arrives after the job has started does not claim to have held it`, () => {
    const ahead = submit("ahead", "sleep 600", "--cpus", "2");
    const job = submit("next", "sleep 600", "--cpus", "2");
    return visit(anthill("open", job, "--print"), async (page) => {
      await page.route("**/hold", async (route) => {
        anthill("cancel", ahead);
        await eventually("the job runs", () => json("job", job).state === "running");
        await route.continue();
      });
      await press(button(page, "Hold"));
      await outcome(page, `Nothing was changed, because job ${job}'s state is already running.`);
      anthill("cancel", job);
    }, options);
  });

  test(`${name}: a job is held, changed, released, requeued and cancelled`, () => {
    const ahead = submit("ahead", "sleep 600", "--cpus", "2");
    const job = submit(HOSTILE, "sleep 600", "--cpus", "2", "--time", "1h");
    return visit(anthill("open", job, "--print"), async (page) => {
      const [form, question] = [page.getByRole("dialog"), page.getByRole("alertdialog")];
      await press(button(page, "Hold"));
      await button(page, "Release").waitFor();
      assert.equal(json("job", job).waits_for, "hold");
      anthill("cancel", ahead);

      await press(button(page, "Change"));
      await form.getByLabel("Memory").fill("plenty");
      await press(button(form, "Save"));
      await form.getByRole("alert").getByText("memory").waitFor();
      await assertAccessible(page);
      await assertFits(page);
      await shoot(page, `change-job-${name}`);
      await form.getByLabel("Memory").fill(" 64 mb");
      await form.getByLabel("CPUs per task").fill("1");
      // Saving must not undo a change that was made elsewhere.
      anthill("update", job, "--time", "2h");
      await press(button(form, "Save"));
      await outcome(page, `Changed job ${job}`);
      const { requested } = json("job", job);
      assert.deepEqual([requested.memory_bytes, requested.cpus_per_task, requested.time_seconds], [64 * 2 ** 20, 1, 7200]);

      await press(button(page, "Release"));
      await state(page, "running");
      await press(button(page, "Requeue"));
      await press(button(question, "Requeue"));
      await page.getByText("and was requeued").waitFor();
      await state(page, "running");

      await press(button(page, "Cancel job"));
      assert.match(await question.innerText(), new RegExp(`Cancel job ${job} \\("><img.*\\) of root\\?\\s+This stops the job, which has run for .* on node-1`));
      await assertAccessible(page);
      await shoot(page, `cancel-job-${name}`);
      // Neither Enter nor Escape agrees.
      await page.keyboard.press("Enter");
      await press(button(page, "Cancel job"));
      await page.keyboard.press("Escape");
      await question.waitFor({ state: "hidden" });
      await page.reload();
      assert.equal(json("job", job).state, "running");
      await press(button(page, "Cancel job"));
      await press(button(question, "Cancel job"));
      await state(page, "cancelled");
      assert.equal(await page.locator("#actions").count(), 0);
    }, options);
  });

  test(`${name}: an array is held, throttled, released and cancelled`, () => {
    const array = submit("sweep", "sleep 600", "--array", "1-5%1");
    return visit(anthill("open", array, "--print"), async (page) => {
      await button(page, "Requeue running tasks").waitFor();
      await press(button(page, "Hold waiting tasks"));
      await outcome(page, `Held array ${array}`);
      assert.equal(json("job", `${array}_5`).waits_for, "hold");
      await press(button(page, "Change"));
      await page.getByLabel("Tasks at a time").fill("2");
      await page.keyboard.press("Enter");
      await page.getByText("running 2 at a time").waitFor();
      await press(button(page, "Release held tasks"));
      await page.locator(".map .running").nth(1).waitFor();
      await press(button(page, "Cancel array"));
      await page.getByText("This stops 2 running tasks, and takes 3 waiting tasks off the queue.").waitFor();
      await press(button(page.getByRole("alertdialog"), "Cancel array"));
      await page.locator(".map .cancelled").nth(4).waitFor();
    }, options);
  });

  test(`${name}: a node is drained and resumed, and its alert is silenced`, () =>
    visit(anthill("open", "--print"), async (page) => {
      const form = page.getByRole("dialog");
      await page.goto(new URL("/nodes/node-1", page.url()).href);
      await press(button(page, "Drain"));
      await form.getByLabel("Reason").fill("New fans");
      await assertAccessible(page);
      await press(button(form, "Drain"));
      await state(page, "drained");
      assert.equal(json("nodes")[0].reason, "New fans");
      await press(button(page, "Resume"));
      await state(page, "up");

      await press(page.getByRole("link", { name: "Alerts", exact: true }));
      await press(button(page, "Silence"));
      await form.getByRole("heading", { name: "Silence always on node-1" }).waitFor();
      await form.getByLabel("For how long").fill("3 h");
      await assertAccessible(page);
      await press(button(form, "Silence"));
      await page.locator("#silences").getByText("always on node-1").waitFor();
      const hoursLeft = (Date.parse(json("silence", "list")[0].until) - Date.now()) / 3_600_000;
      assert.ok(hoursLeft > 2.9 && hoursLeft <= 3, `${hoursLeft}`);
      await assertFits(page);
      await shoot(page, `silenced-${name}`);
      await press(button(page, "End silence"));
      await button(page, "Silence").waitFor();
      assert.deepEqual(json("silence", "list"), []);
    }, options));
}

test("a retry after a lost answer extends a job once, and shortening it asks first", () => {
  const job = submit("long", "sleep 600", "--time", "1h");
  return visit(anthill("open", job, "--print"), async (page) => {
    await state(page, "running");
    await page.route("**/update", (route) => route.fetch().then(() => route.abort()), { times: 1 });
    await button(page, "Change").click();
    await page.getByLabel("Time limit").fill("+30m");
    await button(page, "Save").click();
    await page.getByText("may or may not have been made").waitFor();
    await button(page, "Save").click();
    await outcome(page, "Changed");
    assert.equal(json("job", job).requested.time_seconds, 5400);

    await button(page, "Change").click();
    await page.getByLabel("Time limit").fill("1s");
    await button(page, "Save").click();
    await page.getByText("is stopped at once").waitFor();
    assert.equal(json("job", job).requested.time_seconds, 5400);
    await button(page, "Change it").click();
    await state(page, "timeout");
  }, { expected: /ERR_FAILED/ });
});

test("agreeing to cancel a job that has ended meanwhile does not claim to have cancelled it", () => {
  const job = submit("brief", "until [ -e finish ]; do sleep 0.1; done");
  return visit(anthill("open", job, "--print"), async (page) => {
    await button(page, "Cancel job").click();
    writeFileSync(join(folder, "finish"), "");
    await state(page, "completed");
    await button(page.getByRole("alertdialog"), "Cancel job").click();
    await outcome(page, "Nothing was done");
  });
});

test("the cookie alone changes nothing, and the page then asks for a sign-in", () => {
  const job = submit("kept", "true", "--hold");
  return visit(anthill("open", job, "--print"), async (page) => {
    await page.evaluate(() => localStorage.clear());
    await button(page, "Release").click();
    await page.locator("#outcome").getByRole("link", { name: "Sign in" }).waitFor();
    assert.equal(json("job", job).waits_for, "hold");
  }, { expected: /status of 403/ });
});
