// @ts-check
// The heat maps: what is under the pointer, and which map shows a given time.

const LATENCY_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
/** @type {Record<string, string>} */
const SYMBOLS = { "!": "failed", "~": "degraded", ".": "ok", "?": "could not run" };

/** `row` is as a result has it. @param {string} row @param {number} column @returns {string} */
function describeCell(row, column) {
  const symbol = row.replace(/(\d+)(\D)/g, (_, count, one) => one.repeat(Number(count)))[column] ?? "-";
  const level = LATENCY_LETTERS.indexOf(symbol);
  if (level < 0) return SYMBOLS[symbol] ?? "not probed";
  const microseconds = Number((10 * 1.25 ** level).toPrecision(2));
  return `ok, about ${microseconds < 1000 ? `${microseconds} µs` : `${microseconds / 1000} ms`}`;
}

/** @param {HTMLElement} map @param {HTMLElement} tip @returns {void} */
function addHover(map, tip) {
  const point = (/** @type {PointerEvent} */ event) => {
    const names = map.closest("figure")?.dataset.names?.split("\n") ?? [];
    const square = map.querySelector("svg > rect")?.getBoundingClientRect();
    if (!square) return;
    const column = Math.floor(((event.clientX - square.left) / square.width) * names.length);
    const row = Math.floor(((event.clientY - square.top) / square.height) * names.length);
    tip.hidden = !(column in names && row in names);
    tip.textContent = `${names[row]} → ${names[column]}: ${describeCell(map.dataset.values?.split(" ")[row] ?? "", column)}`;
    tip.style.top = `${event.clientY + 18}px`;
    tip.style.left = `${Math.max(0, Math.min(event.clientX, innerWidth - 330))}px`;
  };
  map.addEventListener("pointermove", point);
  map.addEventListener("pointerdown", point);
  map.addEventListener("mouseleave", () => (tip.hidden = true));
}

/** @param {HTMLElement} element @returns {number[]} */
function runsOf(element) {
  return element.dataset.runs?.split(" ").filter(Boolean).map(Number) ?? [];
}

/** Returns the map of an incident at that time, or else of the last run before it, and a sentence about it.
 * @param {HTMLElement} all @param {number} second @returns {[Element | undefined, string]} */
function mapAt(all, second) {
  const maps = /** @type {HTMLElement[]} */ ([...all.querySelectorAll(".past-map")]);
  const covers = (/** @type {[number, number]} */ [from, to]) => from <= second && second <= to;
  const ofIncident = maps.find((map) => JSON.parse(map.dataset.incidents ?? "[]").some(covers));
  if (ofIncident) return [ofIncident, "An incident was under way then."];
  const run = runsOf(all).findLast((started) => started <= second);
  if (run === undefined) return [undefined, "No run had started by then."];
  const ofRun = maps.find((map) => runsOf(map).includes(run));
  const started = `${new Date(run * 1000).toISOString().slice(0, 19).replace("T", " ")} UTC`;
  return [ofRun, `The last run before that started at ${started}.${ofRun ? "" : " Its map is not on this page: use --until."}`];
}

/** @param {HTMLElement} all @returns {void} */
function addTimeChoice(all) {
  const [form, input, output] = [all.querySelector("form"), all.querySelector("input"), all.querySelector("output")];
  if (!form || !input || !output) return;
  form.hidden = false;
  bind([input], () => {
    const second = Date.parse(`${input.value}Z`) / 1000;
    const [chosen, sentence] = Number.isNaN(second) ? [undefined, ""] : mapAt(all, second);
    output.value = sentence;
    for (const map of /** @type {NodeListOf<HTMLElement>} */ (all.querySelectorAll(".past-map"))) {
      map.style.display = !sentence ? "" : map === chosen ? "block" : "none";
    }
  });
  // A link to a map takes over from a chosen time.
  addEventListener("hashchange", () => {
    if (!location.hash.startsWith("#map-") || !input.value) return;
    lastChanged = input.name;
    store(input.name, "");
    readers.forEach((read) => read());
    document.getElementById(location.hash.slice(1))?.scrollIntoView();
  });
}

