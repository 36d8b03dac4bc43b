// What opens when a cell is chosen.

const SIGNS = {
  pass: "✓", weak: "!", blind: "!", unjudged: "!", fail: "✕", error: "✕", untold: "?", xfail: "~", expected: "~", skip: "–", ignored: "–",
};
const MEASURES = {
  error: "The whole tensor's RMS distance from the truth",
  noise: "The oracle's own error in this dtype",
  limit: "The RMS error allowed for the whole tensor",
  used: "The largest share of a limit: of the whole tensor's, or of a row's, a column's or an element's",
  detects: "The smallest relative error that would have been caught",
  rtol: "With atol, what torch.testing.assert_close would need to match the limit",
  atol: "With rtol, what torch.testing.assert_close would need to match the limit",
};
const MISMATCHES_AT_FIRST = 1;
const COMPARISONS_AT_FIRST = 200;

let recordLines, tensors;

function readCell(lineNumber) {
  if (!recordLines) {
    recordLines = byId("records").textContent.trim().split("\n");
    tensors = JSON.parse(recordLines.pop());
  }
  const cell = JSON.parse(recordLines[lineNumber]);
  cell.comparisons = cell.comparisons.map(([tensor, check, step, measures, evidence]) => {
    const [shape, isMeasured, name, statistic, note, kind, dtype, layout, judged, tolerance, golden, cause, truth, caught] =
      tensors[tensor];
    const [error, noise, limit, used, detects, rtol, atol] = measures.split(" ").map(toNumber);
    const verdict = caught ? "expected" : judged;
    const about = { name, kind, shape, dtype, layout, verdict, tolerance, golden, cause, statistic, note, truth };
    const isExact = isMeasured && limit === 0 && noise === 0; // as of integers
    return { ...about, isMeasured, isExact, check, step, error, noise, limit, used, detects, rtol, atol, evidence };
  });
  return cell;
}

// `siblings` are the same test's cells at every world and dtype.
function describeCell(cell, siblings, close) {
  const withEvidence = (verdict) => cell.comparisons.filter((one) => one.verdict === verdict && one.evidence);
  const isTheCause = ({ cause }) => Number(cause === cell.cause);
  const failed = withEvidence("fail").sort((a, b) => isTheCause(b) - isTheCause(a));
  const expected = withEvidence("expected");
  const explained = cell.status !== "xfail" && failed.some(isTheCause); // else the message says more
  const plots = [errorByWorld(siblings), errorByStep(cell)].filter(Boolean);
  const stopped = cell.ranks.some(({ stack, ending }) => stack && !ending.startsWith("raised"));
  const isUntold = cell.status === "untold";
  const run = byId("runs") ? [`run ${cell.run + 1}`] : [];
  return [
    html(
      "header",
      {},
      html(
        "div",
        {},
        html("span", { class: `badge ${cell.status}` }, `${SIGNS[cell.status]} ${isUntold ? "cannot tell" : cell.status}`),
        cell.cause && !isUntold && html("span", { class: "cause" }, cell.cause),
        copyButton("Copy link", () => location.href),
        html("button", { type: "button", click: close, title: "Escape" }, "Close"),
      ),
      html("h2", { id: "details-title" }, cell.nodeid),
      html("p", { class: "quiet" }, [...cell.facts, ...run].join(" · ")),
    ),
    cell.exploration?.finding && finding(cell.exploration),
    cell.status === "weak"
      ? section("Why this pass is weak", html("p", { class: "explanation" }, cell.message))
      : !explained && section("Message", message(cell.message, stopped)),
    cell.line && !(explained && failed[0].evidence.line) && html("p", {}, "Look at ", html("code", {}, cell.line)),
    failed.length && mismatches(failed),
    cell.ranks.length && (stopped || !explained) && rankStates(cell.ranks),
    section("Rerun", cell.rerun && copyable(cell.rerun)),
    explained && cell.message && wholeMessage(cell.message),
    expected.length &&
      html("details", {}, html("summary", {}, "Mismatches that the test expected"), mismatches(expected)),
    section("Warnings", cell.warnings.length && cell.warnings.map((words) => html("p", {}, words))),
    section("Variations", cell.explored.length && variations(cell)),
    section("Audit", cell.audit && auditTable(cell.audit)),
    section("Trends", plots.length && html("div", { class: "charts" }, plots)),
    section("Comparisons", cell.comparisons.length && comparisonTable(cell.comparisons)),
  ];
}

const section = (title, body) => body && [html("h3", {}, title), body];

const footnote = (words) => html("p", { class: "quiet" }, html("small", {}, words));

// A line apiece, so that one that wraps is indented.
const block = (text) =>
  html("pre", { tabindex: 0 }, text.split("\n").map((line) => html("span", {}, `${line}\n`)));

// A hang's message goes on with the ranks' stacks, which have a section of their own.
function message(text, brief) {
  const [lead] = text.split("\n\n");
  if (!brief || lead === text) return text && block(text);
  return [block(lead), wholeMessage(text)];
}

const wholeMessage = (text) =>
  html("details", {}, html("summary", {}, "The whole message"), block(text));

// The first items at once, the others behind a button.
function firstFew(items, count, draw, holder, wrap) {
  fill(holder, {}, items.slice(0, count).map(draw));
  if (items.length <= count) return holder;
  const showRest = () => {
    fill(holder, {}, items.slice(count).map(draw));
    const next = more.nextElementSibling;
    more.remove();
    next.tabIndex = -1;
    next.focus();
  };
  const words = `Show ${items.length - count} more ${items.length - count > 1 ? "tensors" : "tensor"}`;
  const more = wrap(html("button", { type: "button", click: showRest }, words));
  return fill(holder, {}, [more]);
}

function copyButton(words, read) {
  const copy = async ({ target }) => {
    try {
      await navigator.clipboard.writeText(read());
      target.textContent = "Copied";
    } catch {
      target.textContent = "Not allowed here";
    }
    setTimeout(() => (target.textContent = words), 1500);
  };
  return html("button", { type: "button", click: copy }, words);
}

const copyable = (code) =>
  html("div", { class: "copyable" }, html("pre", {}, code), copyButton("Copy", () => code));

// A table that is wider than its place says so, as a phone shows no scroll bar.
const overflowing = new ResizeObserver((entries) =>
  requestAnimationFrame(() => {
    for (const { target } of entries) target.classList.toggle("wide", target.scrollWidth > target.clientWidth);
  }),
);

function sheet(headings, body, kind = "") {
  const table = html("table", {}, html("thead", {}, html("tr", {}, headings)), body);
  const place = html("div", { class: `sheet ${kind}`, tabindex: 0 }, table);
  overflowing.observe(place);
  return place;
}

const heading = (words, attributes = {}) => html("th", { scope: "col", ...attributes }, words);
const titleOf = ({ name, step }) => (step === null ? name : `${name}, step ${step}`);

// What is no tensor, as the samples are, has neither a dtype nor a shape.
const describeTensor = ({ shape, dtype, layout }) => [(dtype || shape !== "[]") && shape, dtype, layout].filter(Boolean);

function mismatches(comparisons) {
  const wrap = (button) => html("p", {}, button);
  return firstFew(comparisons, MISMATCHES_AT_FIRST, mismatch, html("div"), wrap);
}

function mismatch(comparison) {
  const { explanation, index, rank, value, expected, first_module, line, dump } = comparison.evidence;
  const spell = (element) => number(toNumber(element), 6);
  const worst = [
    index.length && `[${index.join(", ")}]`,
    rank !== null && `on rank ${rank}`,
    value !== null && `is ${spell(value)}${expected === null ? "" : `, expected ${spell(expected)}`}`,
  ];
  const { used, error, noise, limit, statistic, isExact } = comparison;
  const allowed = isExact ? "where every element must be equal" : `limit ${number(limit)}, noise ${number(noise)}`;
  const facts = [
    ["Cause", comparison.cause],
    ["Look at", line && html("code", {}, line)],
    ["Tensor", describeTensor(comparison).join(" · ")],
    ["First wrong module", first_module && html("code", {}, first_module)],
    ["Error", Number.isFinite(used) && `${share(used)} the limit${statistic && ` for the ${statistic}`}`],
    ["Whole tensor", comparison.isMeasured && `RMS error ${number(error)}, ${allowed}`],
    ["Truth", comparison.truth],
    ["Worst element", worst.filter(Boolean).join(" ")],
  ].filter(([, fact]) => fact);
  const term = ([name, fact]) => html("div", {}, html("dt", {}, name), html("dd", {}, fact));
  return [
    html("h3", {}, `Mismatch: ${titleOf(comparison)}`),
    explanation && html("p", { class: "explanation" }, explanation),
    html("dl", { class: "facts" }, facts.map(term)),
    html("div", { class: "charts" }, heatMap(comparison), rankChart(comparison)),
    dump && [html("p", { class: "quiet" }, "Load the tensors"), copyable(dump)],
  ];
}

function finding({ finding, smallest, tried }) {
  const { words } = tried.find(({ spelling }) => spelling === smallest);
  return section("Finding", [
    html("p", { class: "finding" }, finding),
    html("p", {}, `Smallest failing case: ${words}. What follows is of that case.`),
  ]);
}

function variations({ explored, exploration }) {
  if (!exploration) return explored.map((words) => html("p", {}, words));
  const row = ({ spelling, words, outcome, is_wrong }) =>
    html(
      "tr",
      { class: is_wrong && "fail" },
      html("td", { class: "wraps" }, words, html("small", {}, `--only ${spelling}`)),
      html("td", { class: "wraps" }, is_wrong ? html("b", {}, outcome) : outcome),
    );
  const rows = html("tbody", {}, exploration.tried.map(row));
  return [html("p", {}, `${explored[0]}.`), sheet([heading("variation"), heading("outcome")], rows, "variations")];
}

function auditTable({ faults, possible }) {
  const order = ["survived", "caught", "harmless"];
  const sorted = [...faults].sort((a, b) => order.indexOf(a.outcome) - order.indexOf(b.outcome));
  const rows = sorted.map(({ outcome, kind, collective, phase, line }) =>
    html(
      "tr",
      { class: outcome },
      html("td", {}, outcome === "survived" ? html("b", {}, "✕ survived") : outcome),
      [kind, collective, phase].map((words) => html("td", {}, words)),
      html("td", { class: "wraps" }, line),
    ),
  );
  const headings = ["outcome", "fault", "collective", "phase", "line"].map((words) => heading(words));
  const sample = `Injected ${faults.length} of ${possible} possible faults. A harmless one changed no value.`;
  return [html("p", { class: "quiet" }, sample), sheet(headings, html("tbody", {}, rows))];
}

function comparisonTable(comparisons) {
  const manyChecks = comparisons.some(({ check }) => check !== comparisons[0].check);
  const truths = new Set(comparisons.map(({ truth }) => truth).filter(Boolean));
  const urgency = ({ verdict }) => ({ fail: 0, blind: 1, weak: 1, unjudged: 1 })[verdict] ?? 2;
  const row = (comparison) => {
    const { verdict, tolerance, golden, check, note, truth, statistic, isMeasured, isExact } = comparison;
    const about = [manyChecks && `check ${check}`, ...describeTensor(comparison)];
    const spell = (name) =>
      name === "used" ? [share(comparison.used), html("small", {}, statistic)] : number(comparison[name]);
    const unmeasured = ["pass", "fail"].includes(verdict) ? "judged without figures" : "not measured";
    const remark =
      { ignored: "left out by the test", unjudged: "not judged" }[verdict] ??
      (isMeasured ? isExact && comparison.error === 0 && "equal in every element" : unmeasured);
    return html(
      "tr",
      { class: verdict },
      html("td", {}, html("b", {}, `${SIGNS[verdict]} ${verdict}`)),
      html(
        "td",
        { class: "wraps" },
        titleOf(comparison),
        html("small", {}, about.filter(Boolean).join(" · ")),
        note && html("small", { class: "why" }, note),
        truths.size > 1 && truth && html("small", {}, `truth: ${truth}`),
        golden && html("small", {}, `golden ${golden}`),
        tolerance && html("small", { class: "override" }, `tolerance override: ${tolerance}`),
      ),
      remark
        ? html("td", { class: "number quiet", colspan: 7 }, remark)
        : Object.keys(MEASURES).map((name) => html("td", { class: "number" }, spell(name))),
    );
  };
  const measures = Object.entries(MEASURES).map(([name, title]) => heading(name, { class: "number", title }));
  const sorted = [...comparisons].sort((a, b) => urgency(a) - urgency(b));
  const wrap = (button) => html("tr", {}, html("td", { colspan: 9 }, button));
  const body = firstFew(sorted, COMPARISONS_AT_FIRST, row, html("tbody"), wrap);
  const key =
    "error, noise and limit are RMS values of the whole tensor; noise is the oracle's own error. " +
    "Each row, column and element has a limit too, and used is the largest share of any limit, so it " +
    "can exceed error / limit. detects: the smallest relative error that would have been caught. " +
    "rtol, atol: the equivalent for torch.testing.assert_close.";
  return [
    truths.size === 1 && html("p", { class: "quiet" }, `Truth: ${[...truths][0]}`),
    sheet([heading("verdict"), heading("tensor"), measures], body),
    footnote(key),
  ];
}

// One series a name, each point the largest share at its x.
function worstSeries(entries) {
  const judged = entries.filter(
    ({ comparison }) => comparison.isMeasured && !["ignored", "unjudged", "expected"].includes(comparison.verdict),
  );
  return [...groupBy(judged, ({ name }) => name)].map(([name, own]) => {
    const points = [...groupBy(own, ({ x }) => x)].map(([x, here]) => [
      x,
      largest(here.map(({ comparison }) => severity(comparison.used))),
    ]);
    return { name, points: points.sort(([a], [b]) => a - b) };
  });
}

function errorByWorld(siblings) {
  const entries = siblings
    .filter(({ world }) => world !== null)
    .flatMap(({ dtype, world, comparisons }) =>
      comparisons.map((comparison) => ({ name: dtype, x: world, comparison })),
    );
  if (entries.every(({ x }) => x === entries[0].x)) return null;
  return lineChart("This test's error against world size", "world", worstSeries(entries));
}

function errorByStep({ comparisons }) {
  const entries = comparisons
    .filter(({ step }) => step !== null)
    .map((comparison) => ({ name: comparison.kind, x: comparison.step, comparison }));
  return lineChart("Error against training step", "step", worstSeries(entries));
}
