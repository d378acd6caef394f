// Follows an admin from the usage page to the jobs that need help, and prints the monthly report.

import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { pathToFileURL } from "node:url";

import { assertAccessible, assertFits, browse, DEVICES, shoot } from "../browsing.js";
import { scratchCluster, workload } from "../cluster.js";

const { folder, anthill, json } = scratchCluster();
const visit = browse();
const HOUR = 3600;

// Archives a job of last month that kept `load` percent of its CPUs busy.
function archive(id, load) {
  const today = new Date();
  const startTime = Date.UTC(today.getUTCFullYear(), today.getUTCMonth() - 1, 2 + (id % 24)) / 1000;
  const meta = {
    jobId: id, cluster: "old", user: `u${id % 14}`, project: `lab${id % 3}`, partition: id % 2 ? "cpu" : "large", startTime, duration: 30 * HOUR,
    jobState: "completed", shared: "none", resources: [{ hostname: "a1" }], numHwthreads: 4 * id, metaData: { jobName: `<i>a-long-name-of-a-parameter-study-${id}` },
  };
  const dir = join(folder, `archive/old/0/${id}/0`);
  mkdirSync(dir, { recursive: true });
  writeFileSync(join(dir, "meta.json"), JSON.stringify(meta));
  writeFileSync(join(dir, "data.json"), JSON.stringify({ cpu_user: { node: { timestep: HOUR, series: [{ hostname: "a1", data: Array(30).fill(load) }] } } }));
}

before(async () => {
  anthill("up", "--detach", "--port", "0");
  anthill("run", "--", workload, "spin", "2");
  for (let id = 1; id <= 30; id++) archive(id, id % 2 ? 20 : 95);
  anthill("import", "clustercockpit", "archive");
  const deadline = Date.now() + 120_000;
  while (json("jobs", "--all", "--with-findings").some((job) => !job.finding_labels)) {
    assert.ok(Date.now() < deadline, "the jobs were not assessed");
    await new Promise((resolve) => setTimeout(resolve, 500));
  }
});
after(() => anthill("down"));

for (const [name, device] of Object.entries(DEVICES)) {
  const open = (check) => visit(anthill("open", "--print"), async (page) => {
    await page.goto(new URL("/usage?from=-70d", page.url()).href);
    await check(page);
  }, { ...device, expected: /status of 400/ });
  const look = async (page, shot) => {
    await assertFits(page);
    await assertAccessible(page);
    await shoot(page, `${shot}-${name}`);
  };

  test(`${name}: who needs help leads to that user's jobs with that finding`, () => open(async (page) => {
    await page.getByRole("link", { name: "Who needs help" }).click();
    const worst = page.locator("#usage tbody tr").first();
    await worst.getByRole("link", { name: "idle CPUs" }).waitFor();
    assert.deepEqual((await worst.locator("td").allInnerTexts()).slice(0, 7), ["u1", "idle CPUs", "2", "5280", "1056", "4224", "20%"]);
    await look(page, "who-needs-help");
    await worst.getByRole("link", { name: "idle CPUs" }).press("Enter");
    await page.waitForURL(/\/jobs\?/);
    assert.equal(await page.locator("tbody .findings", { hasText: "idle CPUs" }).count(), 2);
    assert.equal(await page.getByLabel("Finding").inputValue(), "idle_cpus");
    await look(page, "jobs-with-finding");
  }));

  test(`${name}: the form takes two keys, and keeps them after a bad date`, () => open(async (page) => {
    await page.locator("select[name=by]").selectOption("account");
    await page.locator("select[name=then_by]").selectOption("application");
    await page.getByLabel("From").fill("whenever");
    await page.getByLabel("From").press("Enter");
    await page.locator("#form-errors").waitFor();
    await page.getByLabel("From").fill("-70d");
    await page.getByRole("button", { name: "Show" }).click();
    await page.getByRole("heading", { name: /By account and application/ }).waitFor();
    assert.match(await page.locator("#usage").innerText(), /lab0\s+\(unknown\)/);
    await page.getByRole("link", { name: "Functions and libraries" }).click();
    await page.locator("#functions code").first().waitFor();
    await look(page, "hotspots");
  }));

  test(`${name}: the monthly report downloads, opens offline and prints`, () => open(async (page) => {
    const [download] = await Promise.all([page.waitForEvent("download"), page.getByRole("button", { name: "Download" }).click()]);
    assert.match(download.suggestedFilename(), /^usage-\d{4}-\d\d\.html$/);
    const file = join(folder, download.suggestedFilename());
    await download.saveAs(file);
    await visit(pathToFileURL(file).href, async (report) => {
      assert.equal(await report.locator("dd").first().innerText(), "30");
      await look(report, "monthly-report");
      const pdf = await report.pdf({ format: "A4", path: join(import.meta.dirname, "../../../../target/screenshots/monthly-report.pdf") });
      assert.ok(pdf.toString("latin1").match(/\/Type \/Page\b/g).length <= 3);
    }, device);
  }));
}
