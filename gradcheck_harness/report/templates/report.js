"use strict";
const { constants, cases: rawCases, shared } = JSON.parse(document.getElementById("data").textContent);
const { axes, worstFirst, trouble, command } = constants;
const COUNTS = ["chunks", "microbatches", "layers"];
const PAGE = 200, MOST_CELLS = 2000, MOST_OPTIONS = 200, MOST_TENSORS = 600;
const MARKS = { pass: "✓", fail: "✗", xpass: "✗", error: "!", unstable: "~", xfail: "✓", skipped: "–" };

const cases = rawCases.slice(0, -1).map(([id, status, reason, values, order, tensors, steps, cells, whys, traceback]) => (
  { id, status, reason, values: values.map(String), order, tensors, steps, cells, whys, traceback, rank: worstFirst.indexOf(status) }
)).sort((a, b) => a.rank - b.rank);
const value = (item, axis) => axis === "status" ? item.status : item.values[axes.indexOf(axis)];
const cellOf = (item) => COUNTS.map((axis) => value(item, axis)).join(" ");
const distinct = (items, axis) => [...new Set(items.map((item) => value(item, axis)))]
  .sort(new Intl.Collator("en", { numeric: true }).compare);
const byId = (id) => document.getElementById(id);
const state = { filters: new Map(), search: "", cell: null, shown: PAGE, selected: null };

// Text only ever enters the page as text nodes, never as markup.
function make(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, setting] of Object.entries(attributes)) {
    if (typeof setting === "function") node[name] = setting; else node.setAttribute(name, setting);
  }
  for (const child of children.flat()) node.append(child);
  return node;
}
const label = (status) => `${MARKS[status]} ${trouble.includes(status) ? status.toUpperCase() : status}`;
const rowHead = (text) => make("th", { scope: "row" }, text);
const headRow = (texts) => make("thead", {}, make("tr", {}, texts.map((text) => make("th", {}, text))));

function change(changes) {
  Object.assign(state, { shown: PAGE, selected: null }, changes);
  draw();
}

function drawFilters() {
  for (const axis of ["status", ...axes.filter((name) => !COUNTS.includes(name))]) {
    const options = distinct(cases, axis);
    if (options.length < 2 || options.length > MOST_OPTIONS) continue;
    const onchange = ({ target }) => {
      if (target.selectedIndex) state.filters.set(axis, target.value); else state.filters.delete(axis);
      change({});
    };
    const items = options.map((text) => make("option", { value: text }, text || "none"));
    byId("filters").append(make("label", {}, axis, make("select", { name: axis, onchange }, make("option", {}, "all"), items)));
  }
  const oninput = ({ target }) => change({ search: target.value.trim() });
  byId("filters").append(make("label", {}, "id contains", make("input", { type: "search", oninput })));
  byId("filters").onsubmit = (event) => event.preventDefault();
}

function heatCell(key, items) {
  if (!items) return make("td", {});
  const worst = items[0].status, count = items.filter((item) => item.status === worst).length;
  const onclick = () => change({ cell: state.cell === key ? null : key });
  const text = label(worst) + (items.length > 1 ? ` ${count}/${items.length}` : "");
  return make("td", {}, make("button", { type: "button", class: worst, "aria-pressed": state.cell === key, onclick }, text));
}

function drawHeatmap(items) {
  const cells = new Map();
  for (const item of items) {
    const key = cellOf(item);
    if (cells.has(key)) cells.get(key).push(item); else if (cells.size < MOST_CELLS) cells.set(key, [item]);
  }
  const leaders = [...cells.values()].map(([first]) => first);
  byId("heatmap").replaceChildren(...distinct(leaders, "chunks").map((chunks) => {
    const block = leaders.filter((item) => value(item, "chunks") === chunks), layers = distinct(block, "layers");
    const rows = distinct(block, "microbatches").map((microbatches) => make("tr", {},
      rowHead(`microbatches ${microbatches}`),
      layers.map((count) => `${chunks} ${microbatches} ${count}`).map((key) => heatCell(key, cells.get(key)))));
    return make("table", {}, make("caption", {}, `chunks ${chunks}`),
      headRow(["", ...layers.map((count) => `layers ${count}`)]), make("tbody", {}, rows));
  }));
}

function timeline(order) {
  const seen = new Map();
  const passes = order.map((entry) => {
    seen.set(entry, (seen.get(entry) || 0) + 1);
    const kind = entry > 0 ? "forward" : Number.isInteger(entry) ? "backward" : "wgrad";
    return { chunk: Math.abs(Math.trunc(entry)), kind, text: kind[0].toUpperCase() + seen.get(entry) };
  });
  const rows = [...new Set(passes.map((pass) => pass.chunk))].map((chunk) => make("tr", {}, rowHead(`chunk ${chunk}`),
    passes.map((pass) => pass.chunk === chunk ? make("td", { class: pass.kind }, pass.text) : make("td", {}))));
  return [make("h3", {}, "Schedule ", make("span", { class: "quiet" }, "F forward, B backward, W weight gradient; the number is the microbatch")),
    make("div", { class: "scroll" }, make("table", { class: "timeline" }, rows))];
}

function errorCell(code) {
  const known = { ".": ["equal", "="], t: ["equal", "≈"], N: ["broken", "NaN"], M: ["broken", "missing"], 0: ["large", "~1"] };
  const [kind, text] = known[code] || [code <= "2" ? "large" : "small", `1e-${code}`];
  return make("td", { class: kind }, text);
}

function errorMap(item) {
  const tensors = shared[item.tensors], whys = new Map(item.whys);
  const listed = shared[item.steps], steps = listed.length;
  const codes = (index) => item.cells.slice(index * steps, (index + 1) * steps) || ".".repeat(steps);
  const firstWrong = (index) => (codes(index) + "x").search(/[^.t]/);
  const isParameter = (index) => tensors[index][1] === "param_grad";
  const shown = tensors.map((_, index) => index).filter((index) => isParameter(index) || firstWrong(index) < steps)
    .sort((a, b) => firstWrong(a) - firstWrong(b) || isParameter(b) - isParameter(a));
  const rows = shown.slice(0, MOST_TENSORS).map((index) => make("tr", {}, rowHead(tensors[index][0]),
    [...codes(index)].map((code, step) => listed[step] <= tensors[index][2] ? errorCell(code) : make("td", {})),
    make("td", { class: "why" }, whys.has(index) ? shared[whys.get(index)] : "")));
  const heads = ["", ...listed.map((step) => `step ${step}`), ""];
  return [make("h3", {}, "Relative error ", make("span", { class: "quiet" }, "each parameter's gradient, and any other tensor that differs; = is exactly equal")),
    make("div", { class: "scroll" }, make("table", { class: "errors" }, headRow(heads), make("tbody", {}, rows)))];
}

function drawDetail(item) {
  if (!item) return byId("detail").replaceChildren();
  const traceback = shared[item.traceback];
  byId("detail").replaceChildren(
    make("h2", {}, `${label(item.status)} ${item.id}`),
    make("p", {}, shared[item.reason] || "Every tensor is exactly equal at every step."),
    make("pre", {}, command.replace("CASE", () => item.id)),
    ...timeline(shared[item.order]),
    ...(shared[item.tensors].length ? errorMap(item) : []),
    ...(traceback ? [make("h3", {}, "Traceback"), make("pre", {}, traceback)] : []));
}

function drawList(items) {
  const selected = state.selected || items[0];
  byId("count").textContent = `${items.length} of ${cases.length} cases`;
  byId("cases").replaceChildren(...items.slice(0, state.shown).map((item) => {
    const onclick = ({ currentTarget }) => {
      byId("cases").querySelector('[aria-current="true"]')?.setAttribute("aria-current", false);
      currentTarget.setAttribute("aria-current", true);
      drawDetail(state.selected = item);
    };
    return make("li", {}, make("button", { type: "button", "aria-current": item === selected, onclick },
      make("span", { class: `badge ${item.status}` }, label(item.status)), item.id));
  }));
  byId("more").hidden = items.length <= state.shown;
  drawDetail(selected);
}

function draw() {
  const filters = [...state.filters];
  const items = cases.filter((item) => item.id.includes(state.search) && filters.every(([axis, wanted]) => value(item, axis) === wanted));
  drawHeatmap(items);
  drawList(state.cell ? items.filter((item) => cellOf(item) === state.cell) : items);
}

byId("more").onclick = () => change({ shown: state.shown + PAGE, selected: state.selected });
drawFilters();
draw();
