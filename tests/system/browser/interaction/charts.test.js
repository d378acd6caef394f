// Tests the cluster over time, the page that charts any metric, and a node's past jobs.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";

import { assertAccessible, assertFits, browse, DEVICES, shoot } from "../browsing.js";
import { eventually, scratchCluster } from "../cluster.js";

const { anthill, json, submit } = scratchCluster();
const visit = browse();

const at = (page, path) => page.goto(new URL(path, page.url()).href);
const chartData = async (page, id) => {
  await page.locator(`#chart-${id} .plot svg`).waitFor();
  return JSON.parse(await page.locator(`#chart-${id}`).getAttribute("data-chart"));
};
const submitWithEnter = (page, field) => Promise.all([page.waitForEvent("load"), field.press("Enter")]);

before(async () => {
  anthill("up", "--detach", "--port", "0", "--cpus", "2", "--nodes", "3");
  submit("first", "sleep 6", "--cpus", "2", "--on", "node-1");
  anthill("wait", submit("second", "sleep 6", "--cpus", "2", "--on", "node-1"));
  await eventually("every node has samples", () => json("query", "--promql", "anthill_node_load1").data.result.length === 3);
});
after(() => anthill("down"));

for (const [name, device] of Object.entries(DEVICES)) {
  test(`the cluster over time shows allocations, use, the queue and waits (${name})`, () => visit(anthill("open", "--print"), async (page) => {
    await page.getByRole("link", { name: "Charts", exact: true }).click();
    await page.getByRole("link", { name: "year" }).click();
    await page.locator("#spans [aria-current]", { hasText: "year" }).waitFor();
    const peaks = async (id) => Object.fromEntries((await chartData(page, id)).traces.map((trace) => [trace.name, Math.max(...trace.values)]));
    const cpus = await peaks("cpus");
    assert.ok(cpus.offered === 6 && cpus.allocated > 0 && cpus.allocated <= 2 && cpus.used > 0, JSON.stringify(cpus));
    assert.ok((await peaks("queue")).waiting > 0);
    assert.ok((await peaks("waits")).longest > 0);
    await assertFits(page);
    await assertAccessible(page);
    await shoot(page, `timeline-${name}`);
  }, device));

  test(`a chart of chosen nodes has a link that shows the same chart (${name})`, () => visit(anthill("open", "--print"), async (page) => {
    await at(page, "/chart?from=-2m");
    await page.getByLabel("Metric").fill("Memory_Used_Bytes");
    await page.getByLabel("Nodes").fill("node-1, node-3");
    await submitWithEnter(page, page.getByLabel("Nodes"));
    assert.deepEqual((await chartData(page, "query")).traces.map((trace) => trace.name), ["node-1", "node-3"]);
    await assertFits(page);
    await assertAccessible(page);
    await shoot(page, `chart-${name}`);

    await at(page, await page.locator("#fixed-link").getAttribute("href"));
    const { span, unit } = await chartData(page, "query");
    assert.match(unit, /iB$/);
    await page.getByRole("link", { name: "PromQL" }).click();
    assert.equal(await page.getByLabel("Query").inputValue(), 'anthill_node_memory_used_bytes{node=~"node-(1|3)"}');
    assert.deepEqual((await chartData(page, "query")).span, span);

    await page.getByLabel("Query").fill("sum(<b>");
    await page.getByRole("button", { name: "Show" }).click();
    await page.locator("#form-errors", { hasText: "arse error" }).waitFor();
    assert.equal(await page.getByLabel("Query").inputValue(), "sum(<b>");
    await assertAccessible(page);
    await shoot(page, `chart-error-${name}`);
  }, { ...device, expected: /status of 400/ }));

  test(`a node's page lists the jobs that ran on it (${name})`, () => visit(anthill("open", "--print"), async (page) => {
    const listed = async (node) => {
      await at(page, `/nodes/${node}`);
      return page.locator("#past-jobs td.name").allInnerTexts();
    };
    assert.deepEqual(await listed("node-2"), []);
    assert.deepEqual(await listed("node-1"), ["second", "first"]);
    await shoot(page, `node-past-${name}`);
  }, device));
}
