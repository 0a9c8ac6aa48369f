// The detail panel for one case: its reason, its errors by tensor and step, and its schedule.
const MOST_PASSES = 200, MOST_TENSORS = 40, MOST_STEPS = 12, STEPS_FOR_A_PLOT = 8;
const heading = (text, note) => make("h3", {}, `${text} `, make("span", { class: "quiet" }, note));
const isWrong = (error) => typeof error === "string" || error > 0;

function number(size) {
  if (size >= 1e9 || size < 0.001) return size.toExponential(1);
  return size >= 100 ? Math.round(size).toLocaleString("en") : String(Number(size.toPrecision(2)));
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
  const start = Math.max(0, Math.min((differing[0]?.errors.findIndex(isWrong) ?? 0) - 1, item.steps.length - MOST_STEPS));
  const all = item.steps.map((_, column) => column);
  const [chosen, moreSteps] = capped("steps", [...all.slice(start), ...all.slice(0, start)], MOST_STEPS, "steps");
  const columns = [...chosen].sort((a, b) => a - b);

  const body = rows.map(({ index, why, errors }) => make("tr", {}, rowHead(item.tensors[index][0]),
    columns.map((column) => item.steps[column] <= item.tensors[index][2] && item.steps[column] >= item.tensors[index][3] ? errorCell(errors[column] ?? 0) : make("td", {})),
    make("td", { class: "why" }, why)));
  const table = make("table", { class: "errors" }, headRow(["", ...columns.map((column) => `step ${item.steps[column]}`), ""]), make("tbody", {}, body));
  return [heading("Relative error", "in the order of going wrong, with knock-on effects and equal gradients last; = is exactly equal"),
    scrolling("Relative errors", table), ...moreRows, ...moreSteps];
}

function errorPlot(item) {
  const last = item.steps.at(-1);
  if (last < STEPS_FOR_A_PLOT) return [];
  const points = item.steps.map((step, column) => {
    const errors = item.rows.map((row) => row[2][column]);
    return { step, word: errors.find((error) => typeof error === "string"), size: errors.reduce((most, error) => Math.max(most, Math.abs(error) || 0), 0) };
  });
  const powers = points.filter((point) => point.size).map((point) => Math.log10(point.size));
  const low = Math.floor(Math.min(...powers, -1)), high = Math.ceil(Math.max(...powers, low + 1));
  const [left, right, top, bottom, zero] = [90, 620, 34, 140, 165];
  const x = (step) => left + (right - left) * (step - 1) / (last - 1);
  const height = (power) => bottom - (bottom - top) * (power - low) / (high - low);
  const y = (point) => point.word ? 12 : point.size ? height(Math.log10(point.size)) : zero;
  const said = (point) => `step ${point.step}: ${point.word ?? (point.size ? number(point.size) : "equal")}`;
  const level = (at, text) => [make("line", { x1: left, x2: right, y1: at, y2: at }), make("text", { x: left - 8, y: at + 4, "text-anchor": "end" }, text)];
  const first = points.find((point) => point.word || point.size);
  const marked = [...new Set([1, last, ...(first && x(first.step) > left + 70 && x(first.step) < right - 70 ? [first.step] : [])])];
  const description = first ? `Largest relative error against step. First at ${said(first)}; last at ${said(points.at(-1))}` : `All ${last} steps are equal`;
  return [heading("Largest error by step", `all ${last} steps were compared; a dot is a step that the report lists`),
    make("svg", { id: "plot", viewBox: "0 0 660 195", role: "img", "aria-label": description },
      level(zero, "equal"), level(height(low), `1e${low}`), level(height(high), `1e${high}`), level(12, "NaN, None"),
      marked.map((step) => make("text", { x: x(step), y: 188, "text-anchor": "middle" }, `step ${step}`)),
      make("polyline", { points: points.map((point) => `${x(point.step)},${y(point)}`).join(" ") }),
      points.map((point) => make("circle", { cx: x(point.step), cy: y(point), r: 3 }, make("title", {}, said(point)))))];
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
    getSelection().selectAllChildren(text);
    copy.textContent = await navigator.clipboard?.writeText(text.textContent).then(() => "Copied", () => null) ?? "Selected: press Ctrl+C";
  }, { class: "more", "aria-live": "polite" });
  return [text, copy];
}

function drawDetail(item) {
  if (!item) return byId("detail").replaceChildren(make("p", {}, view().has("case") ? "This report has no such case." : "No case matches."));
  byId("detail").replaceChildren(
    make("h2", {}, `${label(item.status)} ${item.script || item.id}`),
    make("p", { class: item.cause ? "lead" : "" }, item.reason || "Every tensor is exactly equal at every step."),
    ...(item.expected ? [make("p", { id: "expected" }, `The config expects a failure: ${item.expected}`)] : []),
    ...(item.tensors.length ? [...errorPlot(item), ...errorMap(item)] : []),
    ...(item.order.length ? timeline(item.order) : []),
    ...(item.script && !item.rerun ? [] : [heading("Run it again", ""), ...commandBox(item)]),
    ...(item.replays ? [replayCounts(item.replays)] : []),
    ...(item.traceback ? [heading(item.script ? "Last output" : "Traceback", ""), make("pre", {}, item.traceback)] : []));
}
