// Tests the pages of real jobs in headless Chromium.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { pathToFileURL } from "node:url";

import { browse, drawn, shoot } from "./browsing.js";
import { binary, scratchCluster, workload } from "./cluster.js";

const HOSTILE = "<script>alert(1)</script>";
const { folder, anthill, submit } = scratchCluster();
const visit = browse();

function stored(metric, job) {
  return JSON.parse(anthill("query", metric, "--job", job, "--json"))[0].points;
}

let solver, hostile;

before(async () => {
  anthill("up", "--detach", "--port", "0", "--cpus", "4", "--collectors", "3");
  const phases = `${workload} spin 4; ${binary} mark writing; ${workload} write 100; ${workload} share 200; ${workload} spin 2`;
  solver = submit("solver", phases, "--cpus", "2", "--mem", "512M", "--time", "1m");
  hostile = submit(HOSTILE, `sleep 2 # "><img src=x onerror=alert(2)>`);
  anthill("wait", solver, hostile);
});

after(() => anthill("down"));

async function assertDrawnFromStoredData(page) {
  const charts = {
    cpu: "cpu_used_cores",
    memory: "memory_used_bytes",
    io: "io_written_bytes_per_second",
  };
  for (const [chart, metric] of Object.entries(charts)) {
    const { points, unit } = await drawn(page, chart);
    const scale = { K: 2 ** 10, M: 2 ** 20, G: 2 ** 30 }[unit[0]] ?? 1;
    const expected = new Map(stored(metric, solver));
    assert.ok(points.length >= 8, `${chart} has ${points.length} points`);
    for (const [second, value] of points.filter(([second, value]) => value !== null || expected.has(second))) {
      assert.ok(Math.abs(value - expected.get(second) / scale) < 0.001, `${chart} at ${second}: ${value} ${unit}`);
    }
  }
  const [cpu, memory] = [await drawn(page, "cpu"), await drawn(page, "memory")];
  const highest = ({ points }) => Math.max(...points.map(([, value]) => value));
  assert.deepEqual([cpu.levels[0], memory.levels[0], memory.unit], [2, 512, "MiB"]);
  // A busy machine gives the job only a part of a core.
  assert.ok(highest(cpu) > 0.05 && Math.abs(highest(memory) - 200) < 20, `${highest(cpu)}, ${highest(memory)}`);
}

test("a job's page draws its own data against what it requested", () =>
  visit(anthill("open", solver, "--print"), async (page) => {
    assert.equal(new URL(page.url()).search, "", "the sign-in code stays in the address bar");
    await assertDrawnFromStoredData(page);
    assert.match(await page.locator(".tiles").innerText(), /of 2 CPUs[^]*of 512 MiB[^]*of 1m[^]*MiB\s+written/);
    await shoot(page, "job");
  }));

test("a report opens offline, with the same charts", () => {
  anthill("report", solver, "-o", "report.html");
  return visit(pathToFileURL(join(folder, "report.html")).href, async (page) => {
    await assertDrawnFromStoredData(page);
    await shoot(page, "report-dark");
  }, { offline: true, colorScheme: "dark" });
});

test("a job's name and command show as text", async () => {
  const showsText = async (page) => {
    assert.equal(await page.locator(".job-name").innerText(), HOSTILE);
    assert.equal(await page.title(), `Job ${hostile}: ${HOSTILE} · Anthill`);
  };
  await visit(anthill("open", "--print"), async (page) => {
    await page.getByRole("link", { name: HOSTILE }).waitFor();
    await shoot(page, "overview");
    await page.getByRole("link", { name: "Jobs", exact: true }).click();
    await page.waitForURL("**/jobs");
    await shoot(page, "jobs");
    await page.getByRole("link", { name: HOSTILE }).click();
    await showsText(page);
    // A report leaves the command out.
    assert.match(await page.locator("#facts").innerText(), /"><img src=x onerror=alert\(2\)>/);
  });
  anthill("report", hostile, "-o", "hostile.html");
  await visit(pathToFileURL(join(folder, "hostile.html")).href, showsText);
});

test("a page follows its job from the queue to its end", () => {
  const until = (file) => `until [ -e ${file} ]; do sleep 0.1; done`;
  submit("ahead", until("start"), "--cpus", "4");
  const job = submit("live", until("stop"));
  return visit(anthill("open", job, "--print"), async (page) => {
    await page.getByText("Waiting for free CPUs").waitFor();
    await shoot(page, "pending");
    await page.getByRole("link", { name: "Queue" }).click();
    await page.locator("#waiting").getByText("waiting for free CPUs").waitFor();
    await shoot(page, "queue-phone");
    await page.getByRole("link", { name: "live" }).click();
    writeFileSync(join(folder, "start"), "");
    const { points } = await drawn(page, "cpu");
    await page.waitForFunction((count) => document.querySelector("#chart-cpu path.line").getAttribute("d").split("L").length > count + 1, points.length);
    await shoot(page, "running-phone");
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), "it scrolls sideways");
    writeFileSync(join(folder, "stop"), "");
    await page.locator("h1 .state", { hasText: "completed" }).waitFor();
  }, { viewport: { width: 390, height: 800 } });
});

test("dragging zooms every chart, the pointer shows in all, and a legend hides a line", () =>
  visit(anthill("open", solver, "--print"), async (page) => {
    const whole = (await drawn(page, "cpu")).points.length;
    await page.locator("#chart-timeline").getByText("writing").waitFor();
    const box = await page.locator("#chart-cpu .plot").boundingBox();
    await page.mouse.move(box.x + 0.4 * box.width, box.y + 60);
    const cursors = await page.locator("#chart-cpu .cursor, #chart-io .cursor").evaluateAll((all) => all.map((one) => one.offsetLeft));
    assert.ok(cursors.length === 2 && cursors[0] > 100 && cursors[0] === cursors[1], `${cursors}`);
    await page.mouse.down();
    await page.mouse.move(box.x + 0.6 * box.width, box.y + 60, { steps: 5 });
    await page.mouse.up();
    await page.getByRole("link", { name: "Whole run" }).waitFor();
    const [cpu, memory] = [await drawn(page, "cpu"), await drawn(page, "memory")];
    assert.ok(cpu.points.length < 0.7 * whole && cpu.range[1] - cpu.range[0] < 0.7 * whole, JSON.stringify(cpu));
    assert.deepEqual(memory.range, cpu.range);
    await page.goBack();
    await page.getByRole("link", { name: "Whole run" }).waitFor({ state: "detached" });
    assert.equal((await drawn(page, "cpu")).points.length, whole);

    await page.getByRole("button", { name: "page cache" }).press("Enter");
    assert.deepEqual(await page.locator("#chart-memory g").evaluateAll((all) => all.map((one) => one.dataset.name)), ["needed"]);
    await page.getByLabel("Switch between light and dark").press("Enter");
    await page.reload();
    await drawn(page, "cpu");
    assert.equal(await page.evaluate(() => getComputedStyle(document.body).backgroundColor), "rgb(22, 23, 26)");
    await shoot(page, "job-dark");
  }, { timezoneId: "Asia/Kolkata" }));

test("a job's data and the usage download, and two jobs compare", () =>
  visit(anthill("open", solver, "--print"), async (page) => {
    const download = async (name) => {
      const [file] = await Promise.all([page.waitForEvent("download"), page.getByRole("link", { name, exact: true }).click()]);
      return readFileSync(await file.path(), "utf8");
    };
    const series = JSON.parse(await download("JSON")).find(({ metric }) => metric === "cpu_used_cores");
    assert.deepEqual(series.points, stored("cpu_used_cores", solver));
    assert.ok((await download("CSV")).split("\n").filter((line) => line.includes("cpu_used_cores")).length >= 8);
    await page.getByLabel("Compare with job").fill(hostile);
    await page.keyboard.press("Enter");
    await page.getByRole("button", { name: `job ${hostile}` }).first().waitFor();
    await shoot(page, "comparison");
    await page.getByRole("link", { name: "Usage" }).click();
    await page.getByLabel(/^By/).selectOption("job");
    await page.getByRole("button", { name: "Show" }).click();
    await page.locator("#usage").getByText("solver").waitFor();
    assert.match(await download("CSV"), /^key,.*\n1,.*,solver,/);
    await shoot(page, "usage");
  }));

test("jobs are searched and paged through, and an array is one row that leads to its tasks", () => {
  const array = submit("Sweep", 'test "$ANTHILL_ARRAY_INDEX" != 3', "--array", "1-5");
  assert.throws(() => anthill("wait", array));
  return visit(anthill("open", "--print"), async (page) => {
    const ids = () => page.locator("#jobs tbody td:first-child").allInnerTexts();
    const search = async () => {
      await Promise.all([page.waitForEvent("load"), page.getByRole("button", { name: "Search" }).click()]);
      return ids();
    };
    await page.goto(new URL("/jobs?limit=2", page.url()).href);
    const pages = [await ids()];
    while (await page.getByRole("link", { name: "Older jobs" }).isVisible()) {
      await Promise.all([page.waitForEvent("load"), page.getByRole("link", { name: "Older jobs" }).click()]);
      pages.push(await ids());
    }
    assert.deepEqual(pages.flat().map(Number), Array.from({ length: array }, (_, n) => array - n));
    await page.getByLabel("Name").fill("swee");
    assert.deepEqual(await search(), [array]);
    await page.getByLabel("State").selectOption("failed");
    assert.deepEqual(await search(), [`${array}_3`]);
    await page.getByRole("link", { name: "Sweep" }).click();
    await page.locator(".byline").getByRole("link", { name: array }).click();
    await page.getByText("1 of its 5 tasks did not complete").waitFor();
    await shoot(page, "array");
    await page.locator(".byline a").first().click();
    await page.getByText("Most wasted").waitFor();
    await shoot(page, "user");
  });
});

test("a node's page draws its series", () =>
  visit(anthill("open", "--print"), async (page) => {
    await page.getByRole("link", { name: "node-1" }).first().click();
    for (const chart of ["cpu", "memory", "network", "filesystems"]) {
      assert.ok((await drawn(page, chart)).points.length >= 8, chart);
    }
    await page.locator("#chart-cores canvas").waitFor();
    await shoot(page, "node");
  }));

test("the front page follows the loss of collectors, and of the quorum", () =>
  visit(anthill("open", "--print"), async (page) => {
    const { collectors } = JSON.parse(anthill("status", "--json"));
    const others = collectors.filter(({ url }) => !page.url().startsWith(url));
    await page.getByText("can survive the loss of any one collector").waitFor();
    process.kill(others[0].pid, "SIGKILL");
    await page.getByText("may not survive another failure").waitFor();
    await page.locator("#collectors tr", { hasText: others[0].name }).getByText("unreachable").waitFor();
    await shoot(page, "overview-degraded");
    process.kill(others[1].pid, "SIGKILL");
    await page.getByText("has no quorum").waitFor();
    await page.locator("#nodes td:nth-child(7)", { hasText: /^[1-9]/ }).waitFor();
    await shoot(page, "overview-no-quorum");
    await page.getByRole("link", { name: "solver" }).click();
    await page.getByText("Samples may be missing").waitFor();
    await assertDrawnFromStoredData(page);
  }));
