// A tensor's error as a picture, with its indices along the sides and each shard's rank.

const SHARD_HEIGHT = 12; // the least, for its label to fit

const digits = (size = 0) => String(size).length;

let hatchCount = 0;

function heatMap({ evidence: { heat_map: map }, shape, isExact }) {
  if (!map) return null;
  const sizes = JSON.parse(shape);
  const dims = [map.row_label, map.column_label].map((words) => Number(words.match(/^dim (\d+)/)?.[1]));
  const spell = (used) => (isExact ? (used ? "differs" : "equal") : share(used));
  const rows = map.cells.filter(Boolean).map((row) => row.split(" ").map(toNumber));
  if (!rows.length) return null;
  const [byRow, byColumn] = [map.row_edges.length > 0, map.column_edges.length > 0];
  const left = map.row_label ? 24 + digits(map.shape[0]) * LETTER_WIDTH : 6;
  const box = {
    left,
    top: byColumn && !byRow ? 16 : 6,
    width: CHART_WIDTH - left - (byRow && !byColumn ? 50 : 6 + (digits(map.shape[1]) * LETTER_WIDTH) / 2),
    height: rows.length === 1 ? 44 : Math.max(150, (map.row_edges.length + 1) * SHARD_HEIGHT),
  };
  const x = (fraction) => box.left + fraction * box.width;
  const y = (fraction) => box.top + fraction * box.height;
  const worst = largest(rows.flat().filter(Number.isFinite), 1);
  const hatch = `hatch-${hatchCount++}`;
  const paint = (used) => {
    if (!Number.isFinite(used)) return { fill: `url(#${hatch})` };
    if (used <= 1) return { class: "within" };
    return { class: "over", opacity: 0.35 + 0.65 * (Math.log(used) / Math.log(worst)) ** 2 };
  };
  const tiles = rows.map((row, r) =>
    row.map((used, c) => {
      const size = { width: box.width / row.length, height: box.height / rows.length };
      const place = { x: x(c / row.length), y: y(r / rows.length) };
      const where = [indices(map.shape[0], r, rows.length), indices(map.shape[1], c, row.length)];
      const slice = sizes.map((_, dim) => where[dims.indexOf(dim)] ?? ":").join(", ");
      const tip = map.shape.length && slice ? `[${slice}]: ` : "";
      return svg("rect", { ...place, ...size, ...paint(used) }, svg("title", {}, tip + spell(used)));
    }),
  );
  const edges = [
    ...map.row_edges.map((at) => line(x(0) - 3, y(at), x(1) + 3, y(at), "edge")),
    ...map.column_edges.map((at) => line(x(at), y(0) - 3, x(at), y(1) + 3, "edge")),
  ];
  const rowTicks = indexTicks(map.row_label && map.shape[0], map.row_edges, SHARD_HEIGHT / box.height);
  const columnGap = ((digits(map.shape[1]) + 1) * LETTER_WIDTH) / box.width;
  const ticks = [
    rowTicks.map(([at, index]) => label(x(0) - 5, y(at) + 4, index, "end")),
    indexTicks(map.shape[1], map.column_edges, columnGap).map(([at, index]) =>
      label(x(at), y(1) + 14, index, "middle"),
    ),
  ];
  const swatch = (used) => (x, y) => svg("rect", { x, y, width: 10, height: 10, ...paint(used) });
  const keys = [
    [swatch(0), isExact ? "equal" : "in limit"],
    worst > 1 && !isExact && [swatch(worst), `up to ${share(worst)}`],
    !rows.flat().every(Number.isFinite) && [swatch(NaN), isExact ? "differs" : "not finite"],
    edges.length && [(x, y) => line(x, y + 5, x + 10, y + 5, "edge"), "shards"],
  ].filter(Boolean);
  let keyX = 6;
  const legend = keys.map(([draw, words]) => {
    const parts = [draw(keyX, y(1) + 36), label(keyX + 14, y(1) + 45, words)];
    keyX += 22 + words.length * LETTER_WIDTH;
    return parts;
  });
  const stripes = { id: hatch, width: 5, height: 5, patternUnits: "userSpaceOnUse" };
  const sideways = { transform: `translate(10 ${y(0.5)}) rotate(-90)` };
  const chart = figure(
    isExact ? "The elements that differ" : "Each element's error, as a share of its limit",
    y(1) + 50,
    svg("pattern", { ...stripes, patternTransform: "rotate(45)" }, line(2, 0, 2, 5, "hatch")),
    svg("g", { "shape-rendering": "crispEdges", class: "heat-map" }, tiles),
    edges,
    svg("g", { class: "ticks" }, ticks),
    svg("g", { class: "shards" }, edges.length && shardLabels(map, x, y)),
    svg("g", sideways, label(0, 0, map.row_label, "middle")),
    label(x(0.5), y(1) + 28, map.column_label, "middle"),
    legend,
  );
  return remarked(chart, tileMeaning(sizes, dims, rows.flat().length));
}

function tileMeaning(sizes, dims, tiles) {
  const each = sizes.reduce((a, b) => a * b, 1) / tiles;
  if (each <= 1) return "A tile is one element.";
  const count = `${Number.isInteger(each) ? "" : "about "}${Math.ceil(each).toLocaleString("en")}`;
  const folded = [...sizes.keys()].filter((dim) => !dims.includes(dim) && sizes[dim] > 1);
  const over = folded.length ? `, over all of ${folded.map((dim) => `dim ${dim}`).join(" and ")}` : "";
  return `A tile is the worst of ${count} elements${over}.`;
}

// The indices that one of `count` tiles stands for, as a slice.
function indices(size, tile, count) {
  const [start, stop] = [Math.floor((tile * size) / count), Math.ceil(((tile + 1) * size) / count)];
  return stop - start > 1 ? `${start}:${stop}` : String(start);
}

// [fraction, index] for both ends and the shards' boundaries, as far as they are `gap` apart.
function indexTicks(size, edges, gap) {
  if (!size) return [];
  const fractions = [0];
  for (const at of edges.length ? edges : [Math.floor(size / 2) / size]) {
    if (at - fractions.at(-1) >= gap && 1 - at >= gap) fractions.push(at);
  }
  return [...fractions, 1].map((at) => [at, String(Math.round(at * size))]);
}

// Beside the map where it is cut one way, and on it where it is cut both ways.
function shardLabels({ ranks, row_edges, column_edges }, x, y) {
  const [down, across] = [row_edges, column_edges].map((edges) => [0, ...edges, 1]);
  return ranks.map((band, r) =>
    band.map((holders, c) => {
      const [middleX, middleY] = [x((across[c] + across[c + 1]) / 2), y((down[r] + down[r + 1]) / 2)];
      const room = column_edges.length ? x(across[c + 1]) - x(across[c]) : CHART_WIDTH - x(1);
      const spellings = [nameRanks(holders), holders.map((rank) => `r${rank}`).join(), holders.join(), "…"];
      const words = spellings.find((one) => one.length * LETTER_WIDTH <= room);
      const text = [words, svg("title", {}, nameRanks(holders))];
      if (!holders.length || !words) return null;
      if (!column_edges.length) return label(x(1) + 6, middleY + 4, text);
      return label(middleX, row_edges.length ? middleY + 4 : y(0) - 5, text, "middle");
    }),
  );
}
