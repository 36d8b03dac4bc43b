// Which cells the matrix shows. The filters' state is a query, which the address keeps.

const table = byId("matrix");
const search = byId("search");
const menus = [...document.querySelectorAll("#filters select")];
const statusButtons = [...document.querySelectorAll("#filters [data-status]")];
const isPressed = (button) => button.getAttribute("aria-pressed") === "true";
const pressedStatuses = () => statusButtons.filter(isPressed).map((button) => button.dataset.status);

let rowLimit = Number(table?.dataset.page);

function readFilters() {
  const entries = [
    ["search", search?.value],
    ["status", pressedStatuses().join(" ")],
    ...menus.map((menu) => [menu.name, menu.value]),
  ];
  return new URLSearchParams(entries.filter(([, value]) => value));
}

function setFilters(query) {
  search.value = query.get("search") ?? "";
  const statuses = (query.get("status") ?? "").split(" ");
  for (const button of statusButtons) {
    button.setAttribute("aria-pressed", statuses.includes(button.dataset.status));
  }
  for (const menu of menus) {
    const value = query.get(menu.name) ?? "";
    // A link from another report may ask for what this one lacks: then nothing matches.
    if (![...menu.options].some((option) => option.value === value)) menu.add(new Option(value));
    menu.value = value;
    menu.parentNode.hidden &&= !value;
  }
  applyFilters();
}

// Searching

const SETTING = /^(b?float|bf|fp|world|w|run)\d+$/; // these match whole: float16 is not bfloat16
const normalized = (words) => words.toLowerCase().replace(/\b(world|run) +(?=\d)/g, "$1");
const cellFacts = new Map();

function factsOf(cell) {
  if (!cellFacts.has(cell)) {
    const column = table.tHead.rows[1].cells[cell.parentNode.cellIndex - 1];
    const { dtype, world } = column.dataset;
    const { cause = "", run = "1", where } = cell.dataset;
    const row = cell.closest("tr");
    const name = `${row.parentNode.rows[0].textContent}::${row.cells[0].textContent}`;
    const words = [
      decoded(cell.getAttribute("href")),
      name.replace(/ runs? \d[\d, .]*$/, ""), // the row's runs are not all this cell's
      cell.title,
      where,
      `${dtype} ${column.textContent} world${world} w${world} run${run}`,
    ];
    cellFacts.set(cell, { dtype, world, cause, run, text: normalized(words.join(" ")) });
  }
  return cellFacts.get(cell);
}

// Without the quotes and brackets that come along when a name is copied from a command or a summary.
function searchTerms() {
  const words = normalized(search.value).split(/\s+/);
  return words.map((word) => word.replace(/^['"`(]+|['"`),]+$/g, "")).map((word) => {
    if (!SETTING.test(word)) return (text) => text.includes(word);
    const whole = new RegExp(`(?<![a-z0-9])${word}(?![0-9])`);
    return (text) => whole.test(text);
  });
}

function applyFilters() {
  const [terms, statuses] = [searchTerms(), pressedStatuses()];
  const chosen = menus.filter((menu) => menu.value).map(({ name, value }) => [name, value]);
  const wanted = (cell) =>
    (!statuses.length || statuses.some((status) => cell.classList.contains(status))) &&
    chosen.every(([name, value]) => factsOf(cell)[name] === value) &&
    (!search.value || terms.every((matches) => matches(factsOf(cell).text)));
  const columns = new Set();
  let [rowCount, matches, total] = [0, 0, 0];
  for (const body of table.tBodies) {
    const [fileRow, ...rows] = body.rows;
    for (const row of rows) {
      const cells = [...row.querySelectorAll(".cell")];
      const found = cells.filter((cell) => !cell.toggleAttribute("hidden", !wanted(cell)));
      for (const cell of found) columns.add(cell.parentNode.cellIndex);
      total += cells.length;
      matches += found.length;
      rowCount += found.length ? 1 : 0;
      const isOpen = found.some((cell) => cell.hasAttribute("aria-current"));
      row.toggleAttribute("hidden", !found.length || (rowCount > rowLimit && !isOpen));
    }
    fileRow.toggleAttribute("hidden", rows.every((row) => row.hidden));
  }
  showColumns((index) => columns.has(index) || !matches);
  byId("found").textContent = matches === total ? "" : `${matches} of ${total} tests match`;
  byId("clear").hidden = !String(readFilters());
  offerMore(rowCount);
}

// Columns without a match go, or on a narrow screen the matches could all lie out of sight.
function showColumns(isShown) {
  const [worlds, dtypes] = [...table.tHead.rows].map((row) => [...row.cells]);
  const rows = [...table.tBodies].flatMap((body) => [...body.rows].slice(1));
  for (const [index, column] of dtypes.entries()) {
    if (column.hidden === !isShown(index + 1)) continue;
    column.hidden = !column.hidden;
    for (const row of rows) row.cells[index + 1].hidden = column.hidden;
  }
  for (const world of worlds.slice(1)) {
    const own = dtypes.filter((column) => column.dataset.world === world.dataset.world && !column.hidden);
    world.hidden = !own.length;
    world.colSpan = own.length;
  }
}

function offerMore(rowCount) {
  byId("more").hidden = rowCount <= rowLimit;
  byId("more").textContent = `Show more (${rowCount - rowLimit} rows are not shown)`;
}
