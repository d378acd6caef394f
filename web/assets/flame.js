// Draws the flame graph of a job's call stacks, or of the difference between two sets of stacks.
// The search, the zoom and the direction are kept in the link's fragment, and survive a refresh.

/**
 * @typedef {[name: string, scope: string, source: string, code: number]} Frame
 *
 * @typedef {object} Tree A call tree, as `web/src/pages/stacks/flame.rs` writes it
 * @property {Frame[]} frames
 * @property {[parent: number, frame: number, selfSeconds: number, activity: number][]} nodes A root's parent is -1
 * @property {boolean} is_wall Whether the boxes' colours are activities, and not kinds of code
 * @property {string[]} colours The name of each colour
 *
 * @typedef {object} Call One box
 * @property {Frame} frame
 * @property {Call | null} parent
 * @property {Map<string, Call>} callees
 * @property {Call[]} children The callees, widest first
 * @property {number} id A hash of the names on the way from the root
 * @property {number} depth
 * @property {number} colour
 * @property {[number, number]} seconds The total time in the shown tree, and in the baseline
 * @property {number} selfSeconds
 * @property {number} start Where the box begins, in seconds from the left
 *
 * @typedef {{call: Call, x: number, width: number}} Box
 */

const ROW_PX = 20;
const NARROWEST_PX = 0.75;
const HINT = "Select a box to zoom in, and a box above it to zoom out. With the keyboard, use the arrows, Enter and Escape.";

/** @param {string} id */
const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** Both are found by `attach`. @type {HTMLCanvasElement} */
let canvas;
/** @type {HTMLInputElement} */
let searchField;

/** What the user has chosen. `zoom` and `focus` are ids of calls, so they stay valid when the tree is rebuilt. */
const state = { search: "", isReversed: false, zoom: 0, focus: 0 };
/** What is drawn, and the text that it was built from. */
const graph = { source: "", root: newCall(null, ["all", "", "", -1], ""), isDifference: false, isWall: false, colours: [""] };
/** The boxes on the screen, row by row. @type {Box[][]} */
let rows = [];

/**
 * @param {Call | null} parent
 * @param {Frame} frame
 * @param {string} key
 * @returns {Call}
 */
function newCall(parent, frame, key) {
  let id = parent ? parent.id + 1 : 0;
  for (let n = 0; n < key.length; n++) id = Math.imul(id ^ key.charCodeAt(n), 16777619) >>> 0;
  return { frame, parent, callees: new Map(), children: [], id, depth: parent ? parent.depth + 1 : 0, colour: -1, seconds: [0, 0], selfSeconds: 0, start: 0 };
}

/**
 * Adds each stack of a tree below `root`.
 * @param {Call} root
 * @param {Tree} tree
 * @param {0 | 1} side 1 for the baseline
 */
function addStacks(root, { frames, nodes, is_wall }, side) {
  const keys = frames.map(([name, scope]) => `${name}\n${scope}`);
  for (const leaf of nodes.filter(([, , seconds]) => seconds > 0)) {
    const stack = [];
    for (let node = leaf; node; node = nodes[node[0]]) stack.push(node);
    if (!state.isReversed) stack.reverse();
    let call = root;
    root.seconds[side] += leaf[2];
    for (const node of stack) {
      const frame = node[1];
      let callee = call.callees.get(keys[frame]);
      if (!callee) {
        callee = newCall(call, frames[frame], keys[frame]);
        callee.colour = is_wall ? (state.isReversed ? leaf : node)[3] : frames[frame][3];
        call.callees.set(keys[frame], callee);
      }
      call = callee;
      call.seconds[side] += leaf[2];
      if (node === leaf) call.selfSeconds += leaf[2];
    }
  }
}

/** In a difference, a box's width counts its time in both trees, so that a function which vanished still shows. @param {Call} call */
const size = (call) => call.seconds[0] + call.seconds[1];

/** @param {Call} call */
function arrange(call) {
  call.children = [...call.callees.values()].sort((a, b) => size(b) - size(a));
  let start = call.start;
  for (const child of call.children) {
    child.start = start;
    start += size(child);
    arrange(child);
  }
}

/**
 * Gives the baseline's main command the name of the shown one, if a rebuilt program was renamed.
 * @param {Tree} tree
 * @param {Tree} baseline
 */
function alignCommands(tree, baseline) {
  const commands = (/** @type {Tree} */ { frames, nodes }) => nodes.filter(([parent]) => parent < 0).map(([, frame]) => frames[frame]);
  const [ours, theirs] = [commands(tree), commands(baseline)];
  const isRenamed = ours[0] && theirs[0] && !ours.some(([name]) => name === theirs[0][0]) && !theirs.some(([name]) => name === ours[0][0]);
  if (isRenamed) theirs[0][0] = ours[0][0];
}

/** Builds the graph from the trees that the page names, unless they are unchanged. */
function load() {
  const { tree = "", baseline = "" } = part("flame-source")?.dataset ?? {};
  const texts = [tree, baseline].map((key) => part(`tree-${key}`)?.textContent ?? "");
  const source = `${state.isReversed} ${texts}`;
  if (source === graph.source) return;
  /** @type {Tree[]} */
  const trees = texts.filter(Boolean).map((text) => JSON.parse(text));
  const root = newCall(null, graph.root.frame, "");
  if (trees.length > 1) alignCommands(trees[0], trees[1]);
  trees.forEach((one, side) => addStacks(root, one, side ? 1 : 0));
  arrange(root);
  Object.assign(graph, { source, root, isDifference: trees.length > 1, isWall: trees[0]?.is_wall, colours: trees[0]?.colours });
  part("flame").hidden = size(root) === 0;
  drawLegend();
}

/**
 * Returns the outermost calls that pass a test.
 * @param {Call} call
 * @param {(call: Call) => boolean} test
 * @returns {Call[]}
 */
function outermost(call, test) {
  return test(call) ? [call] : call.children.flatMap((child) => outermost(child, test));
}

/** @param {number} id */
const callWithId = (id) => outermost(graph.root, (call) => call.id === id)[0] ?? graph.root;

/** Returns the test for the search, which takes part of a name or file, or a whole name in quotes. */
function matcher() {
  const whole = /^"(.+)"$/s.exec(state.search)?.[1];
  const text = state.search.toLowerCase();
  return (/** @type {Call} */ { frame: [name, , source], parent }) =>
    parent !== null && (whole ? name === whole : name.toLowerCase().includes(text) || source.toLowerCase().includes(text));
}

/** @param {number} seconds */
function duration(seconds) {
  const [unit, name] = seconds < 1 ? [0.001, "ms"] : seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "m"] : [3600, "h"];
  return `${Number((seconds / unit).toFixed(seconds < 1 ? 0 : 1))}${name}`;
}

/** @param {number} seconds */
const share = (seconds) => `${((100 * seconds) / size(graph.root)).toFixed(1)}%`;

/** @param {number[]} seconds In the shown tree, and in the baseline */
function amount([now, before]) {
  if (!graph.isDifference) return `${share(now)} (${duration(now)})`;
  return `${duration(now)} against ${duration(before)} (${now < before ? "-" : "+"}${duration(Math.abs(now - before))})`;
}

/** @param {Call | undefined} call */
function describe(call) {
  const facts = call && [
    amount(call.seconds),
    !graph.isDifference && !state.isReversed && call.parent && `self ${share(call.selfSeconds)}`,
    graph.isWall && call.parent && `mostly ${graph.colours[call.colour]}`,
    call.frame[2],
  ];
  part("flame-name").textContent = call?.frame[0] ?? "";
  part("flame-facts").textContent = facts?.filter(Boolean).join(" · ") ?? HINT;
}

/** @param {number} colour */
const colourVariable = (colour) => (colour < 0 ? "--neutral" : `--${graph.isWall ? "activity" : "code"}-${colour}`);

function drawLegend() {
  const isShown = (/** @type {number} */ colour) =>
    outermost(graph.root, (call) => call.colour === colour && size(call) > 0.005 * size(graph.root)).length > 0;
  const entries = graph.isDifference
    ? [["took longer", "--grown"], ["took less", "--shrunk"]]
    : (graph.colours ?? []).flatMap((name, colour) => (isShown(colour) ? [[name, colourVariable(colour)]] : []));
  part("flame-legend").replaceChildren(...entries.map(([name, variable]) => {
    const entry = document.createElement("span");
    entry.append(Object.assign(document.createElement("i"), { style: `background: var(${variable})` }), name);
    return entry;
  }));
}

/**
 * Places the zoomed call and its callers across the whole width, and its callees below it.
 * @param {Call} zoomed
 * @param {number} width
 */
function layOut(zoomed, width) {
  const scale = width / size(zoomed);
  rows = [];
  for (let call = zoomed.parent; call; call = call.parent) rows[call.depth] = [{ call, x: 0, width }];
  const place = (/** @type {Call} */ call) => {
    if (size(call) * scale < NARROWEST_PX) return;
    (rows[call.depth] ??= []).push({ call, x: (call.start - zoomed.start) * scale, width: size(call) * scale });
    call.children.forEach(place);
  };
  place(zoomed);
}

/**
 * Returns the CSS variable that holds a box's colour, and the colour's strength.
 * @param {Call} call
 * @returns {[string, number]}
 */
function shade(call) {
  // Boxes of one colour vary a little in strength, so that neighbours can be told apart.
  if (!graph.isDifference) return [colourVariable(call.colour), 0.4 + 0.04 * (call.id % 5)];
  const change = (call.seconds[0] - call.seconds[1]) / size(call);
  return Math.abs(change) < 0.03 ? ["--neutral", 0.3] : [change > 0 ? "--grown" : "--shrunk", 0.2 + 0.55 * Math.abs(change)];
}

/**
 * @param {CanvasRenderingContext2D} pen
 * @param {Call} zoomed
 */
function paint(pen, zoomed) {
  const style = getComputedStyle(canvas);
  const matches = matcher();
  const focus = canvas.matches(":focus-visible") ? focused() : null;
  pen.font = `12px ${style.fontFamily}`;
  pen.textBaseline = "middle";
  const letterPx = pen.measureText("m").width;
  for (const { call, x, width } of rows.flat()) {
    const y = call.depth * ROW_PX;
    const isMatch = state.search !== "" && matches(call);
    const [variable, strength] = isMatch ? ["--match", 0.7] : shade(call);
    const isFaint = !isMatch && (state.search !== "" || call.depth < zoomed.depth);
    pen.globalAlpha = isFaint ? 0.4 * strength : strength;
    pen.fillStyle = style.getPropertyValue(variable);
    pen.fillRect(x, y, width > 3 ? width - 1 : width, ROW_PX - 1);
    pen.globalAlpha = 1;
    pen.fillStyle = pen.strokeStyle = style.color;
    const letters = Math.floor((width - 7) / letterPx);
    const [name] = call.frame;
    if (letters >= 3) pen.fillText(shortened(name, letters), x + 4, y + ROW_PX / 2, width - 6);
    if (call === focus) pen.strokeRect(x + 0.5, y + 0.5, Math.max(width - 2, 1), ROW_PX - 2);
  }
}

function draw() {
  load();
  const pen = canvas.getContext("2d");
  const width = canvas.clientWidth;
  if (!pen || width === 0) return;
  const zoomed = callWithId(state.zoom);
  layOut(zoomed, width);
  canvas.style.height = `${rows.length * ROW_PX}px`;
  canvas.width = width * devicePixelRatio;
  canvas.height = rows.length * ROW_PX * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  paint(pen, zoomed);

  const found = state.search ? outermost(graph.root, matcher()) : [];
  const seconds = [0, 1].map((side) => found.reduce((sum, call) => sum + call.seconds[side], 0));
  part("flame-matched").textContent = !state.search ? "" : found.length > 0 ? `Matched ${amount(seconds)}` : "No match";
  part("flame-reverse").ariaPressed = String(state.isReversed);
  part("flame-reset").hidden = zoomed === graph.root;
  part("flame-direction").textContent = state.isReversed ? "Below each function are its callers." : "Below each function are those that it calls.";
  if (searchField.value !== state.search) searchField.value = state.search;
}

/** The call that the arrow keys move from. */
function focused() {
  return rows.flat().find(({ call }) => call.id === state.focus)?.call ?? callWithId(state.zoom);
}

function readLink() {
  const link = new URLSearchParams(location.hash.slice(1));
  Object.assign(state, { search: link.get("search") ?? "", isReversed: link.has("reversed"), zoom: Number(link.get("zoom")) });
}

function writeLink() {
  const link = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries({ search: state.search, reversed: state.isReversed, zoom: state.zoom })) {
    if (value) link.set(name, String(value));
    else link.delete(name);
  }
  const address = Object.assign(new URL(location.href), { hash: link.toString() }).href;
  if (address !== location.href) history.replaceState(null, "", address);
}

/** @param {Partial<typeof state>} change */
function update(change) {
  Object.assign(state, change);
  writeLink();
  draw();
}

/** Scrolls the graph so that a call is in view. @param {Call} call */
function reveal(call) {
  const view = part("flame-view");
  const top = call.depth * ROW_PX;
  view.scrollTop = Math.min(top - ROW_PX, Math.max(view.scrollTop, top + 2 * ROW_PX - view.clientHeight));
}

/** @param {Call} call */
function zoomTo(call) {
  update({ zoom: call.id, focus: call.id });
  describe(call);
  reveal(call);
}

/** @param {MouseEvent} event */
function callAt({ offsetX, offsetY }) {
  return rows[Math.floor(offsetY / ROW_PX)]?.find(({ x, width }) => offsetX >= x && offsetX < x + width)?.call;
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (event.ctrlKey || event.altKey || event.metaKey) return;
  const call = focused();
  const row = rows[call.depth].map((box) => box.call);
  /** @type {Record<string, Call | null | undefined>} */
  const moves = {
    ArrowUp: call.parent,
    ArrowDown: rows[call.depth + 1]?.find((box) => box.call.parent === call)?.call,
    ArrowLeft: row[row.indexOf(call) - 1],
    ArrowRight: row[row.indexOf(call) + 1],
  };
  if (event.key in moves) {
    const next = moves[event.key] ?? call;
    update({ focus: next.id });
    describe(next);
    reveal(next);
  } else if (["Enter", " ", "Escape"].includes(event.key)) {
    zoomTo(event.key === "Escape" ? graph.root : call);
  } else {
    return;
  }
  event.preventDefault();
}

/**
 * Cuts a name to a number of letters. If there is room, its end is kept too, since related names often differ only there.
 * @param {string} name
 * @param {number} letters
 */
function shortened(name, letters) {
  const tail = letters < 12 ? 0 : Math.floor(letters / 2);
  return name.length > letters ? `${name.slice(0, letters - tail - 1)}…${name.slice(name.length - tail)}` : name;
}

/** Shows the function that a table's row names. @param {MouseEvent} event */
function onFunctionClick({ target }) {
  const button = target instanceof Element && target.closest("button.function");
  if (!button) return;
  update({ search: `"${button.textContent}"`, zoom: 0 });
  const widest = outermost(graph.root, matcher()).sort((a, b) => size(b) - size(a))[0] ?? graph.root;
  state.focus = widest.id;
  part("flame").scrollIntoView({ block: "nearest" });
  canvas.focus({ preventScroll: true });
  describe(widest);
  reveal(widest);
}

/** Starts to use the page's canvas. A waiting job's page has none until a refresh adds it. */
function attach() {
  canvas = /** @type {HTMLCanvasElement} */ (part("flame-canvas"));
  searchField = /** @type {HTMLInputElement} */ (part("flame-search"));
  graph.source = "";
  canvas.addEventListener("pointermove", (event) => describe(callAt(event)));
  canvas.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && describe(undefined));
  canvas.addEventListener("click", (event) => {
    const call = callAt(event);
    if (call) zoomTo(call);
  });
  canvas.addEventListener("keydown", onKey);
  canvas.addEventListener("focus", draw);
  canvas.addEventListener("blur", draw);
  searchField.addEventListener("input", () => update({ search: searchField.value }));
  part("flame-reverse").addEventListener("click", () => update({ isReversed: !state.isReversed, zoom: 0 }));
  part("flame-reset").addEventListener("click", () => {
    canvas.focus({ preventScroll: true });
    zoomTo(graph.root);
  });
  readLink();
  describe(undefined);
  draw();
}

function followPage() {
  if (canvas?.isConnected) update({});
  else if (part("flame-canvas")) attach();
}

const whileShown = (/** @type {() => void} */ handler) => () => canvas?.isConnected && handler();
document.addEventListener("click", onFunctionClick);
document.addEventListener("anthill:change", followPage);
for (const media of ["(prefers-color-scheme: dark)", "print"]) matchMedia(media).addEventListener("change", whileShown(draw));
addEventListener("resize", whileShown(draw));
addEventListener("hashchange", whileShown(() => {
  readLink();
  draw();
}));
followPage();

export {};
