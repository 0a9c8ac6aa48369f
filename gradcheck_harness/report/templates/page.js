// Decodes the embedded results, and defines the helpers that the other scripts share.
// The state of the view, such as the filters and the selected case, is kept in the URL's fragment.
const { constants, cases: rawCases, shared } = JSON.parse(document.getElementById("data").textContent);
const { axes, worstFirst, trouble, command } = constants;
const MARKS = { pass: "✓", fail: "✗", xpass: "✗", error: "!", unstable: "~", xfail: "✓", skipped: "–" };

const cases = rawCases.slice(0, -1).map(([id, status, values, rows, ...references]) => {
  const [reason, cause, expected, traceback, script, rerun, order, tensors, steps, replays] = references.map((index) => shared[index]);
  return { id, status, values: values.map((setting) => String(setting ?? "")), rows, reason, cause, expected, traceback, script, rerun, order, tensors, steps, replays };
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

function go(changes, replace = false) {
  history[replace ? "replaceState" : "pushState"](null, "", address(changes));
  draw();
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
