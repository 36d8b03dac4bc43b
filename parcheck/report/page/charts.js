// Charts of error as a share of its limit. Shapes and labels repeat what colours say.

const CHART_WIDTH = 330;
const MARKERS = [
  "m-3,0a3,3 0 1 0 6,0a3,3 0 1 0 -6,0",
  "m-2.5,-2.5h5v5h-5z",
  "m0,-3.5l3.2,6h-6.4z",
  "m0,-3.5l3.5,3.5l-3.5,3.5l-3.5,-3.5z",
  "m0,3.5l3.2,-6h-6.4z",
];

// A name has the same marker and colour in every chart. Kinds of tensor have hollow markers.
const DTYPES = ["fp32", "bf16", "fp16", "fp64"];
const KINDS = ["loss", "gradient", "update", "norm", "weight", "buffer", "input", "output", "replicas"];
const LETTER_WIDTH = 6.2;

function lookOf(name) {
  const index = Math.max(DTYPES.indexOf(name), KINDS.indexOf(name));
  if (index < 0) return { marker: MARKERS[4], style: "series series-4" };
  if (DTYPES.includes(name)) return { marker: MARKERS[index], style: `series series-${index}` };
  const colour = (index + 3 + Math.floor(index / MARKERS.length)) % MARKERS.length;
  return { marker: MARKERS[index % MARKERS.length], style: `series series-${colour} hollow` };
}

function figure(caption, height, ...parts) {
  const box = { viewBox: `0 0 ${CHART_WIDTH} ${height}`, role: "img", "aria-label": caption };
  return html("figure", {}, html("figcaption", {}, caption), svg("svg", box, parts));
}

const remarked = (chart, words) => fill(chart, {}, [words && html("p", {}, words)]);

const label = (x, y, words, anchor = "start") => svg("text", { x, y, "text-anchor": anchor }, words);
const line = (x1, y1, x2, y2, kind) => svg("line", { x1, y1, x2, y2, class: kind });

// Linear up to the limit, and logarithmic once anything is beyond it.
function finiteScale(shares) {
  if (shares.every((used) => used <= 1)) return { ticks: [0, 0.5, 1], place: (used) => used };
  const top = Math.ceil(Math.log10(largest(shares, 10)));
  const bottom = -Math.ceil(top / 4);
  const place = (used) => (Math.max(bottom, Math.log10(used)) - bottom) / (top - bottom);
  return { ticks: [1, 10 ** Math.ceil(top / 2), 10 ** top], place };
}

// What is not finite has no place on a scale, so it gets a line of its own above it.
function withRoomForInfinity(values, scaleOf) {
  const { ticks, place } = scaleOf(values.filter(Number.isFinite));
  if (values.every(Number.isFinite)) return { ticks, place };
  return { ticks: [...ticks, Infinity], place: (value) => (Number.isFinite(value) ? 0.72 * place(value) : 1) };
}

function shareAxis(shares, left, top, bottom) {
  const { ticks, place } = withRoomForInfinity(shares, finiteScale);
  const y = (used) => bottom - place(used) * (bottom - top);
  const parts = [...new Set(ticks)].map((tick) => [
    line(left, y(tick), CHART_WIDTH, y(tick), { 1: "limit", Infinity: "beyond" }[tick] ?? "grid"),
    label(left - 6, y(tick) + 4, tick === 1 ? "limit" : share(tick), "end"),
  ]);
  return { y, parts: [parts, line(left, bottom, CHART_WIDTH, bottom, "grid")] };
}

// series: [{name, note, points: [[x, share, note]]}]. The values of x are spaced evenly.
function lineChart(caption, xName, series) {
  const points = series.flatMap((one) => one.points);
  if (!points.length) return null;
  const [left, bottom] = [48, 110];
  const xs = [...new Set(points.map(([x]) => x))].sort((a, b) => a - b);
  const x = (value) => left + ((xs.indexOf(value) + 0.5) / xs.length) * (CHART_WIDTH - left);
  const { y, parts } = shareAxis(points.map(([, used]) => used), left, 8, bottom);
  const every = Math.ceil(xs.length / 10);
  let [legendX, legendY] = [left, 143];
  const lines = series.map(({ name, note, points }) => {
    const look = lookOf(name);
    const marker = (atX, atY, tip) =>
      svg("path", { d: `M${atX},${atY}${look.marker}` }, svg("title", {}, tip));
    const words = note ? `${name} (${note})` : name;
    const width = 12 + words.length * LETTER_WIDTH;
    if (legendX + width > CHART_WIDTH) [legendX, legendY] = [left, legendY + 15];
    const legend = [marker(legendX + 4, legendY, name), label(legendX + 12, legendY + 4, words)];
    legendX += width + 14;
    return svg(
      "g",
      { class: look.style },
      svg("polyline", { points: points.map(([at, used]) => `${x(at)},${y(used)}`).join(" ") }),
      points.map(([at, used, note]) => {
        const tip = `${name}, ${xName} ${at}: ${share(used)}${note ? `, ${note}` : ""}`;
        return marker(x(at), y(used), tip);
      }),
      legend,
    );
  });
  const ticks = xs.filter((_, index) => index % every === 0);
  const xAxis = ticks.map((value) => label(x(value), bottom + 17, String(value), "middle"));
  const xLabel = label(left - 6, bottom + 17, xName, "end");
  return figure(caption, legendY + 9, parts, xAxis, xLabel, lines);
}

function rankChart({ evidence: { by_rank: byRank }, used: overall, isExact }) {
  const shares = byRank.map((used) => (used === null ? null : toNumber(used)));
  const held = shares.filter((used) => used !== null);
  if (!held.length || isExact) return null;
  const [left, bottom] = [48, 150];
  const { y, parts } = shareAxis(held, left, 16, bottom);
  const pitch = (CHART_WIDTH - left) / shares.length;
  const width = Math.min(pitch * 0.7, 36);
  const bars = shares.map((used, rank) => {
    const middle = left + (rank + 0.5) * pitch;
    const name = rank % Math.ceil(shares.length / 16) === 0 && String(rank);
    const tick = name && label(middle, bottom + 17, name, "middle");
    if (used === null) return [tick, label(middle, bottom - 4, "–", "middle")];
    const box = { x: middle - width / 2, y: y(used), width, height: bottom - y(used) };
    const tip = svg("title", {}, `rank ${rank}: ${share(used)}`);
    const look = used <= 1 ? "under" : "over";
    const bar = svg("rect", { ...box, class: Number.isFinite(used) ? look : "infinite" }, tip);
    return [tick, bar, shares.length <= 8 && label(middle, y(used) - 4, share(used), "middle")];
  });
  const xLabel = label(left - 6, bottom + 17, "rank", "end");
  const chart = figure("RMS error per rank, as a share of the limit", 170, parts, bars, xLabel);
  const excuse = `A bar is of one rank's elements alone, so it can exceed the ${share(overall)} of the tensor.`;
  return remarked(chart, Number(largest(held).toPrecision(3)) > overall && excuse);
}
