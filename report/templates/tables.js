// @ts-check
// Sorting, searching and filtering.

const collator = new Intl.Collator("en", { numeric: true });

/** @param {HTMLTableCellElement} a @param {HTMLTableCellElement} b @returns {number} */
function compareCells(a, b) {
  const [x, y] = [a, b].map((cell) => cell.dataset.value ?? cell.textContent?.trim() ?? "");
  return Number.isNaN(Number(x) - Number(y)) ? collator.compare(x, y) : Number(x) - Number(y);
}

/** In the address, 2 is the second column upwards and -2 downwards.
 * @param {HTMLTableElement} table @param {string} name @returns {void} */
function makeSortable(table, name) {
  const [headers, body] = [[...table.rows[0].cells], table.tBodies[0]];
  const unsorted = [...body.rows];
  let shown = 0;
  const sort = () => {
    const order = Number(stored(name)) || 0;
    const [column, sign] = [Math.abs(order) - 1, Math.sign(order)];
    if (order === shown) return;
    shown = order;
    headers.forEach((header, at) => (header.ariaSort = at !== column ? null : sign > 0 ? "ascending" : "descending"));
    const sorted = column in headers ? [...unsorted].sort((a, b) => sign * compareCells(a.cells[column], b.cells[column])) : unsorted;
    body.replaceChildren(...sorted);
  };
  headers.forEach((header, column) => {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    // A column of statuses starts with the worst.
    const first = unsorted.some((row) => row.cells[column].querySelector(".badge, .marks")) ? -1 : 1;
    button.addEventListener("click", () => {
      store(name, String(Math.abs(shown) === column + 1 ? -shown : first * (column + 1)));
      sort();
    });
  });
  follow(sort);
}

/** @param {HTMLTableElement} table @param {(row: HTMLTableRowElement) => boolean} isShown @returns {string} */
function showOnly(table, isShown) {
  const rows = [...table.tBodies[0].rows];
  rows.forEach((row) => (row.hidden = !isShown(row)));
  const count = rows.filter((row) => !row.hidden).length;
  return count ? `${count} of ${rows.length} rows` : `None of the ${rows.length} rows matches`;
}

/** @param {HTMLTableElement} table @param {string} name @returns {void} */
function addSearch(table, name) {
  const [box, input, output] = [document.createElement("p"), document.createElement("input"), document.createElement("output")];
  Object.assign(input, { type: "search", name, placeholder: "Search", ariaLabel: "Search this table" });
  [box.className, output.className] = ["filters", "muted"];
  box.append(input, output);
  (table.closest(".scroll") ?? table).before(box);
  bind([input], () => {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    const has = (/** @type {Element} */ element, /** @type {string} */ word) => Boolean(element.textContent?.toLowerCase().includes(word));
    const count = showOnly(table, (row) => words.every((word) => [...row.cells].some((cell) => has(cell, word))));
    output.value = words.length ? count : "";
    // What was found may be folded away in a cell.
    for (const fold of table.querySelectorAll("details")) {
      fold.open = words.some((word) => has(fold, word) && !has(fold.children[0], word));
    }
  });
}

/** As for --src: a whole name, with or without its domain, in which * and ? are wildcards.
 * @param {string} text @returns {(name: string) => boolean} */
function wholeName(text) {
  const source = text.trim().replace(/[.+^${}()|[\]\\]/g, "\\$&").replace(/[*…]+/g, ".*").replace(/\?/g, ".");
  const pattern = new RegExp(`^${source || ".*"}$`);
  return (name) => pattern.test(name) || (!/^\d+\./.test(name) && pattern.test(name.split(".")[0]));
}

/** @param {HTMLElement} edges @returns {void} */
function addEdgeFilters(edges) {
  const [form, table, output] = [edges.querySelector("form"), edges.querySelector("table"), edges.querySelector("output")];
  if (!form || !table || !output) return;
  makeSortable(table, "edges-order");
  form.hidden = false;
  bind([...form.querySelectorAll("input")], () => {
    const values = new FormData(form);
    const names = ["job", "src", "dest"].map((name) => wholeName(String(values.get(name))));
    const [since, until] = ["since", "until"].map((name) => Date.parse(`${values.get(name)}Z`) / 1000);
    // A bound that is not given is NaN, which excludes nothing. The last minute counts whole.
    const isInWindow = (/** @type {[number, number]} */ [first, last]) => !(last < since) && !(first >= until + 60);
    output.value = showOnly(table, (row) =>
      names.every((matches, column) => matches(row.cells[column].textContent ?? "")) &&
      JSON.parse(row.dataset.times ?? "[]").some(isInWindow));
  });
}

