// A script's loss, gradient norm and learning rate by step, on both sides.

const MOST_MARKED_STEPS = 40;
const SAME_FACTOR = 1e-3; // within which a ratio counts as one factor in every step

function curveChart({ name, tested, oracle }, world) {
  const read = (values) => values.map((value) => (value === null ? null : toNumber(value)));
  const sides = [
    { style: "oracle", words: "oracle", radius: 5, values: read(oracle) },
    { style: "tested", words: world > 1 ? `${world} ranks` : "tested", radius: 2.5, values: read(tested) },
  ];
  const values = sides.flatMap((side) => side.values).filter((value) => value !== null);
  if (!values.length) return null;
  const [left, top, bottom] = [58, 8, 110];
  const steps = Math.max(tested.length, oracle.length);
  const { ticks, place } = withRoomForInfinity(values, linearScale);
  const x = (index) => left + ((index + 0.5) / steps) * (CHART_WIDTH - left);
  const y = (value) => bottom - place(value) * (bottom - top);
  const yAxis = ticks.map((tick) => [
    line(left, y(tick), CHART_WIDTH, y(tick), Number.isFinite(tick) ? "grid" : "beyond"),
    label(left - 6, y(tick) + 4, Number.isFinite(tick) ? spellTick(tick) : "not finite", "end"),
  ]);
  const every = roundStep(steps / 8);
  const numbered = [...Array(steps).keys()].filter((index) => every <= 1 || (index + 1) % every === 0);
  const xAxis = numbered.map((index) => label(x(index), bottom + 17, String(index + 1), "middle"));
  const lines = sides.map(({ style, words, radius, values }, order) => {
    const points = [...values.entries()].filter(([, value]) => value !== null);
    if (!points.length) return null;
    const dot = (cx, cy, tip) => svg("circle", { cx, cy, r: radius }, svg("title", {}, tip));
    const joined = points.filter(([, value]) => Number.isFinite(value));
    const marked = points.filter(([, value]) => steps <= MOST_MARKED_STEPS || !Number.isFinite(value));
    const legendX = left + 5 + (1 - order) * 84;
    return svg(
      "g",
      { class: `series ${style}` },
      svg("polyline", { points: joined.map(([index, value]) => `${x(index)},${y(value)}`).join(" ") }),
      marked.map(([index, value]) => dot(x(index), y(value), `${words}, step ${index + 1}: ${number(value, 7)}`)),
      [dot(legendX, 143, words), label(legendX + 10, 147, words)],
    );
  });
  const caption = name.charAt(0).toUpperCase() + name.slice(1);
  const chart = figure(caption, 152, yAxis, xAxis, label(left - 6, bottom + 17, "step", "end"), lines);
  return remarked(chart, howFarApart(sides[1].values, sides[0].values));
}

// Two curves that lie on each other may still be far apart for their dtype.
function howFarApart(tested, oracle) {
  const pairs = tested.map((ours, index) => ({ ours, theirs: oracle[index], step: index + 1 }));
  const shared = pairs.filter(({ ours, theirs }) => ours !== null && (theirs ?? null) !== null);
  if (!shared.length) return "Only one side has values.";
  const broken = shared.find(({ ours, theirs }) => !Number.isFinite(ours - theirs));
  if (broken) return `Not finite in step ${broken.step}.`;
  if (shared.every(({ ours, theirs }) => ours === theirs)) return "Equal in every step.";
  const ratios = shared.filter(({ ours, theirs }) => ours || theirs).map(({ ours, theirs }) => ours / theirs);
  const [factor] = ratios;
  if (Math.abs(factor - 1) > 0.1 && ratios.every((ratio) => Math.abs(ratio / factor - 1) < SAME_FACTOR)) {
    return `${number(factor)} times the oracle's in every step.`;
  }
  const gap = ({ ours, theirs }) => Math.abs(ours - theirs);
  const widest = shared.reduce((a, b) => (gap(b) > gap(a) ? b : a));
  return `They differ by up to ${number(gap(widest))}, in step ${widest.step}.`;
}

// The least of 1, 2, 5, 10, 20... that is no smaller.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((digit) => digit * power).find((step) => step >= least);
}

// It spans a hundredth of the values at least, or their rounding would fill the chart.
function linearScale(values) {
  if (!values.length) return { ticks: [], place: () => 0 };
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const step = roundStep(Math.max(high - low, Math.abs(high) / 100) / 3 || 1);
  let [first, last] = [Math.floor(low / step + 1e-6), Math.ceil(high / step - 1e-6)];
  if (first >= last) [first, last] = [low ? first - 1 : first, first + 1];
  const ticks = Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
  return { ticks, place: (value) => (value / step - first) / (last - first) };
}

const spellTick = (tick) => number(tick, 5).replace(/\.?0+e/, "e");
