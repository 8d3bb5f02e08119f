// @ts-check
// Live ages, and the start of everything else.

const MIN_ROWS_TO_SEARCH = 10;
const OUTDATED_MINUTES = 24 * 60;

/** @returns {void} */
function updateAges() {
  for (const time of document.querySelectorAll("time")) {
    const minutes = Math.floor((Date.now() - Date.parse(time.dateTime)) / 60000);
    const [hours, days] = [Math.floor(minutes / 60), Math.floor(minutes / 1440)];
    time.textContent = minutes < 1 ? "just now" : hours < 2 ? `${minutes} min ago` : days < 2 ? `${hours} h ago` : `${days} days ago`;
    if (time.parentElement?.id === "outdated") time.parentElement.hidden = minutes < OUTDATED_MINUTES;
  }
}

for (const table of document.querySelectorAll("table")) {
  const name = table.dataset.name;
  if (name && table.rows.length > 2) makeSortable(table, `${name}-order`);
  if (name && table.rows.length > MIN_ROWS_TO_SEARCH) addSearch(table, `${name}-search`);
}
const [edges, pastMaps] = ["edges", "past-maps"].map((id) => document.getElementById(id));
if (edges) addEdgeFilters(edges);
if (pastMaps) addTimeChoice(pastMaps);
bind([.../** @type {NodeListOf<HTMLInputElement>} */ (document.querySelectorAll("[name=range]"))], () => {});

const tip = document.body.appendChild(Object.assign(document.createElement("div"), { id: "tip", hidden: true }));
for (const map of /** @type {NodeListOf<HTMLElement>} */ (document.querySelectorAll("[data-values]"))) addHover(map, tip);
addEventListener("scroll", () => (tip.hidden = true));
updateAges();
setInterval(updateAges, 60000);
