// Every chart shows error as a share of its limit. Shapes and labels repeat what colours say.

const CHART_WIDTH = 330;
const MARKERS = [
  "m-3,0a3,3 0 1 0 6,0a3,3 0 1 0 -6,0",
  "m-2.5,-2.5h5v5h-5z",
  "m0,-3.5l3.2,6h-6.4z",
  "m0,-3.5l3.5,3.5l-3.5,3.5l-3.5,-3.5z",
  "m0,3.5l3.2,-6h-6.4z",
];

function figure(caption, height, ...parts) {
  const box = { viewBox: `0 0 ${CHART_WIDTH} ${height}`, role: "img", "aria-label": caption };
  return html("figure", {}, html("figcaption", {}, caption), svg("svg", box, parts));
}

const label = (x, y, words, anchor = "start") => svg("text", { x, y, "text-anchor": anchor }, words);
const line = (x1, y1, x2, y2, kind) => svg("line", { x1, y1, x2, y2, class: kind });

// Linear up to the limit; logarithmic once anything is beyond it. What is not finite goes on top.
function shareScale(shares) {
  if (shares.every((used) => used <= 1)) return { ticks: [0, 0.5, 1], place: (used) => used };
  const top = Math.ceil(Math.log10(largest(shares.filter(Number.isFinite), 10)));
  const bottom = -Math.ceil(top / 4);
  const place = (used) =>
    (Math.max(bottom, Math.min(top, Math.log10(severity(used)))) - bottom) / (top - bottom);
  return { ticks: [1, 10 ** Math.ceil(top / 2), 10 ** top], place };
}

function shareAxis(shares, left, top, bottom) {
  const { ticks, place } = shareScale(shares);
  const y = (used) => bottom - place(used) * (bottom - top);
  const parts = [...new Set(ticks)].map((tick) => [
    line(left, y(tick), CHART_WIDTH, y(tick), tick === 1 ? "limit" : "grid"),
    label(left - 6, y(tick) + 4, tick === 1 ? "limit" : share(tick), "end"),
  ]);
  return { y, parts: [parts, line(left, bottom, CHART_WIDTH, bottom, "grid")] };
}

// series: [{name, points: [[x, share, note]]}]. The values of x are spaced evenly.
function lineChart(caption, xName, series) {
  const points = series.flatMap((one) => one.points);
  if (!points.length) return null;
  const [left, bottom] = [48, 110];
  const xs = [...new Set(points.map(([x]) => x))].sort((a, b) => a - b);
  const x = (value) => left + ((xs.indexOf(value) + 0.5) / xs.length) * (CHART_WIDTH - left);
  const { y, parts } = shareAxis(points.map(([, used]) => used), left, 8, bottom);
  const every = Math.ceil(xs.length / 10);
  let legendX = left;
  const lines = series.map(({ name, points }, index) => {
    const marker = (atX, atY, tip) =>
      svg("path", { d: `M${atX},${atY}${MARKERS[index % 5]}` }, svg("title", {}, tip));
    const legend = [marker(legendX + 4, 143, name), label(legendX + 12, 147, name)];
    legendX += 28 + name.length * 6;
    return svg(
      "g",
      { class: `series series-${index % 5}` },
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
  return figure(caption, 152, parts, xAxis, label(left - 6, bottom + 17, xName, "end"), lines);
}

function rankChart(byRank) {
  const shares = byRank.map((used) => (used === null ? null : toNumber(used)));
  const held = shares.filter((used) => used !== null);
  if (!held.length) return null;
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
    const bar = svg("rect", { ...box, class: used <= 1 ? "under" : "over" }, tip);
    return [tick, bar, shares.length <= 8 && label(middle, y(used) - 4, share(used), "middle")];
  });
  return figure("Error per rank", 170, parts, bars, label(left - 6, bottom + 17, "rank", "end"));
}

let hatchCount = 0;

function heatMap(map) {
  const rows = map.cells.filter(Boolean).map((row) => row.split(" ").map(toNumber));
  if (!rows.length) return null;
  const [left, width, height] = [18, CHART_WIDTH - 18, rows.length === 1 ? 44 : 150];
  const worst = largest(rows.flat().filter(Number.isFinite), 1);
  const hatch = `hatch-${hatchCount++}`;
  const paint = (used) => {
    if (!Number.isFinite(used)) return { fill: `url(#${hatch})` };
    if (used <= 1) return { class: "within" };
    return { class: "over", opacity: 0.35 + 0.65 * (Math.log(used) / Math.log(worst)) ** 2 };
  };
  const tiles = rows.map((row, r) =>
    row.map((used, c) => {
      const size = { width: width / row.length, height: height / rows.length };
      const place = { x: left + c * size.width, y: r * size.height };
      return svg("rect", { ...place, ...size, ...paint(used) }, svg("title", {}, share(used)));
    }),
  );
  const edges = [
    map.row_edges.map((at) => line(left - 3, at * height, CHART_WIDTH + 3, at * height, "edge")),
    map.column_edges.map((at) => line(left + at * width, -3, left + at * width, height + 3, "edge")),
  ].flat();
  const swatch = (used) => (x, y) => svg("rect", { x, y, width: 10, height: 10, ...paint(used) });
  const keys = [
    [swatch(0), "in limit"],
    worst > 1 && [swatch(worst), `up to ${share(worst)}`],
    !rows.flat().every(Number.isFinite) && [swatch(NaN), "not finite"],
    edges.length && [(x, y) => line(x, y + 5, x + 10, y + 5, "edge"), "shards"],
  ].filter(Boolean);
  let keyX = left;
  const legend = keys.map(([draw, words]) => {
    const parts = [draw(keyX, height + 24), label(keyX + 14, height + 33, words)];
    keyX += 24 + words.length * 6;
    return parts;
  });
  const stripes = { id: hatch, width: 5, height: 5, patternUnits: "userSpaceOnUse" };
  const sideways = { transform: `translate(10 ${height / 2}) rotate(-90)` };
  return figure(
    "Error over the tensor",
    height + 38,
    svg("pattern", { ...stripes, patternTransform: "rotate(45)" }, line(2, 0, 2, 5, "hatch")),
    svg("g", { "shape-rendering": "crispEdges", class: "heat-map" }, tiles),
    edges,
    svg("g", sideways, label(0, 0, map.row_label, "middle")),
    label(left + width / 2, height + 16, map.column_label, "middle"),
    legend,
  );
}
