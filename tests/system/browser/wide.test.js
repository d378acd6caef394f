// Tests the pages of wide jobs: a real one on 256 agents, and a day on 32 nodes from an archive.

import assert from "node:assert/strict";
import { existsSync, readdirSync, writeFileSync } from "node:fs";
import { setPriority } from "node:os";
import { join } from "node:path";
import { after, before, test } from "node:test";

import { browse, drawn, shoot } from "./browsing.js";
import { binary, clustercockpit, scratchCluster, workload } from "./cluster.js";

const { anthill, json, submit } = scratchCluster();
const visit = browse();

// Raises the collector's priority. With only an equal share of the CPUs beside 256 agents, it would
// stall until its connections timed out. The kernel weighs either sessions or threads, so set both.
function favour(pid) {
  if (existsSync(`/proc/${pid}/autogroup`)) writeFileSync(`/proc/${pid}/autogroup`, "-20");
  for (const thread of readdirSync(`/proc/${pid}/task`)) {
    try {
      setPriority(Number(thread), -20);
    } catch (error) {
      if (error.info?.code !== "ESRCH") throw error;
    }
  }
}

before(() => {
  anthill("up", "--detach", "--port", "0", "--nodes", "256", "--cpus", "2");
  favour(json("status").collectors[0].pid);
});
after(() => anthill("down"));

// Returns each row's name, and how much colour is painted in it.
async function heatMap(page) {
  return page.locator("#chart-heat canvas").evaluate((canvas) => JSON.parse(canvas.closest("figure").dataset.chart).traces.map(({ name }, row) => {
    const { data } = canvas.getContext("2d").getImageData(0, row, canvas.width, 1);
    return [name, data.filter((_, n) => n % 4 === 3).reduce((sum, opacity) => sum + opacity, 0)];
  }));
}

test("the one busy rank of 256 is named, and is the stripe in the heat map", () => {
  const task = `if [ $ANTHILL_RANK = 77 ]; then exec ${workload} spin 6; fi; sleep 4`;
  const job = submit("wide", `${binary} run -- sh -c '${task}'`, "--nodes", "256");
  anthill("wait", job);
  return visit(anthill("open", job, "--print"), async (page) => {
    await page.getByText("Rank 77 on node-78 worked").waitFor();
    const busiest = async () => (await heatMap(page)).sort(([, a], [, b]) => b - a);
    assert.deepEqual([(await busiest()).length, (await busiest())[0][0]], [256, "rank 77"]);
    await drawn(page, "network");
    await shoot(page, "job-256");
    await page.getByRole("link", { name: "CPU", exact: true }).press("Enter");
    await page.getByText("CPU, by node").waitFor();
    assert.equal((await busiest())[0][0], "node-78");
    await page.getByRole("link", { name: "Cluster" }).click();
    await page.locator("#map-node-256.up").waitFor();
    anthill("node", "drain", "node-9");
    await page.locator("#map-node-9.drained").waitFor();
    await shoot(page, "overview-256");
    await page.getByRole("link", { name: "List all" }).click();
    for (const [find, rows, pages] of [["node-[1-200]", 200, 0], ["node-[1-201]", 200, 1], [" Drained", 1, 0], ["DE-25", 8, 0]]) {
      await page.getByLabel("Name, list or state").fill(find);
      await Promise.all([page.waitForEvent("load"), page.keyboard.press("Enter")]);
      assert.deepEqual([await page.locator("#nodes tbody tr").count(), await page.getByRole("link", { name: "Next" }).count()], [rows, pages], find);
    }
  });
});

test("the real job's page has every metric, and zooming fetches its finest points", () => {
  const [{ id }] = json("import", "clustercockpit", join(clustercockpit, "archive"));
  return visit(anthill("open", id, "--print"), async (page) => {
    assert.match(await page.locator(".tiles").innerText(), /18\.4[^]*34\.9 GiB[^]*1d[^]*225\.6\s+GF/);
    assert.deepEqual([(await heatMap(page)).length, await page.locator("figure").count()], [32, 10]);
    const interval = async () => (await drawn(page, "metric-8")).points.map(([second]) => second).slice(0, 2).reduce((a, b) => b - a);
    assert.equal(await interval(), 240);
    await shoot(page, "job-imported");
    for (let presses = 0; presses < 3; presses++) {
      const link = page.getByRole("link", { name: "Zoom in" });
      const href = await link.getAttribute("href");
      await link.press("Enter");
      await page.locator(`a[href="${href}"]`).waitFor({ state: "detached" });
    }
    await page.getByText("Each point covers 1m.").waitFor();
    assert.equal(await interval(), 60);
  });
});
