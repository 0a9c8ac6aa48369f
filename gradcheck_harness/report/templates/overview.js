// The causes, the filters, the heat map and the list of cases.
const COUNTS = ["chunks", "microbatches", "layers"];
const MOST_CASES = 200, MOST_CELLS = 600, MOST_OPTIONS = 200, MOST_CAUSES = 4;
const FILTERS = ["status", "cause", ...axes.filter((name) => !COUNTS.includes(name))];
const value = (item, axis) => axis === "status" || axis === "cause" ? item[axis] : item.values[axes.indexOf(axis)];
const cellOf = (item) => COUNTS.map((axis) => value(item, axis)).join(" ");
const cellName = (key) => key.split(" ").map((count, index) => `${COUNTS[index]} ${count}`).join(", ");
const distinct = (items, axis) => [...new Set(items.map((item) => value(item, axis)))]
  .sort(new Intl.Collator("en", { numeric: true }).compare);
const narrow = (changes, isTyping) => go({ ...changes, case: null, all_cases: null }, isTyping);
const textOf = ({ id, expected, cause, answer }) => [id, expected, cause, ...Object.values(answer).flat(2)].join(" ").toLowerCase();

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) groups.get(keyOf(item))?.push(item) ?? groups.set(keyOf(item), [item]);
  return groups;
}

const causes = [...grouped(cases.filter((item) => trouble.includes(item.status)), (item) => `${item.status} ${item.cause}`).values()];

function drawCauses() {
  const [shown, more] = capped("causes", causes, MOST_CAUSES, "causes");
  byId("causes").replaceChildren(...shown.map(([first, ...others]) => {
    const href = address({ status: first.status, cause: first.cause, case: first.id }, new URLSearchParams());
    const title = `${others.length + 1} ${first.status}${first.cause && `: ${first.cause}`}`;
    return make("li", {}, make("a", { href, "data-key": title }, title), " ", prose(first.answer.what));
  }), ...more.map((toggle) => make("li", {}, toggle)));
}

function buildFilters() {
  for (const axis of FILTERS) {
    const options = distinct(cases, axis);
    if (options.length < 2) continue;
    const control = options.length > MOST_OPTIONS
      ? make("input", { name: axis, size: 8, onchange: ({ target }) => narrow({ [axis]: target.value.trim() || null }) })
      : make("select", { name: axis, onchange: ({ target }) => narrow({ [axis]: target.selectedIndex ? target.value : null }) },
        make("option", {}, "all"), options.map((text) => make("option", { value: text }, text || "none")));
    byId("filters").append(make("label", {}, axis, control));
  }
  const oninput = ({ target }) => narrow({ q: target.value || null }, true);
  byId("filters").append(make("label", {}, "id or answer contains", make("input", { type: "search", name: "q", oninput })));
  byId("filters").onsubmit = (event) => event.preventDefault();
}

function syncFilters() {
  for (const control of byId("filters").elements) {
    const wanted = view().get(control.name);
    if (control.options) control.selectedIndex = Math.max(0, [...control.options].findIndex((option, index) => index && option.value === wanted));
    else if (control.value !== (wanted ?? "")) control.value = wanted ?? "";
  }
}

function heatCell(key, items) {
  if (!items) return make("td", {});
  const worst = items[0].status, count = items.filter((item) => item.status === worst).length, pressed = view().get("cell") === key;
  const text = label(worst) + (items.length > 1 ? ` ${count}/${items.length}` : "");
  return make("td", {}, button(`cell ${key}`, text, () => narrow({ cell: pressed ? null : key }), { class: worst, "aria-pressed": pressed }));
}

function drawHeatmap(allCells) {
  const [shown, more] = capped("cells", [...allCells].filter(([, [first]]) => !first.script), MOST_CELLS, "cells");
  const cells = new Map(shown), leaders = shown.map(([, [first]]) => first);
  byId("heatmap").replaceChildren(...distinct(leaders, "chunks").map((chunks) => {
    const block = leaders.filter((item) => value(item, "chunks") === chunks), layers = distinct(block, "layers");
    const rows = distinct(block, "microbatches").map((microbatches) => make("tr", {},
      rowHead(`microbatches ${microbatches}`),
      layers.map((count) => `${chunks} ${microbatches} ${count}`).map((key) => heatCell(key, cells.get(key)))));
    return make("table", {}, make("caption", {}, `chunks ${chunks}`),
      headRow(["", ...layers.map((count) => `layers ${count}`)]), make("tbody", {}, rows));
  }), ...more);
}

function drawList(items) {
  const wanted = view().get("case"), selected = wanted === null ? items[0] : cases.find((item) => item.id === wanted);
  const [shown, more] = capped("cases", items, MOST_CASES, "cases");
  byId("count").textContent = `${items.length} of ${cases.length} cases`;
  byId("chosen").replaceChildren(...[...view()].filter(([name]) => ["cell", "q", ...FILTERS].includes(name)).map(([name, wanted]) =>
    button(`clear ${name}`, `${name === "cell" ? cellName(wanted) : `${name}: ${wanted}`} ✕`, () => narrow({ [name]: null }), { class: "more", "aria-label": `Clear the filter ${name}: ${wanted}` })));
  const scrolled = byId("cases").scrollTop, base = address({ case: null });
  byId("cases").replaceChildren(...shown.map((item) => make("li", {},
    make("a", { href: address({ case: item.id }, new URLSearchParams(base.slice(1))), "data-key": item.id, "aria-current": item === selected },
      make("span", { class: `badge ${item.status}` }, label(item.status)), item.script || item.id))));
  byId("cases").scrollTop = scrolled;
  byId("more").replaceChildren(...more);
  drawDetail(selected);
}

function draw() {
  const focused = document.activeElement, now = view(), search = (now.get("q") ?? "").trim().toLowerCase();
  const filters = FILTERS.filter((axis) => now.has(axis));
  const filtered = cases.filter((item) => filters.every((axis) => value(item, axis) === now.get(axis)));
  // A cell that a filter hides is let go. One that a search hides is kept, since that may be a typing error.
  if (now.has("cell") && !filtered.some((item) => cellOf(item) === now.get("cell"))) {
    history.replaceState(null, "", address({ cell: null }));
    return draw();
  }
  const items = search ? filtered.filter((item) => textOf(item).includes(search)) : filtered, cells = grouped(items, cellOf);
  syncFilters();
  drawCauses();
  drawHeatmap(cells);
  drawList(now.has("cell") ? cells.get(now.get("cell")) ?? [] : items);
  restoreFocus(focused, byId("cases").querySelector("a"));
}

function showDetail() {
  byId("detail").focus({ preventScroll: true });
  const { top } = byId("detail").getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) byId("detail").scrollIntoView();
}

function follow() {
  draw();
  if (view().has("case")) showDetail();
}

addEventListener("hashchange", follow);
byId("skip").onclick = showDetail;
buildFilters();
follow();
