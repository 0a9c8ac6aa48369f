// The detail panel for one case: its answer, its modules, its errors by tensor and step, and its schedule.
const MOST_PASSES = 200, MOST_TENSORS = 40, MOST_STEPS = 12, MOST_MODULES = 12, LONGEST_COMMAND = 400;

function answerOf({ answer, cause }) {
  const paragraph = (text, attributes = {}) => text ? [make("p", attributes, prose(text))] : [];
  const quoted = ([title, text]) => make("figure", { class: "source" }, make("figcaption", {}, title), text ? make("pre", {}, text) : []);
  return [
    ...paragraph(answer.what || "Every tensor is exactly equal at every step.", { class: cause ? "lead" : "" }),
    ...paragraph(answer.label && `Cause: ${cause}`, { id: "cause" }),
    ...paragraph(answer.where, { id: "where" }),
    ...answer.lines.map(quoted),
    ...answer.why.flatMap((text) => paragraph(text)),
    ...(answer.fix ? [make("p", { id: "fix" }, make("strong", {}, "Fix: "), prose(answer.fix))] : []),
    ...paragraph(answer.notes, { id: "notes" })];
}

function moduleList(modules) {
  const origin = Math.max(0, modules.findIndex((row) => row.slice(2).includes("origin")));
  const [shown, more] = nearest("modules", modules, origin - MOST_MODULES / 2, MOST_MODULES);
  const rows = shown.map((index) => modules[index]).map(([name, kind, ...passes]) => make("tr", {},
    rowHead([name, make("span", { class: "quiet" }, kind === name ? "" : ` ${kind}`)]), passes.map((state) => make("td", { class: state ?? "" }, state ?? ""))));
  return [heading("Modules", "in the order in which the step calls them"),
    make("table", { id: "modules", class: "errors" }, headRow(["", "forward", "backward"]), make("tbody", {}, rows)), ...more];
}

// Returns the indices to show, which begin at `first` if not all fit, and a button that shows the rest.
function nearest(name, items, first, most) {
  const all = items.map((_, index) => index), start = Math.max(0, Math.min(first, items.length - most));
  const [chosen, more] = capped(name, [...all.slice(start), ...all.slice(0, start)], most, name);
  return [[...chosen].sort((a, b) => a - b), more];
}

function errorCell(error) {
  if (typeof error === "string") return make("td", { class: "broken" }, error);
  if (error <= 0) return make("td", { class: "equal" }, error ? `≈ ${number(-error)}` : "=");
  return make("td", { class: error >= 0.005 ? "large" : "small" }, number(error));
}

function errorMap(item) {
  const differing = item.rows.map(([index, why, errors]) => ({ index, why: shared[why], errors }));
  const listed = new Set(differing.map((row) => row.index));
  const equal = item.tensors.flatMap(([, kind], index) => kind === "param_grad" && !listed.has(index) ? [{ index, why: "", errors: [] }] : []);
  const causes = differing.filter((row) => !row.why.startsWith("knock-on"));
  const rest = [...differing.filter((row) => row.why.startsWith("knock-on")), ...equal];
  const most = Math.min(MOST_TENSORS, causes.length || MOST_TENSORS);
  const [rows, moreRows] = capped("tensors", [...causes, ...rest], most, "tensors");

  // If not all steps fit, the table starts just before the first wrong step.
  const [columns, moreSteps] = nearest("steps", item.steps, (differing[0]?.errors.findIndex(isWrong) ?? 0) - 1, MOST_STEPS);

  const body = rows.map(({ index, why, errors }) => make("tr", {}, rowHead([item.tensors[index][0], make("span", { class: "why" }, why === "unexplained" ? "" : why)]),
    columns.map((column) => item.steps[column] <= item.tensors[index][2] && item.steps[column] >= item.tensors[index][3] ? errorCell(errors[column] ?? 0) : make("td", {}))));
  const table = make("table", { id: "errors", class: "errors" }, headRow(["", ...columns.map((column) => `step ${item.steps[column]}`)]), make("tbody", {}, body));
  return [heading("Relative error", "The tensors that go wrong first are at the top. The sign = means exactly equal."),
    scrolling("Relative errors", table), ...moreRows, ...moreSteps];
}

function timeline(order) {
  const seen = new Map();
  const [entries, more] = capped("passes", order, MOST_PASSES, "passes");
  const passes = entries.map((entry) => {
    seen.set(entry, (seen.get(entry) || 0) + 1);
    const kind = entry > 0 ? "forward" : Number.isInteger(entry) ? "backward" : "wgrad";
    return { chunk: Math.abs(Math.trunc(entry)), kind, text: kind[0].toUpperCase() + seen.get(entry) };
  });
  const rows = [...new Set(passes.map((pass) => pass.chunk))].map((chunk) => make("tr", {}, rowHead(`chunk ${chunk}`),
    passes.map((pass) => pass.chunk === chunk ? make("td", { class: pass.kind }, pass.text) : make("td", {}))));
  return [heading("Schedule", "F forward, B backward, W weight gradient; the number is the microbatch"),
    scrolling("Schedule", make("table", { class: "timeline" }, rows)), ...more];
}

function replayCounts(replays) {
  const counts = Object.entries(replays), total = counts.reduce((sum, [, count]) => sum + count, 0);
  return make("details", { id: "replays" }, make("summary", {}, `${total} graph replays`),
    make("ul", {}, counts.map(([part, count]) => make("li", {}, `${part}: ${count}`))));
}

function commandBox(item) {
  const text = make("pre", { id: "command" }, item.rerun || command + item.id);
  const copy = button("copy", "Copy the command", async () => {
    const copied = await navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
    copy.textContent = copied ? "Copied" : "Selected: press Ctrl+C";
    if (copied) return;
    text.closest("details")?.setAttribute("open", "");
    getSelection().selectAllChildren(text);
  }, { class: "more", "aria-live": "polite" });
  const isLong = text.textContent.length > LONGEST_COMMAND;
  return [heading("Run it again", folder && `in ${folder}`), copy, isLong ? make("details", {}, make("summary", {}, "Show the command"), text) : text];
}

function drawDetail(item) {
  if (!item) return byId("detail").replaceChildren(make("p", {}, view().has("case") ? "This report has no such case." : "No case matches."));
  byId("detail").replaceChildren(
    make("h2", {}, `${label(item.status)} ${item.script || item.id}`),
    ...answerOf(item),
    ...(item.expected ? [make("p", { id: "expected" }, prose(`The config expects a failure: ${item.expected}`))] : []),
    ...(item.script && !item.rerun ? [] : commandBox(item)),
    ...(item.modules.length ? moduleList(item.modules) : []),
    ...(item.tensors.length ? [...lossPlot(item), ...errorPlot(item), ...errorMap(item)] : []),
    ...(item.order.length ? timeline(item.order) : []),
    ...(item.replays ? [replayCounts(item.replays)] : []),
    ...(item.traceback ? [heading(item.script ? "Last output" : "Traceback", ""), make("pre", {}, item.traceback)] : []));
}
