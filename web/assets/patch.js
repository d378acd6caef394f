// Updates an element in place from newer copies of its HTML.
//
// Each copy is compared with the server's previous copy, and not with the page. Only what the server
// changed is touched, so whatever the user or a script has done to the page stays: typed text, the
// selection, the focus, open folds, scroll positions and drawn charts.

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
 * Returns what two nodes must share for one to be an update of the other. Links and actions are
 * identified by their targets, or a button under the pointer could turn into another job's.
 * @param {Node} node
 */
function identity(node) {
  if (!(node instanceof Element)) return node.nodeName;
  const own = node.getAttribute("id") ?? node.getAttribute("data-action") ?? node.getAttribute("href");
  if (own !== null) return `${node.nodeName} ${own}`;
  const rowLink = node instanceof HTMLTableRowElement ? node.cells[0]?.querySelector("a")?.getAttribute("href") : null;
  return `${node.nodeName} ${rowLink ?? node.classList[0] ?? ""}`;
}

/**
 * Replaces only the characters that differ, which leaves a selection of the others in place.
 * @param {CharacterData} shown
 * @param {string} text
 */
function patchText(shown, text) {
  const dropped = droppedLength(shown.data, text);
  if (dropped > 0) {
    shown.appendData(text.slice(shown.length - dropped));
    shown.deleteData(0, dropped);
    return;
  }
  const old = shown.data;
  const shorter = Math.min(old.length, text.length);
  let start = 0;
  while (start < shorter && old[start] === text[start]) start++;
  let end = 0;
  while (end < shorter - start && old.at(-1 - end) === text.at(-1 - end)) end++;
  shown.replaceData(start, old.length - start - end, text.slice(start, text.length - end));
}

/**
 * Returns how much of its start `old` has lost, if `text` is a later tail of the same log, and otherwise 0.
 * @param {string} old
 * @param {string} text
 */
function droppedLength(old, text) {
  const firstLine = text.slice(0, text.indexOf("\n") + 1);
  if (!firstLine.trim()) return 0;
  for (let at = old.indexOf(firstLine); at >= 0; at = old.indexOf(firstLine, at + 1)) {
    if (text.startsWith(old.slice(at))) return at;
  }
  return 0;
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
 * Pairs each of `newer`'s children with the child of `served` that it updates, if there is one.
 * @param {Element} served
 * @param {Element} newer
 * @returns {Map<ChildNode, ChildNode | undefined>}
 */
function matchChildren(served, newer) {
  /** @type {Map<string, ChildNode[]>} */
  const unmatched = new Map();
  for (const child of [...served.childNodes].reverse()) {
    const key = identity(child);
    if (!unmatched.get(key)?.push(child)) unmatched.set(key, [child]);
  }
  return new Map([...newer.childNodes].map((child) => [child, unmatched.get(identity(child))?.pop()]));
}

/**
 * Returns whether a node holds the focus or a part of the selection, which it would lose by moving.
 * @param {Node} shown
 */
function isInUse(shown) {
  const selection = getSelection();
  return [document.activeElement, selection?.anchorNode, selection?.focusNode].some((node) => node && shown.contains(node));
}

/**
 * @param {Element} served
 * @param {Element} newer
 * @param {Element} shown
 */
function patchChildren(served, newer, shown) {
  const matches = matchChildren(served, newer);
  const kept = new Set(matches.values());
  for (const child of [...served.childNodes].filter((child) => !kept.has(child))) {
    shownFor.get(child)?.remove();
    child.remove();
  }
  // A child that a script has taken off the page stays off it.
  const placed = [...served.childNodes].flatMap((child) => shownFor.get(child) ?? []).filter((node) => node.parentNode === shown);
  const waiting = new Set(placed);
  let next = 0;
  for (const [child, match] of matches) {
    if (match) patchNode(match, child);
    else pair(child, document.importNode(child, true));
    served.append(match ?? child);
    const node = shownFor.get(match ?? child);
    if (!node || (match && !waiting.has(node))) continue;
    while (next < placed.length && !waiting.has(placed[next])) next++;
    if (match && (node === placed[next] || (node instanceof Element && (placed[next] instanceof Text || isInUse(node))))) {
      // The node stays, and those that it overtakes are moved when their turn comes.
      next = placed.indexOf(node, next) + 1 || next;
      if (placed[next - 1] !== node) shown.insertBefore(node, placed[next] ?? null);
    } else {
      shown.insertBefore(node, placed[next] ?? null);
    }
    waiting.delete(node);
  }
}

/**
 * Makes `served` equal to `newer`, and makes the same changes to the page.
 * @param {Node} served
 * @param {Node} newer
 */
function patchNode(served, newer) {
  const shown = shownFor.get(served);
  if (served.isEqualNode(newer)) return;
  if (served instanceof CharacterData && newer instanceof CharacterData && shown instanceof CharacterData) {
    served.data = newer.data;
    patchText(shown, newer.data);
  } else if (served instanceof Element && newer instanceof Element && shown instanceof Element) {
    patchAttributes(served, newer, shown);
    patchChildren(served, newer, shown);
  }
}

/**
 * Returns a function that updates `shown` from a newer copy, which it consumes. Call this before any
 * script has changed `shown`.
 * @param {Element} shown
 * @returns {(newer: Element) => void}
 */
export function patcher(shown) {
  const served = document.implementation.createHTMLDocument().importNode(shown, true);
  pair(served, shown);
  return (newer) => patchNode(served, newer);
}
