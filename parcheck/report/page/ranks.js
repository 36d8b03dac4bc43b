// What the ranks were doing when a test failed: their last collectives side by side, and stacks.

const nameRanks = (ranks) => `rank${ranks.length > 1 ? "s" : ""} ${ranks.join(", ")}`;

// Ranks that did the same share a column, and ranks that stand at the same place share a stack.
function rankStates(ranks) {
  const nameOf = (group) => nameRanks(group.map(({ rank }) => rank));
  const awaited = (rank) =>
    ranks.flatMap(({ pairings }) => pairings.map((pairing) => pairing?.absent.includes(rank)));
  const story = (one) => JSON.stringify([one.ending, one.collectives, one.pairings, awaited(one.rank)]);
  const groups = [...groupBy(ranks, story).values()];
  const columns = groups.map(([first]) => first);
  const headings = groups.map((group) =>
    heading([nameOf(group), html("small", {}, group[0].ending)], { class: "wraps" }),
  );
  const numbered = ranks.some(({ pairings }) => pairings.some(Boolean));
  const named = (cells) => cells.map((cell, at) => fill(cell, { "data-ranks": nameOf(groups[at]) }, []));
  const table = numbered
    ? sheet([heading("call", { class: "call-number" }), headings], html("tbody", {}, alignedRows(columns, named)), "calls")
    : sheet(headings, html("tbody", {}, html("tr", {}, named(columns.map(callList)))), "calls");
  const key =
    "A row holds the calls that go with each other: those with the same number on one group, " +
    "or a send and its receive.";
  const stacks = [...groupBy(ranks.filter((one) => one.stack), (one) => one.stack)];
  const stack = ([frames, group], index) => {
    const summary = html("summary", {}, `Stack of ${nameOf(group)}`);
    return html("details", { open: index < 4 && "" }, summary, block(frames));
  };
  const called = ranks.some(({ collectives }) => collectives.length);
  const title = called ? "Each rank's last collectives, oldest first" : "Ranks";
  return section(title, [table, numbered && footnote(key), stacks.map(stack)]);
}

// Without the calls' numbers, rows would suggest pairs that may not exist.
const callList = ({ collectives }) =>
  html("td", { class: "wraps" }, collectives.map((call) => html("p", {}, call)));

function alignedRows(columns, named) {
  const histories = columns.map(({ rank, collectives, pairings }) =>
    collectives.map((text, index) => {
      const pairing = pairings[index];
      const key = JSON.stringify(pairing ? [pairing.sequence, pairing.number] : [rank, index]);
      return { text, pairing, key, isLast: index === collectives.length - 1 };
    }),
  );
  return interleave(histories.map((calls) => calls.map(({ key }) => key))).map((key) => {
    const calls = histories.map((history) => history.find((call) => call.key === key));
    const { pairing } = calls.find(Boolean);
    const cells = calls.map((call, column) =>
      call ? madeCall(call, columns[column]) : missingCall(pairing, columns[column]),
    );
    return html("tr", {}, html("td", { class: "quiet" }, pairing && `#${pairing.number}`), named(cells));
  });
}

// One order that agrees with every list's own. Where ranks called in conflicting orders, the first wins.
function interleave(lists) {
  const merged = [];
  while ((lists = lists.filter((list) => list.length)).length) {
    const heads = lists.map(([head]) => head);
    const next = heads.find((head) => lists.every((list) => list.indexOf(head) < 1)) ?? heads[0];
    merged.push(next);
    lists = lists.map((list) => list.filter((key) => key !== next));
  }
  return merged;
}

function madeCall({ text, pairing, isLast }, { ending }) {
  const waits = isLast && ending === "waiting" ? "waits for" : "never joined by";
  const trouble = pairing?.disputed
    ? "the ranks disagree"
    : pairing?.absent.length && `${waits} ${nameRanks(pairing.absent)}`;
  return html("td", { class: trouble ? "wraps differs" : "wraps" }, text, trouble && html("small", {}, trouble));
}

function missingCall(pairing, { rank, pairings }) {
  if (pairing?.absent.includes(rank)) return html("td", { class: "absent" }, "never called");
  const isLater = (own) => own && own.sequence === pairing?.sequence && own.number > pairing.number;
  return html("td", { class: "quiet" }, pairings.some(isLater) && "(earlier than its last few)");
}
