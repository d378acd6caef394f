// Real pages of real jobs, in headless Chromium. Screenshots go to target/screenshots.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, mkdtempSync, writeFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { after, before, test } from "node:test";
import { pathToFileURL } from "node:url";

import { chromium } from "playwright-core";

const { ANTHILL_TEST_BINARY: binary, ANTHILL_TEST_WORKLOAD: workload, ANTHILL_TEST_DIR: scratch } = process.env;
const HOSTILE = "<script>alert(1)</script>";
const folder = mkdtempSync(join(scratch, "browser-"));
const screenshots = join(import.meta.dirname, "../../../target/screenshots");

function anthill(...words) {
  const env = { ...process.env, ANTHILL_DIR: join(folder, "cluster") };
  return execFileSync(binary, words, { env, cwd: folder, encoding: "utf8", stdio: "pipe" }).trim();
}

function submit(name, script, ...options) {
  return anthill("submit", "--name", name, ...options, "--", "sh", "-c", script);
}

function stored(metric, job) {
  return JSON.parse(anthill("query", metric, "--job", job, "--json"))[0].points;
}

let browser, solver, hostile;

before(async () => {
  anthill("up", "--detach", "--port", "0", "--cpus", "4", "--collectors", "3");
  const phases = `${workload} spin 4; ${workload} write 100; ${workload} share 200; ${workload} spin 2`;
  solver = submit("solver", phases, "--cpus", "2", "--mem", "512M", "--time", "1m");
  hostile = submit(HOSTILE, `sleep 2 # "><img src=x onerror=alert(2)>`);
  anthill("wait", solver, hostile);
  const executablePath = process.env.PATH.split(delimiter).map((dir) => join(dir, "chromium")).find(existsSync);
  assert.ok(executablePath, "chromium is not on the PATH");
  browser = await chromium.launch({ executablePath });
});

after(async () => {
  await browser?.close();
  anthill("down");
});

// Opens a page, and fails on any console error, dialog, or request to another host.
async function visit(url, check, options = {}) {
  const context = await browser.newContext({ viewport: { width: 1280, height: 1400 }, ...options });
  const page = await context.newPage();
  const faults = [];
  page.on("console", (message) => message.type() === "error" && faults.push(message.text()));
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("dialog", (dialog) => faults.push(`dialog: ${dialog.message()}`) && dialog.dismiss());
  page.on("request", (request) => {
    const allowed = url.startsWith("file:") ? url : `${new URL(url).origin}/`;
    if (![allowed, "data:"].some((start) => request.url().startsWith(start))) faults.push(request.url());
  });
  await page.goto(url);
  await check(page);
  await context.close();
  assert.deepEqual(faults, []);
}

function shoot(page, name) {
  return page.screenshot({ path: join(screenshots, `${name}.png`), fullPage: true });
}

// What plotly has drawn, once a line with some length is on the screen.
async function drawn(page, chart) {
  await page.locator(`#chart-${chart} .js-line[d*="L"]`).first().waitFor({ state: "attached" });
  return page.locator(`#chart-${chart} .plot`).evaluate((plot) => ({
    points: plot.data[0].x.map((time, n) => [time / 1000, plot.data[0].y[n]]),
    unit: plot.layout.yaxis.title.text,
    levels: plot.layout.shapes.map((shape) => shape.y0),
  }));
}

async function assertDrawnFromStoredData(page) {
  const charts = {
    cpu: "cpu_used_cores",
    memory: "memory_used_bytes",
    io: "io_written_bytes_per_second",
    network: "network_received_bytes_per_second",
  };
  for (const [chart, metric] of Object.entries(charts)) {
    const { points, unit } = await drawn(page, chart);
    const scale = { K: 2 ** 10, M: 2 ** 20, G: 2 ** 30 }[unit[0]] ?? 1;
    const expected = new Map(stored(metric, solver));
    assert.ok(points.length >= 8, `${chart} has ${points.length} points`);
    for (const [second, value] of points) {
      assert.ok(Math.abs(value - expected.get(second) / scale) < 0.001, `${chart} at ${second}: ${value} ${unit}`);
    }
  }
  const [cpu, memory] = [await drawn(page, "cpu"), await drawn(page, "memory")];
  const highest = ({ points }) => Math.max(...points.map(([, value]) => value));
  assert.deepEqual([cpu.levels[0], memory.levels[0], memory.unit], [2, 512, "MiB"]);
  assert.ok(highest(cpu) > 0.5 && Math.abs(highest(memory) - 200) < 20, `${highest(cpu)}, ${highest(memory)}`);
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
    assert.match(await page.locator("#facts").innerText(), /"><img src=x onerror=alert\(2\)>/);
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
    writeFileSync(join(folder, "start"), "");
    const { points } = await drawn(page, "cpu");
    const plot = await page.locator("#chart-cpu .plot").elementHandle();
    await page.waitForFunction(([plot, count]) => plot.data[0].x.length > count + 1, [plot, points.length]);
    await shoot(page, "running-phone");
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), "it scrolls sideways");
    writeFileSync(join(folder, "stop"), "");
    await page.locator("h1 .state", { hasText: "completed" }).waitFor();
  }, { viewport: { width: 390, height: 800 } });
});

test("a node's page draws its series", () =>
  visit(anthill("open", "--print"), async (page) => {
    await page.getByRole("link", { name: "node-1" }).first().click();
    for (const chart of ["cpu", "memory", "network", "filesystems"]) {
      assert.ok((await drawn(page, chart)).points.length >= 8, chart);
    }
    await page.locator("#chart-cores .hm image").waitFor();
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
