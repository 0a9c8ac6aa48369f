// The plots of one case: its largest error and its loss, against the step.
const STEPS_FOR_A_PLOT = 4, [LEFT, RIGHT, TOP, BOTTOM] = [90, 620, 34, 140];

// Returns the points to plot. Steps long before the first wrong one would squeeze its growth.
function nearOnset(points, onset) {
  const lead = Math.max(3, Math.ceil((points.at(-1).step - onset) / 3));
  return onset === undefined ? points : points.filter((point) => point.step >= onset - lead);
}

// Returns the position of a step, and the marks of the first step, the last step and the onset.
function stepAxis(points, onset) {
  const [first, last] = [points[0].step, points.at(-1).step];
  const x = (step) => LEFT + (RIGHT - LEFT) * (step - first) / (last - first || 1);
  const marks = [...new Set([first, last])].map((step) => make("text", { x: x(step), y: 188, "text-anchor": "middle" }, `step ${step}`));
  if (onset === undefined || onset < first || onset > last) return [x, marks];
  const anchor = x(onset) > (LEFT + RIGHT) / 2 ? "end" : "start";
  return [x, [...marks,
    make("line", { class: "onset", x1: x(onset), x2: x(onset), y1: -14, y2: 172 }),
    make("text", { class: "onset", x: x(onset) + (anchor === "end" ? -6 : 6), y: -4, "text-anchor": anchor }, `first wrong at step ${onset}`)]];
}

const level = (at, text) => [make("line", { x1: LEFT, x2: RIGHT, y1: at, y2: at }), make("text", { x: LEFT - 8, y: at + 4, "text-anchor": "end" }, text)];
const chart = (id, description, ...parts) => make("svg", { id, class: "plot", viewBox: "0 -22 660 217", role: "img", "aria-label": description }, ...parts);
const onsetOf = (item) => item.steps.find((_, column) => item.rows.some((row) => isWrong(row[2][column])));

function errorPlot(item) {
  const compared = item.tensors.reduce((most, [, , last]) => Math.max(most, last), 0), onset = onsetOf(item);
  if (compared < STEPS_FOR_A_PLOT || !item.rows.length) return [];
  const points = nearOnset(item.steps.map((step, column) => {
    const errors = item.rows.map((row) => row[2][column]);
    const size = errors.reduce((most, error) => Math.max(most, Math.abs(error) || 0), 0);
    // "differs" stands for an error that was not measured, which matters only if none was.
    return { step, size, word: errors.find((error) => typeof error === "string" && (error !== "differs" || !size)) };
  }), onset);
  const powers = points.filter((point) => point.size).map((point) => Math.log10(point.size));
  const low = Math.floor(Math.min(...powers, -1)), high = Math.ceil(Math.max(...powers, low + 1));
  const [x, marks] = stepAxis(points, onset), zero = 165;
  const height = (power) => BOTTOM - (BOTTOM - TOP) * (power - low) / (high - low);
  const y = (point) => point.word ? 12 : point.size ? height(Math.log10(point.size)) : zero;
  const said = (point) => `step ${point.step}: ${point.word ?? (point.size ? number(point.size) : "equal")}`;
  const first = points.find((point) => point.word || point.size) ?? points[0];
  const earlier = points[0].step > 1 && onset !== undefined ? `; nothing is wrong before step ${onset}` : "";
  return [heading("Largest error by step", `all ${compared} steps were compared${earlier}; each dot is a step whose error was measured`),
    chart("plot", `Largest relative error against step. First at ${said(first)}; last at ${said(points.at(-1))}`,
      level(zero, "equal"), level(height(low), `1e${low}`), level(height(high), `1e${high}`), level(12, "no number"), marks,
      make("polyline", { points: points.map((point) => `${x(point.step)},${y(point)}`).join(" ") }),
      points.map((point) => make("circle", { cx: x(point.step), cy: y(point), r: 3 }, make("title", {}, said(point)))))];
}

function lossPlot(item) {
  const onset = onsetOf(item), all = item.losses.map(([step, eager, graphed]) => ({ step, eager, graphed }));
  const points = all.length ? nearOnset(all, onset) : [];
  const values = points.flatMap((point) => [point.eager, point.graphed]).filter((loss) => loss !== null);
  if (points.length < 2 || !values.length) return [];
  const low = Math.min(...values), high = Math.max(...values), [x, marks] = stepAxis(points, onset);
  const y = (loss) => 165 - (165 - TOP) * (loss - low) / (high - low || 1);
  const shown = (loss) => loss === null ? "not finite" : String(Number(loss.toPrecision(4)));
  const curve = (run, name) => {
    const finite = points.filter((point) => point[run] !== null);
    return [make("polyline", { class: run, points: finite.map((point) => `${x(point.step)},${y(point[run])}`).join(" ") }),
      ...finite.map((point) => make("circle", { class: run, cx: x(point.step), cy: y(point[run]), r: 3 }, make("title", {}, `step ${point.step}, ${name}: ${shown(point[run])}`)))];
  };
  const last = points.at(-1);
  return [heading("Loss", "solid: without graphs; dashed: with graphs"),
    chart("loss", `Loss against step. At step ${last.step} it is ${shown(last.graphed)} with graphs and ${shown(last.eager)} without`,
      level(y(low), shown(low)), level(y(high), shown(high)), marks, curve("eager", "without graphs"), curve("graphed", "with graphs"))];
}
