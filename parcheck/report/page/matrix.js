// The page's behaviour: the address, the open cell, the matrix's headers, and keys.

const panel = byId("details");
const notice = byId("notice");
const SHOWN_CELLS = "tr:not([hidden]) .cell:not([hidden])";

let openCell = null;
let opener = null;

// The address is #TARGET?FILTERS, where the target is a cell or a section.

function addressOf(target, query = readFilters()) {
  const hash = String(query) ? `#${target}?${query}` : target && `#${target}`;
  return location.pathname + location.search + hash;
}

function readAddress() {
  const [target, ...query] = location.hash.slice(1).split("?");
  return { target, query: new URLSearchParams(query.join("?")) };
}

function go(target, query) {
  history.pushState(null, "", addressOf(target, query));
  followAddress();
}

function filtersChanged() {
  applyFilters();
  fitMatrix();
  history.replaceState(null, "", addressOf(readAddress().target));
}

function followAddress() {
  const { target, query } = readAddress();
  if (table && String(query) !== String(readFilters())) setFilters(query);
  const name = decoded(target);
  const isNamed = (cell) => decoded(cell.getAttribute("href")) === `#${name}`;
  const cell = name && [...document.querySelectorAll("#matrix .cell")].find(isNamed);
  const part = !cell && name && byId(name);
  const closed = openCell;
  closed?.removeAttribute("aria-current");
  openCell = cell || null;
  panel.hidden = !cell;
  notice.hidden = Boolean(cell || part || !name);
  document.body.classList.toggle("open", Boolean(cell));
  if (cell) return openDetails(cell);
  fitMatrix();
  if (part) {
    part.tabIndex = -1;
    part.scrollIntoView();
    part.focus({ preventScroll: true });
  } else if (name) {
    sayMissing(name);
  } else if (closed) {
    [opener, closed, search].find((one) => one?.offsetParent && !one.hidden)?.focus();
  }
}

function sayMissing(name) {
  const test = name.split("[")[0];
  const searchFor = () => go("tests", new URLSearchParams({ search: test }));
  notice.replaceChildren();
  fill(notice, {}, [
    ["The link leads to ", html("code", {}, name), ", which is not in this report. "],
    table && html("button", { type: "button", click: searchFor }, "Search for this test"),
  ]);
  notice.focus();
}

// The open cell

function openDetails(cell) {
  cell.setAttribute("aria-current", "true");
  if (cell.hidden) {
    setFilters(new URLSearchParams());
    history.replaceState(null, "", addressOf(readAddress().target));
  }
  const row = cell.closest("tr");
  row.hidden = row.parentNode.rows[0].hidden = false;
  const siblings = [...row.querySelectorAll(".cell")].map((one) => readCell(one.dataset.line));
  panel.replaceChildren();
  fill(panel, {}, describeCell(readCell(cell.dataset.line), siblings, () => go("")));
  panel.scrollTop = 0;
  fitMatrix();
  opener = document.activeElement.closest("main a");
  (opener ?? cell).scrollIntoView({ block: "nearest", inline: "nearest" });
  panel.focus();
}

// A matrix that is too wide scrolls by itself. Its header then sticks to the scroller and not to the
// window, so it has to be moved down by as much of the scroller as is above the window.

function fitMatrix() {
  if (!table) return;
  const scroller = table.parentNode;
  scroller.classList.toggle("crowded", table.offsetWidth > scroller.offsetWidth);
  const names = `${table.tHead.rows[0].cells[0].offsetWidth}px`; // the column that stays in sight
  scroller.style.scrollPaddingLeft = names;
  table.tHead.style.setProperty("--names", names);
  pinHeader();
}

function pinHeader() {
  const scroller = table.parentNode;
  const above = scroller.matches(".crowded") ? -scroller.getBoundingClientRect().top : 0;
  table.tHead.style.top = `${Math.max(0, above)}px`;
}

// Keys

function neighbour(cell, key) {
  const shown = (holder) => [...holder.querySelectorAll(".cell:not([hidden])")];
  const row = cell.closest("tr");
  if (key === "ArrowLeft" || key === "ArrowRight") {
    return shown(row)[shown(row).indexOf(cell) + (key === "ArrowRight" ? 1 : -1)];
  }
  const rows = [...table.querySelectorAll("tbody tr:not(.file, [hidden])")];
  const next = rows[rows.indexOf(row) + (key === "ArrowDown" ? 1 : -1)];
  const distance = (other) => Math.abs(other.parentNode.cellIndex - cell.parentNode.cellIndex);
  return next && shown(next).sort((a, b) => distance(a) - distance(b))[0];
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape" && openCell) {
    go("");
  } else if (event.key === "/" && event.target !== search) {
    search.focus();
  } else if (event.key.startsWith("Arrow") && event.target.matches(".cell")) {
    neighbour(event.target, event.key)?.focus();
  } else {
    return;
  }
  event.preventDefault();
}

// Start

byId("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || preferred) === "dark" ? "light" : "dark";
});

if (byId("trends")) {
  const { world, step } = JSON.parse(byId("trends").dataset.trends);
  fill(byId("trends"), {}, [
    lineChart("Largest error against world size", "world", world),
    lineChart("Largest error against training step", "step", step),
  ]);
}

for (const place of document.querySelectorAll("[data-curves]")) {
  const cell = readCell(place.dataset.curves);
  fill(place, {}, [cell.curves.map((curve) => curveChart(curve, cell.world)), errorByStep(cell)]);
}

for (const sheet of document.querySelectorAll(".sheet")) overflowing.observe(sheet);

// Links within the page keep the filters.
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(link.getAttribute("href").slice(1));
});

if (table) {
  byId("filters").addEventListener("input", filtersChanged);
  byId("filters").addEventListener("submit", (event) => {
    event.preventDefault();
    table.querySelector(SHOWN_CELLS)?.focus();
  });
  for (const button of statusButtons) {
    button.addEventListener("click", () => {
      button.setAttribute("aria-pressed", !isPressed(button));
      filtersChanged();
    });
  }
  byId("clear").addEventListener("click", () => {
    setFilters(new URLSearchParams());
    filtersChanged();
    search.focus();
  });
  for (const button of document.querySelectorAll("button[data-filter]")) {
    button.addEventListener("click", () => {
      go("tests", new URLSearchParams({ [button.dataset.filter]: button.value }));
      table.querySelector(SHOWN_CELLS)?.focus();
    });
  }
  byId("more").addEventListener("click", () => {
    const before = new Set(table.querySelectorAll(SHOWN_CELLS));
    rowLimit *= 3;
    filtersChanged();
    const cells = [...table.querySelectorAll(SHOWN_CELLS)];
    (cells.find((cell) => !before.has(cell)) ?? cells.at(-1)).focus();
  });
  offerMore(table.querySelectorAll("tbody tr:not(.file)").length);
  addEventListener("keydown", onKey);
  addEventListener("resize", fitMatrix);
  addEventListener("scroll", pinHeader);
}

addEventListener("popstate", followAddress);
followAddress();
