// Tests what a job's page and its report show of failures, long names, marks and arrays, and how
// their charts answer the mouse, the keyboard and a finger.

import assert from "node:assert/strict";
import { statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { pathToFileURL } from "node:url";

import { DEVICES, assertAccessible, assertFits, browse, drawn, shoot, swipe } from "../browsing.js";
import { binary, scratchCluster, workload } from "../cluster.js";

const LONG_NAME = "align-reads-against-the-reference-genome-with-default-settings-sample-";
const MARKS = ["read the mesh", "built the matrix", "factorised it", "began to iterate"];
const { folder, anthill, json, submit } = scratchCluster();
const visit = browse();
let solver, other, failed, failedRun, array, idle, mapped;

function report(job) {
  anthill("report", job, "-o", `${job}.html`);
  return pathToFileURL(join(folder, `${job}.html`)).href;
}

before(() => {
  anthill("up", "--detach", "--port", "0", "--cpus", "8");
  const marks = MARKS.map((label) => `${binary} mark '${label}'`).join("; ");
  solver = submit(`${LONG_NAME}1`, `sleep 4; ${marks}; ${binary} run -- ${workload} spin 6`, "--tasks", "2");
  other = submit(`${LONG_NAME}2`, `${workload} spin 3`);
  idle = submit("idle", "exec sleep 2");
  array = submit("sweep", 'test "$ANTHILL_ARRAY_INDEX" != 3', "--array", "1-5");
  writeFileSync(join(folder, "fail.sh"), String.raw`#!/bin/sh
#SBATCH -e errors.txt
printf '\033[32mstarted\033[0m\n'
for n in $(seq 2000); do printf '\rprogress %s' $n; done
printf '\n\033[31mno such input\033[0m\n' >&2
sleep 2; exit 3
`);
  failed = anthill("submit", "fail.sh");
  assert.throws(() => anthill("run", "--tasks", "2", "--", "sh", "-c", 'echo "rank $ANTHILL_RANK gave up" >&2; exit 1'));
  failedRun = String(Number(failed) + 1);
  // The ranks' resident size counts the mapped program, and the job's memory does not.
  mapped = submit("mapped", `${binary} run -- ${binary} status`, "--tasks", "2");
  assert.throws(() => anthill("wait", solver, other, idle, array, failed, mapped));
});

after(() => anthill("down"));

const boxOf = (page, selector) => page.locator(selector).boundingBox();
const overlaps = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
const spanOf = ({ range }) => range[1] - range[0];

// Returns whether all of each element's text is in view, without scrolling sideways.
function areInView(locator) {
  return locator.evaluateAll((all) => all.map((element) => {
    const text = document.createRange();
    text.selectNodeContents(element);
    const [{ left, right }, own] = [text.getBoundingClientRect(), element.getBoundingClientRect()];
    return left >= 0 && right <= Math.min(own.right + 1, innerWidth);
  }));
}

for (const [name, device] of Object.entries(DEVICES)) {
  test(`on a ${name}, a failure's output and error file come first, as plain text`, () =>
    visit(anthill("open", failed, "--print"), async (page) => {
      assert.equal(await page.locator("#output pre").innerText(), "started\nprogress 2000\n\n==> standard error <==\n\nno such input\n");
      assert.ok((await boxOf(page, "#output")).y < (await boxOf(page, ".tiles")).y);
      await assertAccessible(page);
      await shoot(page, `job-failed-${name}`);
      await page.goto(new URL(`/jobs/${failedRun}`, page.url()).href);
      assert.match(await page.locator("#output pre").innerText(), /^rank [01] gave up/);
    }, device));

  test(`on a ${name}, long names show their ends, and both compared jobs are on the screen`, () =>
    visit(anthill("open", "--print"), async (page) => {
      await page.goto(new URL("/jobs?name=align", page.url()).href);
      assert.deepEqual(await areInView(page.locator("td.name")), [true, true]);
      await page.goto(new URL(`/jobs/${solver}/compare?with=${other}`, page.url()).href);
      assert.deepEqual(new Set(await areInView(page.locator("#comparison :is(th, td:not(:empty))"))), new Set([true]));
      await drawn(page, "metric-0");
      await assertFits(page);
      await assertAccessible(page);
      await shoot(page, `comparison-${name}`);
    }, device));

  test(`on a ${name}, a job that cannot be compared with stays in its form, beside the reason`, () =>
    visit(anthill("open", other, "--print"), async (page) => {
      const field = page.getByLabel("Compare with job");
      const compare = async (typed) => {
        await field.fill(typed);
        await Promise.all([page.waitForEvent("load"), field.press("Enter")]);
      };
      for (const typed of ["9999", "the last one"]) {
        await compare(typed);
        await page.locator("#form-errors", { hasText: typed }).waitFor();
        assert.equal(await field.inputValue(), typed);
      }
      await assertAccessible(page);
      await assertFits(page);
      await shoot(page, `comparison-refused-${name}`);
      await compare(` ${idle} `);
      await page.locator("#comparison").waitFor();
    }, { ...device, expected: /status of 400/ }));

  test(`on a ${name}, close marks keep their labels, and a stack ends with its samples`, () =>
    visit(anthill("open", solver, "--print"), async (page) => {
      const labels = await Promise.all(MARKS.map((label) => page.locator("#chart-timeline").getByText(label).boundingBox()));
      labels.forEach((one, n) => assert.ok(!labels.slice(n + 1).some((next) => overlaps(one, next)), `${MARKS[n]} is covered`));
      await drawn(page, "code");
      await assertFits(page);
      await assertAccessible(page);
      await shoot(page, `job-marks-${name}`);
    }, { ...device, colorScheme: name === "phone" ? "dark" : "light" }));
}

test("a job has a list of its busiest commands only if some were seen", () =>
  visit(anthill("open", solver, "--print"), async (page) => {
    for (const job of [solver, idle, failed]) {
      await page.goto(new URL(`/jobs/${job}`, page.url()).href);
      const [headings, rows] = [await page.getByText("Busiest commands").count(), await page.locator("#commands code").count()];
      assert.equal(headings, Math.min(rows, 1), job);
      assert.ok(job !== solver || rows > 0);
    }
  }));

for (const [name, device] of Object.entries(DEVICES)) {
  test(`on a ${name}, the keyboard reads a chart's values, selects a range, and zooms in and out`, () =>
    visit(anthill("open", solver, "--print"), async (page) => {
      const [whole, plot] = [await drawn(page, "cpu"), page.locator("#chart-cpu .plot")];
      for (const key of ["Home", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowRight"]) await plot.press(key);
      const read = Number(/this job: ([\d.]+) CPUs/.exec(await plot.locator(".readout").innerText())[1]);
      assert.ok(Math.abs(read - whole.points[4][1]) < 0.006, `${read} for ${whole.points[4]}`);
      assert.match(await page.locator(".spoken-readout").textContent(), /this job: /);
      await assertAccessible(page);
      await assertFits(page);
      await shoot(page, `chart-keyboard-${name}`);
      for (const key of ["Shift+ArrowRight", "Shift+ArrowRight", "Shift+ArrowRight", "Enter"]) await plot.press(key);
      await page.getByRole("link", { name: "Whole run" }).waitFor();
      assert.deepEqual((await drawn(page, "memory")).range, [whole.points[4][0], whole.points[7][0]]);
      await page.keyboard.press("Escape");
      await page.getByRole("link", { name: "Whole run" }).waitFor({ state: "detached" });
      assert.deepEqual((await drawn(page, "cpu")).range, whole.range);

      const heat = page.locator("#chart-heat .plot");
      await heat.press("ArrowDown");
      assert.match(await heat.locator(".readout").innerText(), /rank 1: /);
    }, device));
}

test("on a phone, a swipe over a chart scrolls, a tap reads it, and a button zooms", () =>
  visit(report(solver), async (page) => {
    const whole = await drawn(page, "cpu");
    const plot = page.locator("#chart-cpu .plot");
    await swipe(plot, 100, 5);
    await page.locator("#chart-cpu .readout").getByText("this job: ").waitFor();
    assert.deepEqual((await drawn(page, "cpu")).range, whole.range);
    await page.getByRole("button", { name: "Closer" }).tap();
    await page.locator(`#chart-cpu .plot-area:not([data-range="${whole.range.join(" ")}"])`).waitFor({ state: "attached" });
    const zoomed = await drawn(page, "cpu");
    assert.ok(spanOf(zoomed) < spanOf(whole));

    const scrolled = await page.evaluate(() => scrollY);
    await swipe(plot, -30, -150);
    await page.waitForFunction((from) => scrollY > from + 50, scrolled);
    assert.deepEqual((await drawn(page, "cpu")).range, zoomed.range);
  }, DEVICES.phone));

test("a gap is neither drawn nor read as zero, in a line, a stack or a heat map", () =>
  visit(report(solver), async (page) => {
    const redrawn = (style, values) => page.locator("#chart-cpu").evaluate((figure, [style, values]) => {
      const traces = [{ name: "probe", style, from: 0, interval: 1, values, band: null }];
      figure.dataset.chart = JSON.stringify({ ...JSON.parse(figure.dataset.chart), span: [0, values.length - 1], traces });
      document.dispatchEvent(new Event("anthill:change"));
      const pixels = figure.querySelector("canvas")?.getContext("2d").getImageData(0, 0, values.length, 1).data;
      const pieces = (kind) => figure.querySelector(`path.${kind}`).getAttribute("d").split("M").length - 1;
      return pixels ? [...pixels].filter((_, n) => n % 4 === 3) : ["line", "dots", "fill"].map(pieces);
    }, [style, values]);
    for (const style of ["area", "stacked"]) {
      assert.deepEqual(await redrawn(style, [1, 2, null, 2, null, 1, 1, null]), [2, 1, 3]);
      await drawn(page, "cpu");
    }
    await page.locator("#chart-cpu .plot").press("End");
    await page.locator("#chart-cpu .readout").getByText("probe: no data").waitFor();
    assert.deepEqual(await redrawn("row", [0, null, 2]), [36, 0, 255]);
  }));

test("past 12 marks at one place, the rest are counted, and the cursor reads them", () =>
  visit(report(solver), async (page) => {
    for (const count of [12, 13]) {
      await page.locator("#chart-timeline").evaluate((figure, count) => {
        const chart = JSON.parse(figure.dataset.chart);
        const events = Array.from({ length: count }, (_, n) => ({ kind: "mark", label: `mark ${n}`, at: new Date(1000 * chart.span[0]), until: null }));
        figure.dataset.chart = JSON.stringify({ ...chart, events });
        document.dispatchEvent(new Event("anthill:change"));
      }, count);
      assert.deepEqual([await page.locator(".event-label").count(), await page.locator("#chart-timeline").getByText("1 more").count()], [12, count - 12]);
    }
    await page.locator("#chart-timeline .plot").press("Home");
    await page.locator(".readout").getByText("mark 12").waitFor();
  }));

for (const [name, device] of Object.entries(DEVICES)) {
  test(`on a ${name}, a 10 s job's report is under 1 MB, and prints every chart in light colours without being scrolled`, () => {
    const url = report(solver);
    assert.ok(statSync(new URL(url)).size < 1_000_000);
    return visit(url, async (page) => {
      await page.emulateMedia({ media: "print" });
      const charts = await page.locator("figure:not(:has(.unavailable))").evaluateAll((all) =>
        all.map((figure) => figure.querySelector('path.line[d*="L"], canvas, .event-label') !== null));
      assert.ok(charts.length >= 8 && charts.every(Boolean), `${charts}`);
      assert.equal(await page.locator("figure").first().evaluate((figure) => getComputedStyle(figure).backgroundColor), "rgb(255, 255, 255)");
      assert.doesNotMatch(await page.locator("main").innerText(), /Drag with a mouse|Reverse/);
      await page.pdf({ path: join(import.meta.dirname, `../../../../target/screenshots/report-${name}.pdf`) });
    }, { ...device, offline: true, colorScheme: "dark" });
  });

  test(`on a ${name}, an array's report lists its tasks`, () =>
    visit(report(array), async (page) => {
      const rows = await page.locator("#tasks tbody tr").allInnerTexts();
      assert.deepEqual(rows.map((row) => row.split(/\s+/).slice(0, 2)), [1, 2, 3, 4, 5].map((n) => [`${array}_${n}`, n === 3 ? "failed" : "completed"]));
      await assertFits(page);
      await assertAccessible(page);
      await shoot(page, `report-array-${name}`);
    }, { ...device, offline: true }));
}

test("no rank's peak memory exceeds its job's", () => {
  const { ranks, usage } = json("job", mapped);
  assert.deepEqual(ranks.map((rank) => rank.memory_peak_bytes <= usage.memory_peak_bytes), [true, true]);
});
