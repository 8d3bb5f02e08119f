// @ts-check
// The page is whole without its scripts. This one keeps each control's value in the address, so that a link, a reload
// and the Back button all show the same thing.
"use strict";

/** @type {(() => void)[]} */
const readers = [];
let lastChanged = "";

/** @param {string} name @returns {string} */
function stored(name) {
  return new URLSearchParams(location.search).get(name) ?? "";
}

/** Typing in one field is one step of the browser's history. @param {string} name @param {string} value @returns {void} */
function store(name, value) {
  const url = new URL(location.href);
  value ? url.searchParams.set(name, value) : url.searchParams.delete(name);
  name === lastChanged ? history.replaceState(null, "", url) : history.pushState(null, "", url);
  lastChanged = name;
}

/** Calls `show` now, and whenever the address or one of the inputs changes.
 * @param {HTMLInputElement[]} inputs @param {() => void} show @returns {void} */
function bind(inputs, show) {
  for (const input of inputs) {
    input.form?.addEventListener("submit", (event) => event.preventDefault());
    input.addEventListener("change", () => (lastChanged = ""));
    input.addEventListener("input", () => {
      store(input.name, input.value);
      show();
    });
  }
  follow(() => {
    for (const input of inputs) {
      const value = stored(input.name);
      if (input.type === "radio") input.checked = value ? input.value === value : input.defaultChecked;
      else input.value = value;
      if (value) input.closest("details")?.setAttribute("open", "");
    }
    show();
  });
}

/** @param {() => void} read @returns {void} */
function follow(read) {
  readers.push(read);
  read();
}

addEventListener("popstate", () => {
  lastChanged = "";
  readers.forEach((read) => read());
});

