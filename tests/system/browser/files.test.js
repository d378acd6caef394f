// Tests Anthill's imports and exports against a real archive and third-party readers.

import assert from "node:assert/strict";
import { readFileSync, readdirSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { after, before, test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { gunzipSync } from "node:zlib";

import { DuckDBInstance } from "@duckdb/node-api";
import { Validator } from "@seriousme/openapi-schema-validator";
import Ajv from "ajv/dist/2020.js";

import { binary, clustercockpit, scratchCluster, workload } from "./cluster.js";

const { folder, anthill, json, submit } = scratchCluster();
const archive = join(clustercockpit, "archive");
const filesIn = (dir) => readdirSync(dir, { recursive: true }).map((name) => join(dir, name));
const load = (path) => JSON.parse(path.endsWith(".gz") ? gunzipSync(readFileSync(path)) : readFileSync(path));
const original = (name) => filesIn(archive).find((path) => basename(path) === name);
let own, emmy;

before(() => {
  anthill("up", "--detach", "--port", "0", "--nodes", "2", "--cpus", "4");
  own = submit("=1+1", `${binary} mark start; ${binary} run -- ${workload} spin 2`, "--nodes", "2", "--mem", "4G");
  anthill("wait", own, submit("tasks", "true", "--array", "1-2"));
  emmy = json("import", "clustercockpit", archive)[0].id;
});

after(() => anthill("down"));

test("the real job's statistics are the archive's, and a second import changes nothing", () => {
  const [meta, job, all] = [load(original("meta.json")), json("job", emmy), json("jobs", "--all")];
  assert.deepEqual([job.user, job.nodes.length, job.elapsed_seconds], [meta.user, 32, meta.duration]);
  // The archive's ipc has a mean above its maximum.
  for (const [name, stated] of Object.entries(meta.statistics).filter(([name]) => name !== "ipc")) {
    for (const figure of ["min", "avg", "max"]) {
      const ours = job.metrics[name][figure];
      assert.ok(Math.abs(ours - stated[figure]) <= 0.01, `${name} ${figure}: ${ours} for ${stated[figure]}`);
    }
  }
  assert.deepEqual(json("import", "clustercockpit", archive).map((one) => [one.id, one.is_new]), [[emmy, false]]);
  assert.deepEqual([json("job", emmy), json("jobs", "--all")], [job, all]);
});

test("an export suits ClusterCockpit's reader and schemas, and has the real job's every value", () => {
  const ajv = new Ajv({ strict: false });
  for (const path of filesIn(join(clustercockpit, "schemas")).filter((path) => path.endsWith(".json"))) {
    // Remove ClusterCockpit's URL scheme, which has no path and which Ajv cannot resolve.
    const { $schema, ...schema } = JSON.parse(readFileSync(path, "utf8").replaceAll("embedfs://", ""));
    assert.match($schema, /2020-12/);
    // The schemas require metrics that few sites measure, and an array that the reader cannot decode.
    // The real archive lacks some of them too.
    if (schema.$id === "job-data.schema.json") delete schema.required;
    if (schema.$id === "job-meta.schema.json") delete schema.properties.statistics.required;
    ajv.addSchema(schema);
  }
  anthill("export", "clustercockpit", "out");
  const files = filesIn(join(folder, "out"));
  for (const [name, schema, count] of [["meta.json", "job-meta", 4], ["data.json.gz", "job-data", 4], ["cluster.json", "cluster", 2]]) {
    const found = files.filter((path) => basename(path) === name);
    assert.equal(found.length, count, name);
    found.forEach((path) => assert.ok(ajv.validate(`${schema}.schema.json`, load(path)), `${path}: ${ajv.errorsText()}`));
  }
  // The reader's type is a map from each metric to a map from each scope to its series.
  for (const path of files.filter((path) => basename(path) === "data.json.gz")) {
    for (const [name, scopes] of Object.entries(load(path))) {
      assert.ok(!Array.isArray(scopes) && Object.values(scopes).every(({ series }) => series.length > 0), `${name} in ${path}`);
    }
  }
  const theirs = load(original("data.json.gz"));
  const ours = load(join(folder, "out", dirname(original("meta.json")).slice(archive.length), "data.json.gz"));
  for (const [name, { node }] of Object.entries(theirs)) {
    for (const { hostname, data } of node.series) {
      const copy = ours[name].node.series.find((one) => one.hostname === hostname).data;
      assert.ok(data.every((value, n) => (value === null ? copy[n] === null : Math.abs(value - copy[n]) < 1e-3)), `${name} on ${hostname}`);
    }
  }
});

test("DuckDB reads the same usage from Parquet as the JSON has", async () => {
  const duck = await (await DuckDBInstance.create()).connect();
  for (const by of ["job", "user"]) {
    const options = ["usage", "--by", by, "--every", "month", "--from", "2020", "--to", "2100"];
    anthill(...options, "-o", `${by}.parquet`);
    const table = await duck.runAndReadAll("select * from read_parquet($1)", [join(folder, `${by}.parquet`)]);
    const [rows, expected] = [table.getRowObjectsJS(), json(...options)];
    assert.ok(rows.length === expected.length && rows.length > 1);
    for (const [n, row] of rows.entries()) {
      assert.deepEqual(Object.keys(row).sort(), Object.keys(expected[n]).sort());
      for (const [name, value] of Object.entries(expected[n]).filter(([name]) => name !== "utilization")) {
        const plain = typeof row[name] === "bigint" || row[name] instanceof Date ? Number(row[name]) : row[name];
        assert.equal(plain, name.endsWith("_at") ? Date.parse(value) : value, name);
      }
    }
  }
});

test("the OpenAPI document is valid, and every GET answers as it says", { timeout: 120_000 }, async () => {
  const [root, headers] = [`${json("status").collectors[0].url}/api/v1`, { authorization: `Bearer ${anthill("token")}` }];
  const document = await (await fetch(`${root}/openapi.json`, { headers })).json();
  assert.deepEqual(await new Validator().validate(structuredClone(document)), { valid: true });
  const ajv = new Ajv({ strict: false, validateFormats: false });
  const routes = Object.entries(document.paths).filter(([, { get }]) => get);
  assert.ok(routes.length >= 15);
  const booked = anthill("reserve", "--at", "+1h", "--for", "1h", "--cpus", "1");
  const running = submit("running", "sleep 600");
  while (json("job", running).wall_time === null) await setTimeout(100);
  for (const [path, { get }] of routes) {
    const ids = path.startsWith("/reservations") ? [booked] : path.endsWith("/stacks") ? [running] : [own, emmy];
    for (const id of path.includes("{id}") ? ids : [own]) {
      const query = { "/query": "?metric=load1", "/jobs": "?all=true" }[path] ?? "";
      const response = await fetch(root + path.replace("{id}", id).replace("{name}", "node-1") + query, { headers });
      const described = get.responses[response.status]?.content[response.headers.get("content-type").split(";")[0]];
      assert.ok(described, `${path} gave ${response.status}`);
      const schema = described.schema && { ...described.schema, components: document.components };
      assert.ok(!schema || ajv.validate(schema, await response.json()), `${path}: ${ajv.errorsText()}`);
    }
  }
});
