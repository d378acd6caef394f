// Runs headless Chromium for one test file. Screenshots go to target/screenshots.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { after, before } from "node:test";

import { chromium } from "playwright-core";

const screenshots = join(import.meta.dirname, "../../../target/screenshots");
let browser;

export function browse() {
  before(async () => {
    const executablePath = process.env.PATH.split(delimiter).map((dir) => join(dir, "chromium")).find(existsSync);
    assert.ok(executablePath, "chromium is not on the PATH");
    browser = await chromium.launch({ executablePath });
  });
  after(() => browser?.close());
  return visit;
}

// Opens a page, and fails on any console error, dialog, or request for an address that does not
// begin with `allowed`.
async function visit(url, check, options = {}, allowed = url.startsWith("file:") ? url : `${new URL(url).origin}/`) {
  const context = await browser.newContext({ viewport: { width: 1280, height: 1400 }, ...options });
  const page = await context.newPage();
  const faults = [];
  // The calendar's test deliberately causes a conflict, and a hand-over to an unknown user.
  const isExpected = (message) =>
    message.text().includes("409 (Conflict)") ||
    (message.text().includes("400 (Bad Request)") && message.location().url.endsWith("/hand-over"));
  page.on("console", (message) => message.type() === "error" && !isExpected(message) && faults.push(message.text()));
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("dialog", (dialog) => faults.push(`dialog: ${dialog.message()}`) && dialog.dismiss());
  page.on("request", (request) => {
    if (![allowed, "data:"].some((start) => request.url().startsWith(start))) faults.push(request.url());
  });
  await page.goto(url);
  await check(page);
  await context.close();
  assert.deepEqual(faults, []);
}

export function shoot(page, name) {
  return page.screenshot({ path: join(screenshots, `${name}.png`), fullPage: true });
}

// Waits until a line of non-zero length is on the screen, and returns what plotly has drawn.
export async function drawn(page, chart) {
  await page.locator(`#chart-${chart}`).scrollIntoViewIfNeeded();
  await page.locator(`#chart-${chart} .js-line[d*="L"]`).first().waitFor({ state: "attached" });
  return page.locator(`#chart-${chart} .plot`).evaluate((plot) => ({
    points: plot.data[0].x.map((time, n) => [time / 1000, plot.data[0].y[n]]),
    range: plot.layout.xaxis.range.map((time) => new Date(time) / 1000),
    unit: plot.layout.yaxis.title.text,
    levels: plot.layout.shapes.map((shape) => shape.y0),
  }));
}
