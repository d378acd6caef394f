// Tests that the calendar books what the user means, once, and destroys nothing without asking.

import assert from "node:assert/strict";
import { after, afterEach, before, test } from "node:test";

import { assertAccessible, assertFits, browse, button, DEVICES, INPUTS, shoot, swipe } from "../browsing.js";
import { eventually, scratchCluster } from "../cluster.js";

// Berlin is an hour ahead of UTC in February.
const BERLIN = { timezoneId: "Europe/Berlin", locale: "en-GB" };
const YEAR = new Date().getFullYear() + 1;
const { anthill, json, submit } = scratchCluster();
const visit = browse();

const field = (page, label) => page.locator("#booking").getByLabel(label, { exact: true });
const inBerlin = (time) => new Date(time).toLocaleString("sv", { timeZone: "Europe/Berlin" }).slice(5, 16);
const booked = () => json("reservations").map((one) => `${one.allocation.map(({ node }) => node)} ${inBerlin(one.from)} to ${inBerlin(one.until).slice(6)}`);
const reserve = (at, length, ...options) => anthill("reserve", "--at", `${YEAR}-${at}`, "--for", length, "--zone", "Europe/Berlin", ...options);
const closed = (page) => page.locator("#booking").waitFor({ state: "hidden" });
const fault = (page, text) => page.locator("#fault", { hasText: text }).waitFor();

before(() => anthill("up", "--detach", "--port", "0", "--cpus", "4", "--nodes", "2"));
afterEach(() => json("reservations").forEach(({ id }) => anthill("reservation", "release", id)));
after(() => anthill("down"));

function onCalendar(device, day, check) {
  return visit(anthill("open", "--print"), async (page) => {
    await page.getByRole("link", { name: "Calendar" }).click();
    await page.locator(".lane").first().waitFor();
    if (day) {
      await page.getByLabel("First day shown").fill(`${YEAR}-${day}`);
      await page.locator("#period", { hasText: `${YEAR}, in Europe/Berlin` }).waitFor();
    }
    await check(page);
  }, { ...device, ...BERLIN, expected: /status of 400|ERR_FAILED/ });
}

async function openForm(page, press, values) {
  await press(page.locator("#book"));
  for (const [label, value] of Object.entries(values)) await field(page, label).fill(value);
}

// On a phone, the calendar opens scrolled to the present hour.
const scrollToMidnight = (page) => page.locator("#calendar").evaluate((grid) => grid.parentElement.scrollTo({ left: 0 }));

async function moveMouse(page, node, hour) {
  const { x, y, width, height } = await page.locator(`.lane[data-node="${node}"]`).boundingBox();
  await page.mouse.move(x + (width * hour) / 24, y + height / 3, { steps: 4 });
}

async function drag(page, from, to, beforeRelease = () => {}) {
  await moveMouse(page, ...from);
  await page.mouse.down();
  await moveMouse(page, ...to);
  await beforeRelease();
  await page.mouse.up();
}

for (const [name, [device, press]] of Object.entries(INPUTS)) {
  const submitForm = (page, label) => press(button(page.locator("#booking"), label));

  test(`${name}: a retry after a lost answer books once, on a host list, with all CPUs`, () =>
    onCalendar(device, "02-08", async (page) => {
      await openForm(page, press, { Nodes: "Node-[1-2]", "Memory, GiB": "0.1" });
      await page.route("**/api/v1/reservations", (route) => route.fetch().then(() => route.abort()), { times: 1 });
      await submitForm(page, "Book");
      await fault(page, "It is safe to try again");
      await assertAccessible(page);
      await shoot(page, `calendar-retry-${name}`);
      for (const label of ["From", "Until"]) assert.ok((await field(page, label).boundingBox()).width >= 230, `${label} is cut off`);
      await submitForm(page, "Book");
      await closed(page);
      assert.deepEqual(booked(), ["node-1,node-2 02-08 09:00 to 10:00"]);

      await openForm(page, press, { From: `${YEAR}-02-08T11:00`, Until: `${YEAR}-02-08T12:00`, GPUs: "0", Nodes: "node-[1" });
      await submitForm(page, "Book");
      await fault(page, "node-[1");
      await field(page, "Nodes").fill("");
      await submitForm(page, "Book");
      await closed(page);
      assert.deepEqual(json("reservations").map(({ allocation }) => allocation[0].cpus), [4, 4]);
    }));

  test(`${name}: pressing Book again before the answer comes books once`, () =>
    onCalendar(device, "02-08", async (page) => {
      let answer;
      const pressedTwice = new Promise((resolve) => (answer = resolve));
      await page.route("**/api/v1/reservations", (route) => pressedTwice.then(() => route.continue()));
      await openForm(page, press, { "CPUs on each": "1" });
      await submitForm(page, "Book");
      await submitForm(page, "Book");
      answer();
      await closed(page);
      assert.equal(booked().length, 1);
    }));

  test(`${name}: a start that was now when it was chosen is still accepted minutes later`, () =>
    visit(anthill("open", "--print"), async (page) => {
      // The browser's clock is behind while the form is opened, as if the user had then waited.
      const opened = Date.now() - 5 * 60_000;
      await page.clock.setFixedTime(opened);
      await page.getByRole("link", { name: "Calendar" }).click();
      if (name === "keyboard") await openForm(page, press, { From: new Date(opened).toISOString().slice(0, 16) });
      else await page.locator(".lane").first()[name === "touch" ? "tap" : "click"]({ position: { x: 1, y: 5 } });
      await page.clock.setFixedTime(Date.now());
      await submitForm(page, "Book");
      await closed(page);
      assert.deepEqual(json("reservations").map(({ state }) => state), ["active"]);
    }, { ...device, timezoneId: "UTC" }));

  test(`${name}: the later offer for a daily series clears the conflicts of all its days`, () => {
    reserve("02-09 09:00", "1h", "--on", "node-1");
    reserve("02-10 10:00", "1h", "--on", "node-1");
    return onCalendar(device, "02-08", async (page) => {
      await openForm(page, press, { Nodes: "node-1", Times: "3" });
      await page.getByLabel("Repeat").selectOption("daily");
      await submitForm(page, "Book");
      await press(page.locator("#fault button").nth(1));
      await submitForm(page, "Book");
      await closed(page);
      assert.deepEqual(booked().filter((one) => one.endsWith("12:00")), ["08", "09", "10"].map((day) => `node-1 02-${day} 11:00 to 12:00`));
    });
  });

  test(`${name}: the offer for a series keeps its first day, and can be booked`, () => {
    reserve("02-22 09:00:20", "1h", "--on", "node-1");
    reserve("03-01 10:00", "1h", "--on", "node-1");
    return onCalendar(device, "02-08", async (page) => {
      await openForm(page, press, { Nodes: "node-1", Times: "4" });
      await page.getByLabel("Repeat").selectOption("weekly");
      await submitForm(page, "Book");
      await fault(page, "The whole series is free");
      await assertAccessible(page);
      await shoot(page, `calendar-series-${name}`);
      await press(page.locator("#fault button").first());
      assert.equal(await field(page, "From").inputValue(), `${YEAR}-02-08T08:00`);
      await submitForm(page, "Book");
      await closed(page);
      assert.deepEqual(booked().slice(0, 3), ["08", "15", "22"].map((day) => `node-1 02-${day} 08:00 to 09:00`));
    });
  });

  test(`${name}: a time that the clocks skip is refused, and one that they repeat is asked about`, () =>
    onCalendar(device, "02-08", async (page) => {
      const lastSunday = (month) => `${YEAR}-${month}-${31 - new Date(`${YEAR}-${month}-31`).getUTCDay()}`;
      await openForm(page, press, { From: `${lastSunday("03")}T02:30`, Until: `${lastSunday("03")}T05:00` });
      await submitForm(page, "Book");
      await fault(page, "The clocks go forward past");
      await field(page, "From").fill(`${lastSunday("10")}T02:30`);
      await field(page, "Until").fill(`${lastSunday("10")}T05:00`);
      await submitForm(page, "Book");
      await press(page.locator("#fault button", { hasText: "GMT+1" }));
      await submitForm(page, "Book");
      await closed(page);
      assert.deepEqual(json("reservations").map(({ from }) => from), [`${lastSunday("10")}T01:30:00Z`]);
      await page.locator("#period", { hasText: "October" }).waitFor();
    }));

  test(`${name}: saving keeps a move that was made elsewhere, and the booking's page shows it`, () => {
    const id = reserve("02-08 01:00", "2h", "--on", "node-1");
    return onCalendar(device, "02-08", async (page) => {
      await press(page.locator(`.slot[data-id="${id}"]`));
      await field(page, "Until").fill(`${YEAR}-02-08T06:00`);
      anthill("reservation", "move", id, "--on", "node-2", "--at", "+1h");
      await submitForm(page, "Save");
      await fault(page, "has been changed since");
      assert.deepEqual(booked(), ["node-2 02-08 02:00 to 04:00"]);
      await submitForm(page, "Save");
      await closed(page);
      assert.deepEqual(booked(), ["node-2 02-08 02:00 to 06:00"]);
      await page.locator("#reservations", { hasText: "06:00" }).waitFor();
      await assertAccessible(page);
      await assertFits(page);
      await shoot(page, `calendar-${name}`);

      await press(page.locator("#reservations").getByRole("link", { name: id, exact: true }));
      await page.locator("#booked", { hasText: /02:00:00 to .* 06:00:00,\s+on node-2/ }).waitFor();
      await assertAccessible(page);
      await shoot(page, `reservation-${name}`);
      await press(page.getByRole("link", { name: "See it on the calendar" }));
      await page.locator(`.slot[data-id="${id}"]`).waitFor();
    });
  });

  test(`${name}: Release names the jobs that it would kill, and asks`, () => {
    const id = anthill("reserve", "--for", "2h", "--on", "node-1");
    const job = submit("solve", "sleep 600", "--reservation", id);
    return onCalendar(device, null, async (page) => {
      await eventually("the job runs", () => json("job", job).state === "running");
      await press(page.locator(`.slot[data-id="${id}"]`));
      await submitForm(page, "Release");
      const question = page.getByRole("alertdialog");
      await question.getByText(`This kills the running job ${job} (solve)`).waitFor();
      await assertAccessible(page);
      await press(button(question, "Go back"));
      assert.equal(json("job", job).state, "running");
      await submitForm(page, "Release");
      await press(button(question, "Release"));
      await closed(page);
      assert.deepEqual(booked(), []);
      assert.throws(() => anthill("wait", job));
    });
  });
}

test("a double click on Book books once, and opens nothing under the form", () =>
  onCalendar(DEVICES.desktop, "02-08", async (page) => {
    await openForm(page, (target) => target.click(), { "CPUs on each": "1" });
    await button(page.locator("#booking"), "Book").dblclick();
    await page.locator(".slot").waitFor();
    await closed(page);
    assert.equal(booked().length, 1);
  }));

for (const [name, device] of Object.entries(DEVICES)) {
  // The hours are early, so that they are in view on a phone.
  test(`${name}: Escape cancels a drag or the form, and the offers for a refused move go when they are out of date`, () => {
    const id = reserve("02-08 02:00", "2h", "--on", "node-1");
    reserve("02-08 06:00", "2h", "--on", "node-1");
    const original = booked();
    return onCalendar(device, "02-08", async (page) => {
      await scrollToMidnight(page);
    const escape = () => page.keyboard.press("Escape");
      const offers = page.locator("#refusal", { hasText: "It is free from" });
      await drag(page, ["node-2", 3.1], ["node-2", 4.9]);
      assert.deepEqual([await field(page, "From").inputValue(), await field(page, "Until").inputValue()], [`${YEAR}-02-08T03:00`, `${YEAR}-02-08T05:00`]);
      await escape();
      await closed(page);
      await drag(page, ["node-2", 3], ["node-2", 5], escape);
      await drag(page, ["node-1", 3], ["node-1", 1], escape);
      await drag(page, ["node-1", 3], ["node-1", 7]);
      await offers.waitFor();
      assert.deepEqual([booked(), await page.locator("#booking").isVisible()], [original, false]);
      await assertAccessible(page);
      await assertFits(page);
      await shoot(page, `calendar-refused-move-${name}`);
      anthill("reservation", "move", id, "--at", "+1h");
      await offers.waitFor({ state: "hidden" });

      await drag(page, ["node-1", 4], ["node-1", 7]);
      await offers.waitFor();
      await button(page, "Later").click();
      await offers.waitFor({ state: "hidden" });
    });
  });
}

test("on a phone, a swipe that starts on a booking scrolls the calendar and moves nothing", () => {
  const id = reserve("02-08 06:00", "2h", "--on", "node-1");
  const original = booked();
  return onCalendar(DEVICES.phone, "02-08", async (page) => {
    const slot = page.locator(`.slot[data-id="${id}"]`);
    await slot.waitFor();
    await scrollToMidnight(page);
    const { x } = await slot.boundingBox();
    await swipe(slot, -120, 0);
    await eventually("the calendar has scrolled", async () => (await slot.boundingBox()).x < x - 50);
    assert.deepEqual([booked(), await page.locator("#booking").isVisible()], [original, false]);
  });
});

test("on a phone, a tap anywhere on a row only opens the form, and the nodes' names stay in view", () =>
  onCalendar(DEVICES.phone, "02-08", async (page) => {
    let changes = 0;
    page.on("request", (request) => (changes += Number(request.method() === "POST")));
    await page.locator("#book").tap();
    const target = await button(page.locator("#booking"), "Book").boundingBox();
    await button(page.locator("#booking"), "Close").tap();
    // Put a row exactly where the form's Book button will appear.
    await page.locator(".lane").first().evaluate((lane, { x, y }) => Object.assign(lane.style, { position: "fixed", zIndex: 9, left: `${x}px`, top: `${y}px`, width: "200px" }), target);
    await page.touchscreen.tap(target.x + target.width / 2, target.y + target.height / 2);
    await field(page, "Name").fill("still open");
    await button(page.locator("#booking"), "Close").tap();
    assert.equal(changes, 0);

    await page.reload();
    await page.locator(".ruler span").last().scrollIntoViewIfNeeded();
    const name = await page.locator("#calendar .node").first().boundingBox();
    assert.ok(name.x >= 0 && (await page.locator(".lane").first().boundingBox()).x < 0, JSON.stringify(name));
  }));

for (const [name, device] of Object.entries(DEVICES)) {
  test(`${name}: in the week view, no block covers another`, () => {
    for (const at of ["09:00", "09:15", "09:30", "12:00", "13:00"]) reserve(`02-09 ${at}`, at < "12" ? "15m" : "1h", "--on", "node-1");
    reserve("02-10 00:00", "30h", "--on", "node-1");
    return onCalendar(device, "02-08", async (page) => {
      await page.getByLabel("Days shown").selectOption("7");
      await page.locator(".slot").nth(5).waitFor();
      const boxes = await page.locator(".slot").evaluateAll((all) => all.map((slot) => slot.getBoundingClientRect().toJSON()));
      const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 0.1 && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 0.1;
      assert.deepEqual(boxes.filter((a) => boxes.some((b) => a !== b && overlap(a, b))), []);
      await shoot(page, `calendar-week-${name}`);
    });
  });
}
