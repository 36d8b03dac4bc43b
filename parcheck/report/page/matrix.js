// The page's behaviour: filters, keys, and the address, which names the open cell.

const panel = byId("details");
const table = byId("matrix");
const search = byId("search");
const allCells = () => [...table.querySelectorAll(".cell")];
const statusButtons = [...document.querySelectorAll("#filters [data-status]")];

let rowLimit = Number(table?.dataset.page);
let openCell = null;
let opener = null;

function decoded(address) {
  try {
    return decodeURIComponent(address);
  } catch {
    return address;
  }
}

// Filters

const searchTexts = new Map();

function searchText(cell) {
  if (!searchTexts.has(cell)) {
    const dtype = table.tHead.rows[1].cells[cell.parentNode.cellIndex - 1].textContent;
    const variant = cell.closest("tr").querySelector("em")?.textContent ?? "";
    const words = [decoded(cell.getAttribute("href")), cell.title, dtype, variant];
    searchTexts.set(cell, words.join(" ").toLowerCase());
  }
  return searchTexts.get(cell);
}

function applyFilters() {
  const words = search.value.toLowerCase().replace(/\bworld +(?=\d)/g, "world").split(/\s+/).filter(Boolean);
  const statuses = statusButtons.filter((button) => button.getAttribute("aria-pressed") === "true");
  const wanted = (cell) =>
    (!statuses.length || statuses.some((button) => cell.classList.contains(button.dataset.status))) &&
    words.every((word) => searchText(cell).includes(word));
  let [rowCount, matches, total] = [0, 0, 0];
  for (const body of table.tBodies) {
    const [fileRow, ...rows] = body.rows;
    for (const row of rows) {
      let found = 0;
      for (const cell of row.querySelectorAll(".cell")) {
        found += cell.toggleAttribute("hidden", !wanted(cell)) ? 0 : 1;
        total += 1;
      }
      matches += found;
      rowCount += found ? 1 : 0;
      row.toggleAttribute("hidden", !found || (rowCount > rowLimit && !row.contains(openCell)));
    }
    fileRow.toggleAttribute("hidden", rows.every((row) => row.hidden));
  }
  byId("matches").textContent = matches === total ? "" : `${matches} of ${total} tests match`;
  offerMore(rowCount);
}

function offerMore(rowCount) {
  byId("more").hidden = rowCount <= rowLimit;
  byId("more").textContent = `Show more (${rowCount - rowLimit} rows are not shown)`;
}

function setFilters(words) {
  search.value = words;
  for (const button of statusButtons) button.setAttribute("aria-pressed", "false");
  applyFilters();
}

// The open cell

function followAddress() {
  const address = decoded(location.hash);
  const cell = address && allCells().find((one) => decoded(one.getAttribute("href")) === address);
  const closed = openCell;
  closed?.removeAttribute("aria-current");
  openCell = cell || null;
  panel.hidden = !cell;
  document.body.classList.toggle("open", Boolean(cell));
  if (!cell) {
    if (closed && !address) (opener?.offsetParent ? opener : closed).focus();
    return;
  }
  if (cell.hidden) setFilters("");
  const row = cell.closest("tr");
  row.hidden = row.parentNode.rows[0].hidden = false;
  cell.setAttribute("aria-current", "true");
  const siblings = [...row.querySelectorAll(".cell")].map((one) => readCell(one.dataset.line));
  panel.replaceChildren();
  fill(panel, {}, describeCell(readCell(cell.dataset.line), siblings, closeDetails));
  panel.scrollTop = 0;
  opener = document.activeElement.closest("main a");
  (opener ?? cell).scrollIntoView({ block: "nearest", inline: "nearest" });
  panel.focus();
}

function closeDetails() {
  history.pushState(null, "", location.pathname + location.search);
  followAddress();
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
    closeDetails();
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
    lineChart("Error against world size", "world", world),
    lineChart("Error against training step", "step", step),
  ]);
}

if (table) {
  search.addEventListener("input", applyFilters);
  byId("filters").addEventListener("submit", (event) => {
    event.preventDefault();
    table.querySelector("tr:not([hidden]) .cell:not([hidden])")?.focus();
  });
  for (const button of statusButtons) {
    button.addEventListener("click", () => {
      button.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
      applyFilters();
    });
  }
  for (const button of document.querySelectorAll("[data-cause]")) {
    button.addEventListener("click", () => {
      setFilters(button.dataset.cause);
      byId("tests").scrollIntoView();
    });
  }
  byId("more").addEventListener("click", () => {
    rowLimit *= 3;
    applyFilters();
  });
  offerMore(table.querySelectorAll("tbody tr:not(.file)").length);
  addEventListener("keydown", onKey);
  addEventListener("hashchange", followAddress);
  followAddress();
}
