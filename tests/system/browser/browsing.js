// Runs headless Chromium for one test file. Screenshots go to target/screenshots.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { after, before } from "node:test";

import axe from "axe-core";
import { chromium } from "playwright-core";

const screenshots = join(import.meta.dirname, "../../../target/screenshots");
let browser;

/** Options for `visit`, by the kind of device. */
export const DEVICES = {
  desktop: { viewport: { width: 1280, height: 900 } },
  phone: { viewport: { width: 390, height: 800 }, hasTouch: true, isMobile: true },
};

export function launch() {
  const executablePath = process.env.PATH.split(delimiter).map((dir) => join(dir, "chromium")).find(existsSync);
  assert.ok(executablePath, "chromium is not on the PATH");
  return chromium.launch({ executablePath });
}

/** Each way of pressing a button, with the device that it is tried on. */
export const INPUTS = {
  mouse: [DEVICES.desktop, (target) => target.click()],
  keyboard: [{ ...DEVICES.desktop, colorScheme: "dark" }, (target) => target.press("Enter")],
  touch: [DEVICES.phone, (target) => target.tap()],
};

export function browse() {
  before(async () => {
    browser = await launch();
  });
  after(() => browser?.close());
  return visit;
}

// Opens a page, and fails on any console error, dialog, or request for an address that does not
// begin with `allowed`. The option `expected` matches the console errors that a test causes on
// purpose. The other options are those of a Playwright context.
async function visit(url, check, { expected, ...options } = {}, allowed = url.startsWith("file:") ? url : `${new URL(url).origin}/`) {
  const context = await browser.newContext({ viewport: { width: 1280, height: 1400 }, ...options });
  const page = await context.newPage();
  const faults = [];
  // The calendar's test deliberately causes a conflict, and a hand-over to an unknown user.
  const isExpected = (message) =>
    expected?.test(message.text()) ||
    message.text().includes("409 (Conflict)") ||
    (message.text().includes("400 (Bad Request)") && message.location().url.endsWith("/hand-over"));
  page.on("console", (message) => message.type() === "error" && !isExpected(message) && faults.push(message.text()));
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("dialog", (dialog) => faults.push(`dialog: ${dialog.message()}`) && dialog.dismiss());
  page.on("request", (request) => {
    if (![allowed, "data:"].some((start) => request.url().startsWith(start))) faults.push(request.url());
  });
  try {
    await page.goto(url);
    await check(page);
  } finally {
    await context.close();
  }
  assert.deepEqual(faults, []);
}

// Fails on any violation of WCAG 2.1 at level AA that axe finds.
export async function assertAccessible(page) {
  // The page's Content-Security-Policy would refuse a script element.
  await page.evaluate(axe.source);
  const { violations } = await page.evaluate(() => globalThis.axe.run({ runOnly: ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa"] }));
  const found = violations.flatMap(({ id, nodes }) => nodes.map((node) => `${id}: ${node.html.slice(0, 200)}: ${node.failureSummary}`));
  assert.ok(found.length === 0, `${page.url()}\n${found.join("\n")}`);
}

export async function assertFits(page) {
  const width = await page.evaluate(() => document.documentElement.scrollWidth);
  assert.ok(width <= page.viewportSize().width, `${page.url()} is ${width} pixels wide, so it scrolls sideways`);
}

export function button(within, name) {
  return within.getByRole("button", { name, exact: true });
}

// Moves a finger across the screen from the middle of an element.
export async function swipe(target, dx, dy) {
  const page = target.page();
  const screen = await page.context().newCDPSession(page);
  const { x, y, width, height } = await target.boundingBox();
  const at = (share) => [{ x: x + width / 2 + share * dx, y: y + height / 2 + share * dy }];
  await screen.send("Input.dispatchTouchEvent", { type: "touchStart", touchPoints: at(0) });
  for (let step = 1; step <= 10; step++) await screen.send("Input.dispatchTouchEvent", { type: "touchMove", touchPoints: at(step / 10) });
  // A finger that lifts while it moves starts a fling, and the next tap only stops that.
  await page.waitForTimeout(200);
  await screen.send("Input.dispatchTouchEvent", { type: "touchEnd", touchPoints: [] });
}

export function shoot(page, name) {
  return page.screenshot({ path: join(screenshots, `${name}.png`), fullPage: true });
}

// Waits until a line of non-zero length is on the screen, and returns the chart's first trace. Fails
// unless the line has a corner at each of the trace's values, and nowhere else.
export async function drawn(page, chart) {
  await page.locator(`#chart-${chart}`).scrollIntoViewIfNeeded();
  await page.locator(`#chart-${chart} path.line[d*="L"]`).first().waitFor({ state: "attached" });
  const { traces: [trace], unit, levels, range, scale, outline } = await page.locator(`#chart-${chart}`).evaluate((figure) => ({
    ...JSON.parse(figure.dataset.chart),
    range: figure.querySelector(".plot-area").dataset.range.split(" ").map(Number),
    scale: figure.querySelector(".plot svg").dataset.scale.split(" ").map(Number),
    outline: [...figure.querySelectorAll("g:first-child > :is(.line, .dots)")].map((path) => path.getAttribute("d")).join(""),
  }));
  const points = trace.values.map((value, n) => [trace.from + n * trace.interval, value]);
  const percent = (number, [first, last]) => (100 * (number - first)) / (last - first);
  const isInside = ([x]) => x >= 0 && x <= 100;
  const expected = points.filter(([, value]) => value !== null).map(([second, value]) => [percent(second, range), 100 - percent(value, scale)]).filter(isInside);
  const corners = [...outline.matchAll(/[ML]([-\d.]+),([-\d.]+)/g)].map(([, x, y]) => [Number(x), Number(y)]).filter(isInside).sort(([a], [b]) => a - b);
  assert.equal(corners.length, expected.length, chart);
  corners.forEach(([x, y], n) => assert.ok(Math.hypot(x - expected[n][0], y - expected[n][1]) < 0.01, `${chart}: ${x},${y} for ${expected[n]}`));
  return { points, range, unit, levels: levels.map(({ value }) => value) };
}
