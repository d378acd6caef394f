// Tests what users see of a real job's call stacks, and gives each export to a third party's reader.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { after, before, test } from "node:test";
import { pathToFileURL } from "node:url";
import { gunzipSync } from "node:zlib";

import Ajv from "ajv";
import { Profile } from "pprof-format";

import { browse, shoot } from "./browsing.js";
import { binary, scratchCluster } from "./cluster.js";

const HOSTILE = "</script><img src=x onerror=alert(1)>;x";
const ROW_PX = 20;
const speedscope = join(import.meta.dirname, "node_modules/speedscope/dist/release");
const { folder, anthill, json, submit } = scratchCluster();
const visit = browse();
let even, uneven, profile;

before(() => {
  execFileSync("cc", ["-O2", "-g", "-o", join(folder, "hotspot"), join(import.meta.dirname, "../../hotspot.c")]);
  anthill("up", "--detach", "--port", "0", "--cpus", "4");
  even = submit("even", `${binary} run -- ./hotspot 0`, "--tasks", "2");
  uneven = submit("uneven", `${binary} run -- ./hotspot 2.5`, "--tasks", "2");
  anthill("wait", even, uneven);
  profile = json("profile", uneven);
});

after(() => anthill("down"));

const row = (name) => profile.functions.find((one) => one.name === name);
const percent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const firstRow = (page, table) => page.locator(`#${table} tbody tr`).first();
const shown = (page, name) => page.locator("#flame-name").getByText(name, { exact: true }).waitFor();
const assertClose = (found, expected) => assert.ok(Math.abs(found - expected) < 0.001, `${found} for ${expected}`);

async function press(page, ...keys) {
  for (const key of keys) await page.locator("#flame-canvas").press(key);
}

async function assertRanksDiffer(page) {
  await page.getByLabel("Compared with rank").selectOption("0");
  await page.getByText("Where rank 1 took longer than rank 0").waitFor();
  assert.match(await firstRow(page, "difference").innerText(), /^refine\s[^]*\+2\.\ds$/);
  await page.locator("#flame-search").fill("refine");
  assert.match(await page.locator("#flame-matched").innerText(), /^Matched 2\.\ds against 0ms/);
}

test("the page names the top function, and its flame graph is searched, zoomed and reversed", () =>
  visit(anthill("open", uneven, "--print"), async (page) => {
    assert.match(await page.locator("#time").innerText(), /of wall time[^]*computing/);
    assert.match(await firstRow(page, "top-functions").innerText(), new RegExp(`^refine\\s+hotspot.c:${row("refine").line}\\s+${percent(row("refine").self_fraction)}`));
    await page.getByRole("button", { name: HOSTILE }).first().click();
    await shown(page, HOSTILE);
    await page.locator("#flame-search").fill("SOLV");
    assert.equal((await page.locator("#flame-matched").innerText()).split(" ")[1], percent(row("solve").total_fraction));

    // The rows are the whole job, the command, `main`, `solve`, and then its callees, widest first.
    await page.locator("#flame-canvas").click({ position: { x: 20, y: 4.5 * ROW_PX } });
    await shown(page, "refine");
    const { width } = await page.locator("#flame-canvas").boundingBox();
    await page.reload();
    await page.locator("#flame-canvas").hover({ position: { x: 0.9 * width, y: 4.5 * ROW_PX } });
    await shown(page, "refine");
    assert.equal(await page.locator("#flame-search").inputValue(), "SOLV");
    await press(page, "Escape", "ArrowDown", "ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight");
    await shown(page, "relax");
    await shoot(page, "stacks");

    await page.getByRole("button", { name: "Reverse" }).click();
    await press(page, "Escape", "ArrowDown");
    await shown(page, "refine");
    await press(page, "ArrowDown");
    await shown(page, "solve");
  }));

test("a rank and a period are selected in the link, and ranks and jobs are compared", () =>
  visit(anthill("open", uneven, "--print"), async (page) => {
    const top = (name) => firstRow(page, "top-functions").getByRole("button", { name }).waitFor();
    await page.getByLabel(/^Rank/).selectOption("0");
    await top("relax");
    await page.goto(page.url().replace("rank=0", `to=${new Date(Date.parse(profile.from) + 1000).toISOString()}`));
    await top("relax");
    await page.getByRole("link", { name: "Whole job" }).click();
    await top("refine");
    await assertRanksDiffer(page);
    await shoot(page, "stacks-ranks");

    await page.goto(new URL(`/jobs/${even}/compare?with=${uneven}`, page.url()).href);
    assert.match(await firstRow(page, "difference").innerText(), /^refine\s[^]*\+2\.\ds$/);
    await page.getByLabel(/^Show/).selectOption("wall");
    await page.locator("#difference").getByText("of wall time").waitFor();
    await shoot(page, "stacks-jobs");
  }, { colorScheme: "dark" }));

test("a saved report has the ranks, their difference and periods, and no folders", () => {
  anthill("report", uneven, "-o", "report.html");
  const text = readFileSync(join(folder, "report.html"), "utf8");
  assert.ok(profile.files.some(({ path }) => path === join(folder, "result.dat")) && row("refine").file.includes("tests/hotspot.c"));
  assert.deepEqual([basename(folder), "tests/hotspot.c", "…/result.dat"].map((part) => text.includes(part)), [false, false, true]);
  return visit(pathToFileURL(join(folder, "report.html")).href, async (page) => {
    await page.getByLabel(/^Rank/).selectOption("0");
    await page.reload();
    await firstRow(page, "top-functions").getByRole("button", { name: "relax" }).waitFor();
    const unpacked = await page.locator("#saved-views").innerHTML();
    assert.deepEqual([basename(folder), "tests/hotspot.c", "refine"].map((part) => unpacked.includes(part)), [false, false, true]);
    await assertRanksDiffer(page);

    // Only rank 1 is still running in the second half, and it is then in `refine`.
    const period = page.getByLabel(/^Period/);
    await period.selectOption({ index: 2 });
    await page.reload();
    await firstRow(page, "top-functions").getByRole("button", { name: "refine" }).waitFor();
    assert.match(await page.locator("#selected-time").innerText(), /from /);
    assert.equal(await page.getByLabel(/^Rank/).inputValue(), "");
    const second = await period.inputValue();
    const plot = page.locator(".plot-area").first();
    await plot.scrollIntoViewIfNeeded();
    const { x, y, width, height } = await plot.boundingBox();
    await page.mouse.move(x + 0.02 * width, y + height / 2);
    await page.mouse.down();
    await page.mouse.move(x + 0.3 * width, y + height / 2, { steps: 4 });
    await page.mouse.up();
    await page.waitForURL(({ hash }) => hash.includes("period=") && !hash.includes(second));
  }, { offline: true });
});

test("on a phone, a live page keeps the zoom and the search, and says where the job is now", () => {
  const job = submit("live", "exec ./hotspot 0 wait");
  return visit(anthill("open", job, "--print"), async (page) => {
    await page.getByLabel(/^Show/).selectOption("wall");
    await page.locator("#top-functions").getByText("of wall time").waitFor();
    await page.locator("#flame-canvas").tap({ position: { x: 20, y: 2.5 * ROW_PX } });
    await shown(page, "main");
    await page.locator("#flame-search").fill("await_go");
    const matched = await page.locator("#flame-matched").innerText();
    await page.locator("#flame-matched", { hasText: "Matched", hasNotText: matched }).waitFor();
    assert.ok(await page.getByRole("button", { name: "Reset zoom" }).isVisible());
    assert.equal(await page.getByLabel(/^Show/).inputValue(), "wall");
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), "it scrolls sideways");
    await shoot(page, "stacks-phone");
    await page.getByRole("link", { name: "Where is it now?" }).click();
    assert.match(await page.locator(".group").first().innerText(), /asleep[^]*main[^]*await_go hotspot\.c:\d+/);
    writeFileSync(join(folder, "go"), "");
  }, { viewport: { width: 390, height: 800 }, hasTouch: true });
});

test("pprof-format reads the pprof export", () => {
  anthill("profile", uneven, "-o", "cpu.pb.gz");
  const { sample, sampleType, location, function: functions, stringTable: { strings } } = Profile.decode(gunzipSync(readFileSync(join(folder, "cpu.pb.gz"))));
  const lineAt = (id) => location.find((one) => one.id === id).line[0];
  const nameAt = (id) => strings[functions.find((one) => one.id === lineAt(id).functionId).name];
  const seconds = (samples) => samples.reduce((sum, { value }) => sum + Number(value[0]) / 1e9, 0);
  assert.deepEqual([strings[0], strings[sampleType[0].type], strings[sampleType[0].unit]], ["", "cpu", "nanoseconds"]);
  assertClose(seconds(sample), profile.total_seconds);
  for (const name of ["refine", HOSTILE]) {
    const own = sample.filter(({ locationId }) => nameAt(locationId[0]) === name);
    assertClose(seconds(own), row(name).self_seconds);
    assert.deepEqual(own[0].locationId.map(nameAt), [name, "solve", "main", "hotspot"]);
    assert.ok(own.some(({ locationId }) => lineAt(locationId[0]).line === row(name).line));
  }
});

test("speedscope's schema accepts its export, and speedscope opens that and the folded stacks", async () => {
  const ajv = new Ajv({ strict: false });
  const schema = JSON.parse(readFileSync(join(speedscope, "file-format-schema.json")));
  assert.ok(ajv.validate(schema, JSON.parse(anthill("profile", uneven, "--format", "speedscope"))), ajv.errorsText());
  for (const [file, hostile] of [["cpu.speedscope.json", HOSTILE], ["cpu.folded", HOSTILE.replace(";", ":")]]) {
    anthill("profile", uneven, "-o", file);
    await visit(pathToFileURL(`${speedscope}/index.html`).href, async (page) => {
      await page.locator("input[type=file]").setInputFiles(join(folder, file));
      await page.getByText("Sandwich").click();
      for (const [name, shownAs] of [["solve", "solve"], [HOSTILE, hostile]]) {
        const cells = await page.locator("tr", { has: page.getByText(shownAs, { exact: true }) }).innerText();
        const total = Number(/\(([\d.]+)%\)/.exec(cells)[1]);
        assert.ok(Math.abs(total - 100 * row(name).total_fraction) <= 0.51, `${file}: ${cells}`);
      }
    }, { viewport: { width: 800, height: 600 } }, pathToFileURL(speedscope).href);
  }
});
