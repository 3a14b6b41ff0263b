// DOM and formatting helpers. Strings reach the page only as text nodes or attribute values, never as markup.

/** @typedef {Node | string | false | null | undefined} Child */

const SVG_TAGS = ["svg", "path"];

/** Controls, and the marks that reorder the text around them. */
const INVISIBLE = /[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu;

/** @param {Node | string} child */
function toNode(child) {
  if (typeof child !== "string") return child;
  return new Text(child.replace(INVISIBLE, (it) => (/\s/.test(it) ? " " : `\\u{${it.charCodeAt(0).toString(16)}}`)));
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** `el("td.number", ...children)` @type {(name: string, ...children: (Child | Child[])[]) => Element} */
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...compact(classes));
  node.append(...compact(children.flat()).map(toNode));
  return node;
}

/** @type {(node: Element, attributes: Record<string, string>) => Element} */
export function set(node, attributes) {
  for (const [key, value] of Object.entries(attributes)) {
    if (node.getAttribute(key) !== value) node.setAttribute(key, value);
  }
  return node;
}

/** Tells `show` which element this is, wherever it moves. @type {(key: string, node: Element) => Element} */
export const keyed = (key, node) => set(node, { "data-key": key });

/** @param {Node} node */
const identity = (node) => `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;

/**
 * Changes only what differs, so that the focus, a selection and a scrolled table survive each update.
 * @type {(parent: Element, children: Child[]) => void}
 */
export function show(parent, children) {
  const unused = [...parent.childNodes];
  const nodes = compact(children).map((child) => {
    const fresh = toNode(child);
    const index = unused.findIndex((node) => identity(node) === identity(fresh));
    return index < 0 ? fresh : update(unused.splice(index, 1)[0], fresh);
  });
  for (const node of unused) node.remove();
  for (const [index, node] of nodes.entries()) {
    // Moving a node drops its selection, so the nodes before it move instead.
    while (parent.childNodes[index] !== node && node.parentNode === parent && isInUse(node)) {
      parent.childNodes[index].remove();
    }
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  }
}

/** @param {Node} node */
const isInUse = (node) => node.contains(document.activeElement) || node.contains(getSelection()?.anchorNode ?? null);

/** @type {(node: Node, fresh: Node) => Node} */
function update(node, fresh) {
  if (node instanceof Element && fresh instanceof Element) {
    for (const key of node.getAttributeNames()) {
      if (!fresh.hasAttribute(key)) node.removeAttribute(key);
    }
    for (const { name, value } of fresh.attributes) set(node, { [name]: value });
    show(node, [...fresh.childNodes]);
  } else if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
  return node;
}

/** @type {number | undefined} */
let announcement;

/** Shows the outcome of an act for a while, and has a screen reader say it. @param {string} text */
export function announce(text) {
  show(byId("outcome"), [text]);
  clearTimeout(announcement);
  announcement = setTimeout(() => show(byId("outcome"), []), 10_000);
}

/** Drops the falsy items. @type {<T>(items: (T | "" | false | null | undefined)[]) => T[]} */
export const compact = (items) => items.flatMap((item) => (item ? [item] : []));

/** @type {<K extends string>(items: Record<NoInfer<K>, number>[], key: K) => number} */
export const sum = (items, key) => items.reduce((total, item) => total + item[key], 0);

/** @param {number} value */
export const number = (value) => value.toLocaleString("en");

/** @param {number} bytes */
export const mebibytes = (bytes) => `${number(Math.round((10 * bytes) / 2 ** 20) / 10)} MiB`;

/** @type {(value: number, noun: string) => string} */
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {string[]} items */
export const list = (items) => new Intl.ListFormat("en-GB").format(items);

/** @param {number} milliseconds */
export function duration(milliseconds) {
  const seconds = Math.max(0, Math.floor(milliseconds / 1000));
  const [minutes, hours] = [Math.floor(seconds / 60), Math.floor(seconds / 3600)];
  if (seconds < 60) return `${seconds}\u00a0s`;
  if (minutes < 60) return `${minutes}\u00a0min ${seconds % 60}\u00a0s`;
  if (hours < 24) return `${hours}\u00a0h ${minutes % 60}\u00a0min`;
  return `${Math.floor(hours / 24)}\u00a0d ${hours % 24}\u00a0h`;
}

/** In the browser's time zone, with the date unless it is today. @param {string | number} time */
export function clock(time) {
  const date = new Date(time);
  const day = date.toLocaleDateString(undefined, { month: "short", day: "numeric" });
  const isToday = date.toDateString() === new Date().toDateString();
  return `${isToday ? "" : `${day} `}${date.toLocaleTimeString("en-GB")}`;
}

/** Uses riprap's clock, because the browser's may be wrong. @type {(status: Status, time: string) => number} */
export const age = (status, time) => Date.parse(status.now) - Date.parse(time);
