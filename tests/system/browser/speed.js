// Measures how soon each page is usable, on the cluster that benches/profiles/browser.rs builds.
// The only argument is a sign-in link.

import { launch } from "./browsing.js";

const TARGET_MS = 1000;
const LOADS = 3;
const DRAWN = 'path.line[d*="L"]';
const MONTHLY_REPORT = "/api/v1/usage/report";
/** Each page, with an element that it has only once its content is there. */
const PAGES = [
  ["/", ".map a"],
  ["/nodes", "#nodes tbody tr"],
  ["/nodes/node-1", DRAWN],
  ["/timeline", DRAWN],
  ["/timeline?from=-365d", DRAWN],
  ["/chart?metric=cpu_used_cores&combine=sum&from=-10m", "#step"],
  ["/queue", "#waiting tbody tr"],
  ["/jobs", "td.name a"],
  ["/jobs?user=u7&state=failed", "td.name a"],
  ["/jobs?name=run-0001001", "td.name a"],
  ["/jobs/1", DRAWN],
  ["/jobs/2", ".map a"],
  ["/jobs/1001", "#facts"],
  ["/jobs/1/compare?with=2_1", DRAWN],
  ["/users/u7", "td.name a"],
  ["/usage", "#usage tbody tr"],
  ["/usage?from=-365d", "#usage tbody tr"],
  ["/usage?by=job", "#usage tbody tr"],
  ["/usage?from=-365d&by=account&every=month", "#usage tbody tr"],
  ["/usage/hotspots", "h1"],
  ["/usage/hotspots?from=-365d", "h1"],
  [MONTHLY_REPORT, "table"],
  ["/reservations", ".lane"],
  ["/alerts", "h1"],
  ["/budgets", "h1"],
  ["/sessions", "tbody tr"],
];

// Runs in the page. A page is usable once it has loaded, its scripts have drawn its content, a frame
// with that content has been painted, and the main thread is free for another task.
function recordWhenUsable(selector) {
  globalThis.usable = new Promise((resolve) => {
    const check = () => {
      if (document.readyState !== "complete" || !document.querySelector(selector)) return requestAnimationFrame(check);
      requestAnimationFrame(() => setTimeout(() => {
        const [{ responseStart, decodedBodySize }] = performance.getEntriesByType("navigation");
        resolve({ ms: performance.now(), serverMs: responseStart, bytes: decodedBodySize });
      }));
    };
    check();
    setTimeout(resolve, 10_000);
  });
}

// Each load has a new context, and so an empty cache.
async function load(browser, storageState, url, selector) {
  const context = await browser.newContext({ storageState, viewport: { width: 1280, height: 900 } });
  try {
    const page = await context.newPage();
    // A browser that follows a link already has a process for the site, so its start is not counted.
    await page.goto(new URL("/healthz", url).href);
    // The report is a download. Without that header, the time covers both making it and opening it.
    if (url.endsWith(MONTHLY_REPORT)) {
      await page.route(url, async (route) => route.fulfill({ response: await route.fetch(), headers: { "content-type": "text/html" } }));
    }
    await page.addInitScript(recordWhenUsable, selector);
    const response = await page.goto(url);
    if (!response.ok()) throw new Error(`status ${response.status()}`);
    return (await page.evaluate(() => globalThis.usable)) ?? (await Promise.reject(new Error(`it never showed ${selector}`)));
  } finally {
    await context.close();
  }
}

const browser = await launch();
const signIn = await browser.newPage();
await signIn.goto(process.argv[2]);
const storageState = await signIn.context().storageState();
await signIn.close();
console.log(`Target: ${TARGET_MS} ms until usable, as the median of ${LOADS} loads`);
for (const [path, selector] of PAGES) {
  try {
    const loads = [];
    while (loads.length < LOADS) loads.push(await load(browser, storageState, new URL(path, process.argv[2]).href, selector));
    const { ms, serverMs, bytes } = loads.toSorted((a, b) => a.ms - b.ms)[Math.floor(LOADS / 2)];
    const figures = `${ms.toFixed(0)} ms, of which the server ${serverMs.toFixed(0)}; at first ${loads[0].ms.toFixed(0)}; ${(bytes / 1000).toFixed(0)} kB`;
    console.log(`${path.padEnd(40)} ${figures}; ${ms <= TARGET_MS ? "met" : "MISSED"}`);
  } catch (error) {
    console.log(`${path.padEnd(40)} FAILED: ${error.message}`);
    process.exitCode = 1;
  }
}
await browser.close();
