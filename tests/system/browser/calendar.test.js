// Tests booking on the calendar with a mouse, in a different time zone from the collector's.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";

import { browse, shoot } from "./browsing.js";
import { scratchCluster } from "./cluster.js";

const HOSTILE = "<img src=x onerror=alert(1)>";
const { anthill, json } = scratchCluster();
const visit = browse();

before(() => anthill("up", "--detach", "--port", "0", "--cpus", "4", "--nodes", "3"));
after(() => anthill("down"));

// Formats a time of day in Tokyo, which is nine hours ahead of UTC all year.
const clock = (time) => new Date(Date.parse(time) + 9 * 3600_000).toISOString().slice(11, 16);
const booked = () => json("reservations").map((one) => `${one.allocation.map(({ node }) => node)} ${clock(one.from)} ${clock(one.until)}`);

async function drag(page, ...points) {
  for (const [n, [node, hour]] of points.entries()) {
    const { x, y, width, height } = await page.locator(`.lane[data-node="${node}"]`).boundingBox();
    await page.mouse.move(x + (width * hour) / 24, y + height / 3, { steps: 4 });
    await (n ? page.mouse.up() : page.mouse.down());
  }
}

async function answered(page, act) {
  const answer = page.waitForResponse((response) => response.request().method() === "POST");
  await act();
  const status = (await answer).status();
  await page.waitForResponse(/reservations\?from/);
  await page.evaluate(() => new Promise((drawn) => setTimeout(() => requestAnimationFrame(drawn))));
  return status;
}

test("a reservation is booked, moved, extended and cancelled on the calendar", () =>
  visit(anthill("open", "--print"), async (page) => {
    const press = (name) => answered(page, () => page.locator("dialog").getByRole("button", { name, exact: true }).click());
    await page.getByRole("link", { name: "Calendar" }).click();
    await page.locator(".lane").first().waitFor();
    await Promise.all([page.waitForResponse(/reservations\?from/), page.getByRole("button", { name: "Later" }).click()]);

    await drag(page, ["node-1", 14.1], ["node-1", 15.9]);
    await page.getByLabel("Name", { exact: true }).fill(HOSTILE);
    await shoot(page, "calendar-form");
    assert.equal(await press("Book"), 200);
    assert.deepEqual(booked(), ["node-1 14:00 16:00"]);
    assert.ok((await page.locator('.slot[data-id="r1"]').innerText()).includes(HOSTILE));

    assert.equal(await answered(page, () => drag(page, ["node-1", 15], ["node-2", 10])), 200);
    assert.deepEqual(booked(), ["node-2 09:00 11:00"]);
    await page.locator('.lane[data-node="node-2"] .slot').waitFor();
    assert.equal(await answered(page, () => drag(page, ["node-2", 10.92], ["node-2", 11.92])), 200);
    assert.deepEqual(booked(), ["node-2 09:00 12:00"]);

    await drag(page, ["node-1", 11.1], ["node-3", 12.9]);
    await page.getByLabel("CPUs on each").fill("2");
    assert.equal(await press("Book"), 409);
    assert.match(await page.locator("#fault:visible").innerText(), /has booked node-2 from/);
    await shoot(page, "calendar-clash");
    await page.locator("#fault button").last().click();
    assert.equal(await press("Book"), 200);
    assert.equal(booked()[1], "node-1,node-2,node-3 12:00 14:00");
    await page.locator("#reservations tbody tr").nth(1).waitFor();
    await shoot(page, "calendar");

    await page.locator('.slot[data-id="r1"]').click();
    await page.getByLabel("Hand over to").fill("nobdy");
    assert.equal(await press("Save"), 400);
    assert.match(await page.locator("#fault:visible").innerText(), /there is no user nobdy/);
    assert.equal(await press("Release"), 200);
    await page.locator('.slot[data-id="r1"]').waitFor({ state: "detached" });
    assert.equal(booked().length, 1);

    await drag(page, ["node-1", 11.1], ["node-1", 12.9]);
    await page.getByLabel("For maintenance").check();
    assert.equal(await press("Book"), 200);
    assert.match(await page.locator("#displaced:visible").innerText(), /reservation r2 of .* \(postponed\)/);
    await page.setViewportSize({ width: 390, height: 800 });
    await page.emulateMedia({ colorScheme: "dark" });
    await shoot(page, "calendar-phone");
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
  }, { timezoneId: "Asia/Tokyo" }));
