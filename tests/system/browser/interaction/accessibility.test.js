// Checks every page with axe, in both themes and at both widths.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";

import { assertAccessible, assertFits, browse, DEVICES, shoot } from "../browsing.js";
import { binary, scratchCluster, workload } from "../cluster.js";

const { folder, anthill, submit } = scratchCluster();
const visit = browse();
let paths;

before(() => {
  anthill("up", "--detach", "--port", "0", "--cpus", "4", "--nodes", "2");
  writeFileSync(join(folder, "always.rhai"), 'const HOLD = "1s";\nfn fires(node) { true }\n');
  anthill("plugin", "add", "always.rhai");
  const done = submit("solver", `${workload} spin 2; ${binary} mark later; ${workload} spin 2; echo done`, "--cpus", "2", "--mem", "1G", "--time", "1h");
  const failed = submit("broken", "sleep 2; echo no input; exit 3");
  const array = submit("sweep", 'test "$ANTHILL_ARRAY_INDEX" != 2', "--array", "1-3");
  assert.throws(() => anthill("wait", done, failed, array));
  const running = submit("service", "sleep 900", "--time", "1h");
  const held = submit("held", "true", "--hold");
  const reservation = anthill("reserve", "--at", "+2h", "--for", "1h", "--nodes", "1");
  anthill("node", "drain", "node-2", "--reason", "New fans");
  anthill("silence", "add", "--on", "node-2");
  const jobs = [done, failed, array, running, held, reservation, `${done}/compare?with=${failed}`, `${running}/stacks`];
  paths = [...jobs.map((job) => `/jobs/${job}`), "/nodes", "/nodes/node-1", "/nodes/node-2", "/usage/hotspots", "/no-such-page"];
  paths.push("/chart?metric=cpu_used_cores", "/signed-out");
});
after(() => anthill("down"));

for (const [name, device] of Object.entries(DEVICES)) {
  for (const colorScheme of ["light", "dark"]) {
    test(`${name}, ${colorScheme}: every page passes axe, and fits the screen`, () =>
      visit(anthill("open", "--print"), async (page) => {
        const linked = await page.locator("nav a:not(.skip)").evaluateAll((links) => links.map((link) => link.pathname));
        const failures = [];
        for (const path of [...linked, ...paths]) {
          await page.goto(new URL(path, page.url()).href);
          for (const check of [assertAccessible, assertFits]) await check(page).catch((error) => failures.push(error.message));
          await shoot(page, `all/${name}-${colorScheme}${path.replace(/\W/g, "-")}`);
        }
        assert.ok(failures.length === 0, failures.join("\n"));
      }, { ...device, colorScheme, expected: /status of 404/ }));
  }
}
