// Decodes the embedded results, and defines the helpers that the other scripts share.
// The state of the view, such as the filters and the selected case, is kept in the URL's fragment.
const { constants, cases: rawCases, shared } = JSON.parse(document.getElementById("data").textContent);
const { axes, worstFirst, trouble, command, folder } = constants;
const MARKS = { pass: "✓", fail: "✗", xpass: "✗", error: "!", unstable: "~", xfail: "✓", skipped: "–" };

const cases = rawCases.slice(0, -1).map(([id, status, values, rows, ...references]) => {
  const [answer, cause, expected, traceback, script, rerun, order, tensors, steps, replays, modules, losses] = references.map((index) => shared[index]);
  return { id, status, values: values.map((setting) => String(setting ?? "")), rows, answer, cause, expected, traceback, script, rerun, order, tensors, steps, replays, modules, losses };
}).sort((a, b) => worstFirst.indexOf(a.status) - worstFirst.indexOf(b.status));

const byId = (id) => document.getElementById(id);
const label = (status) => `${MARKS[status]} ${trouble.includes(status) ? status.toUpperCase() : status}`;
const view = () => new URLSearchParams(location.hash.slice(1));

// Returns the URL fragment of this view with some changes. A null value removes that parameter.
function address(changes, base = view()) {
  for (const [name, setting] of Object.entries(changes)) {
    if (setting === null) base.delete(name); else base.set(name, setting);
  }
  return `#${base}`;
}

// Successive edits of the search box share one entry of the browser's history.
function go(changes, isTyping = false) {
  history[isTyping && history.state?.isTyping ? "replaceState" : "pushState"]({ isTyping }, "", address(changes));
  draw();
}

// Gives the focus back to the control that had it before a redraw replaced that control.
function restoreFocus(focused, fallback) {
  if (focused.isConnected) return;
  const again = [...document.querySelectorAll("[data-key]")].find((node) => node.dataset.key === focused.dataset.key);
  (again ?? fallback ?? byId("detail")).focus({ preventScroll: true });
}

// Creates an element. Strings become text nodes, so text from a result is never parsed as markup.
function make(tag, attributes, ...children) {
  const drawn = ["svg", "line", "polyline", "circle", "text", "title"].includes(tag);
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, setting] of Object.entries(attributes)) {
    if (typeof setting === "function") node[name] = setting; else node.setAttribute(name, setting);
  }
  for (const child of children.flat()) node.append(child);
  return node;
}

// Returns a text's parts, with whatever stands between backticks as code.
const prose = (text) => text.split(/`([^`]+)`/).map((part, index) => index % 2 ? make("code", {}, part) : part);
for (const node of document.querySelectorAll(".prose")) node.replaceChildren(...prose(node.textContent));

function number(size) {
  if (size >= 1e9 || size < 0.001) return size.toExponential(1);
  return size >= 100 ? Math.round(size).toLocaleString("en") : String(Number(size.toPrecision(2)));
}

const heading = (text, note) => make("h3", {}, `${text} `, make("span", { class: "quiet" }, note));
const isWrong = (error) => typeof error === "string" || error > 0;

// `key` identifies a control across redraws, so that the focus can be restored to it.
const button = (key, text, onclick, attributes = {}) => make("button", { type: "button", "data-key": key, onclick, ...attributes }, text);
const rowHead = (text) => make("th", { scope: "row" }, text);
const headRow = (texts) => make("thead", {}, make("tr", {}, texts.map((text) => make("th", {}, text))));
const scrolling = (name, content) => make("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": name }, content);

// Returns the items to show, and a button that says how many are hidden and shows them.
function capped(name, items, most, noun) {
  const all = view().has(`all_${name}`), hidden = items.length - most;
  if (hidden <= 0) return [items, []];
  const text = all ? `Hide ${hidden} ${noun}` : `Show ${hidden} more ${noun}`;
  const toggle = button(`all ${name}`, text, () => go({ [`all_${name}`]: all ? null : 1 }), { class: "more" });
  return [all ? items : items.slice(0, most), [toggle]];
}
