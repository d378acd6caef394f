// Runs a local cluster in a scratch directory, for the browser tests.

import { execFileSync } from "node:child_process";
import { mkdtempSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

export const { ANTHILL_TEST_BINARY: binary, ANTHILL_TEST_WORKLOAD: workload } = process.env;
export const clustercockpit = join(process.env.ANTHILL_TEST_DATA, "clustercockpit");

export async function eventually(what, holds) {
  for (const deadline = Date.now() + 60_000; !(await Promise.resolve().then(holds).catch(() => false)); await sleep(100)) {
    if (Date.now() > deadline) throw new Error(`gave up waiting until ${what}`);
  }
}

export function scratchCluster() {
  const folder = mkdtempSync(join(process.env.ANTHILL_TEST_DIR, "browser-"));
  const env = { ...process.env, ANTHILL_DIR: join(folder, "cluster") };
  const anthill = (...words) => execFileSync(binary, words, { env, cwd: folder, encoding: "utf8", stdio: "pipe", maxBuffer: 2 ** 28 }).trim();
  const json = (...words) => JSON.parse(anthill(...words, "--json"));
  const submit = (name, script, ...options) => anthill("submit", "--name", name, ...options, "--", "sh", "-c", script);
  return { folder, anthill, json, submit };
}
