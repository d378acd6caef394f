// Updates an element in place from newer copies of its HTML.
//
// Each copy is compared with the server's previous copy, and not with the page. Only what the server changed is touched, so
// whatever the user or a script has done to the page stays: typed text, the selection, the focus, expanded sections, scroll
// positions and drawn charts.

/** @typedef {(shown: Element, newer: Element) => boolean} Postpone Whether to leave an element for a later update. */

/** The node on the page for each node of the server's previous copy. @type {WeakMap<Node, ChildNode>} */
const shownFor = new WeakMap();

/**
 * @param {Node} served
 * @param {ChildNode} shown An exact copy of `served`.
 */
function pair(served, shown) {
  shownFor.set(served, shown);
  for (let one = served.firstChild, other = shown.firstChild; one && other; one = one.nextSibling, other = other.nextSibling) {
    pair(one, other);
  }
}

/**
 * Returns up to three keys by which a node is recognised in a newer copy, with the surest first. A row, a field or a button has
 * only one key. With a looser match, the button under the pointer could turn into another job's.
 * @param {Node} node
 * @returns {string[]}
 */
function keysOf(node) {
  if (!(node instanceof Element)) return [node.nodeName];
  const tagged = (/** @type {unknown[]} */ ...keys) => keys.map((key) => `${node.nodeName} ${key}`);
  const field = node.matches("label") ? node.querySelector("[name]") : node;
  const own = node.getAttribute("id") ?? node.getAttribute("data-action") ?? field?.getAttribute("name") ?? null;
  if (own !== null) return tagged(`#${own}`);
  if (node instanceof HTMLTableRowElement) return tagged(node.querySelector("a")?.getAttribute("href") ?? node.cells[0]?.textContent);
  if (node.matches("a")) return tagged(node.getAttribute("href"), node.textContent);
  if (node.matches("p, li, dt, dd, h2, option")) return tagged(node.textContent, node.className, node.classList[0]);
  return tagged(`${node.className} ${node.firstElementChild?.id}`, node.className, node.classList[0]);
}

/**
 * Returns, for each child of `newer` that updates a child of `served`, that child.
 * @param {Element} served
 * @param {Element} newer
 */
function matchChildren(served, newer) {
  const keyed = (/** @type {Element} */ parent) => new Map([...parent.childNodes].map((child) => [child, keysOf(child)]));
  const [before, after] = [keyed(served), keyed(newer)];
  /** @type {Map<ChildNode, ChildNode>} */
  const matches = new Map();
  for (let round = 0; round < 3; round++) {
    /** @type {Map<string, ChildNode[]>} */
    const candidates = new Map();
    for (const [child, keys] of [...before].reverse()) {
      if (round >= keys.length) continue;
      if (!candidates.has(keys[round])) candidates.set(keys[round], []);
      candidates.get(keys[round])?.push(child);
    }
    for (const [child, keys] of after) {
      const match = candidates.get(keys[round])?.pop();
      if (!match) continue;
      matches.set(child, match);
      before.delete(match);
      after.delete(child);
    }
  }
  return matches;
}

/**
 * Returns whether a node holds the focus or the start of the selection, which it would lose by moving.
 * @param {Node} shown
 */
function isInUse(shown) {
  return shown.contains(document.activeElement) || shown.contains(getSelection()?.anchorNode ?? null);
}

/**
 * Puts `nodes` in `parent` in this order, by moving the others around those that are in order already.
 * @param {Element} parent
 * @param {ChildNode[]} nodes
 */
function arrange(parent, nodes) {
  const places = new Map([...parent.childNodes].map((child, place) => [child, place]));
  if (nodes.every((node, place) => places.get(node) === place)) return;
  const inUse = nodes.findIndex((node) => node instanceof Element && isInUse(node));
  let lastPlace = -1;
  nodes.forEach((node, n) => {
    const place = places.get(node) ?? -1;
    const limit = n < inUse ? (places.get(nodes[inUse]) ?? Infinity) : Infinity;
    if (node instanceof Element && place > lastPlace && place < limit) lastPlace = place;
    else if (n === 0 && parent.firstChild !== node) parent.prepend(node);
    else if (n > 0 && nodes[n - 1].nextSibling !== node) nodes[n - 1].after(node);
  });
}

/**
 * @param {Element} served
 * @param {Element} newer
 * @param {Element} shown
 * @param {Postpone} postpone
 */
function patchChildren(served, newer, shown, postpone) {
  const matches = matchChildren(served, newer);
  const kept = new Set(matches.values());
  for (const child of [...served.childNodes].filter((child) => !kept.has(child))) {
    shownFor.get(child)?.remove();
    child.remove();
  }
  const nodes = [...newer.childNodes].flatMap((child) => {
    const match = matches.get(child);
    if (match) patchNode(match, child, postpone);
    else pair(child, document.importNode(child, true));
    const node = shownFor.get(served.appendChild(match ?? child));
    // A child that a script has taken off the page stays off it.
    return node && (!match || node.parentNode === shown) ? [node] : [];
  });
  arrange(shown, nodes);
}

/**
 * Replaces only the characters that differ, which leaves a selection of the others in place.
 * @param {CharacterData} shown
 * @param {string} text
 */
function patchText(shown, text) {
  const old = shown.data;
  const shorter = Math.min(old.length, text.length);
  let start = 0;
  while (start < shorter && old[start] === text[start]) start++;
  let end = 0;
  while (end < shorter - start && old.at(-1 - end) === text.at(-1 - end)) end++;
  shown.replaceData(start, old.length - start - end, text.slice(start, text.length - end));
}

/**
 * @param {Element} served
 * @param {Element} newer
 * @param {Element} shown
 */
function patchAttributes(served, newer, shown) {
  for (const name of new Set([...served.getAttributeNames(), ...newer.getAttributeNames()])) {
    const value = newer.getAttribute(name);
    if (value === served.getAttribute(name)) continue;
    for (const element of [served, shown]) {
      if (value === null) element.removeAttribute(name);
      else element.setAttribute(name, value);
    }
    // Once the user has used a menu, the attribute alone no longer moves it.
    if (name === "selected" && shown instanceof HTMLOptionElement) shown.selected = value !== null;
  }
}

/**
 * Makes `served` equal to `newer`, and makes the same changes to the page.
 * @param {Node} served
 * @param {Node} newer
 * @param {Postpone} postpone
 */
function patchNode(served, newer, postpone) {
  if (served.isEqualNode(newer)) return;
  const shown = shownFor.get(served);
  if (served instanceof CharacterData && newer instanceof CharacterData && shown instanceof CharacterData) {
    served.data = newer.data;
    patchText(shown, newer.data);
  } else if (served instanceof Element && newer instanceof Element && shown instanceof Element && !postpone(shown, newer)) {
    patchAttributes(served, newer, shown);
    patchChildren(served, newer, shown, postpone);
  }
}

/**
 * Returns a function that updates `shown` from a newer copy, which it consumes. Call this before any
 * script has changed `shown`.
 * @param {Element} shown
 * @param {Postpone} postpone
 * @returns {(newer: Element) => void}
 */
export function patcher(shown, postpone) {
  const served = document.implementation.createHTMLDocument().importNode(shown, true);
  pair(served, shown);
  return (newer) => patchNode(served, newer, postpone);
}
