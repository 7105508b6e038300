// What every page does: its tables keep their names in view, and its controls live in the address.
"use strict";
document.documentElement.classList.add("scripted");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function counted(count, noun) {
  return `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;
}

// The address is the one state of the form's named controls. A change is written there, and `show`
// draws whatever it holds: at the start, after a change, and after Back or Forward. `show` is given
// the sentences that the reader must see.
function keepInAddress(form, show) {
  const controls = [...form.elements].filter((control) => control.name);
  const defaults = new Map(controls.map((control) => [control, control.options?.[0].value ?? ""]));
  let typing = false;

  function read() {
    const given = new URLSearchParams(location.search);
    const notices = [];
    for (const control of controls) {
      const value = given.get(control.name) || defaults.get(control);
      if (control.value !== value) control.value = value;
      if (control.options && control.selectedIndex < 0) {
        control.selectedIndex = 0;
        notices.push(`This page has no ${control.name} “${value}”, so that part of the address is ignored.`);
      }
    }
    show(notices);
  }

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    const changed = controls.filter((control) => control.value !== defaults.get(control));
    const address = new URL(location);
    address.search = new URLSearchParams(changed.map((control) => [control.name, control.value]));
    address.hash = "";
    // Back undoes a whole search, not its last letter.
    const isText = !target.options;
    history[typing && isText ? "replaceState" : "pushState"](null, "", address);
    typing = isText;
    show([]);
  });
  form.addEventListener("focusout", () => (typing = false));
  addEventListener("popstate", () => {
    typing = false;
    read();
  });
  read();
}

function fit(sheet) {
  sheet.classList.toggle("fits", sheet.querySelector("table").offsetWidth <= sheet.offsetWidth);
}

addEventListener("DOMContentLoaded", () => {
  const resized = new ResizeObserver((entries) => requestAnimationFrame(() => entries.forEach(({ target }) => fit(target))));
  for (const sheet of document.querySelectorAll(".sheet")) resized.observe(sheet);
});
