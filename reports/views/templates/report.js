// Filters the table, and opens the result that the address names beneath its row.
// Without this script, every result that is not a pass or a skip follows the table.
"use strict";
document.documentElement.classList.add("scripted");

addEventListener("DOMContentLoaded", () => {
  const form = document.querySelector(".filters");
  const table = document.querySelector(".sheet > table");
  const rows = [...table.querySelector(".rows").rows];
  const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  const words = form.elements.words;
  const links = new Map();
  for (const link of table.querySelectorAll(".rows > tr > td a")) links.set(link.id || anchorOf(link), link);
  // Laying out thousands of rows takes seconds, so they appear as the reader scrolls to them.
  const BATCH = 150;
  const more = document.querySelector(".more");
  let waiting = [];
  let opened = null;

  function anchorOf(address) {
    try {
      return decodeURIComponent(address.hash.slice(1));
    } catch {
      return "";
    }
  }

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  const searchable = new Map();
  function textOf(row) {
    if (!searchable.has(row)) {
      const parts = [row.textContent];
      for (const link of row.querySelectorAll(":scope > td a")) {
        parts.push(link.id || anchorOf(link));
        if (link.id) continue;
        const said = document.getElementById(anchorOf(link))?.querySelectorAll(".cause, pre, .command code");
        for (const each of said ?? []) parts.push(each.textContent);
      }
      searchable.set(row, parts.join(" ").toLowerCase());
    }
    return searchable.get(row);
  }

  function hasStatus(cell, status) {
    if (status === "failing") return cell.classList.contains("fail");
    return status ? (cell.dataset.status ?? cell.className) === status : cell.firstChild !== null;
  }

  function filter() {
    close();
    const { status, check, family, show } = Object.fromEntries(new FormData(form));
    const wanted = words.value.toLowerCase().split(/\s+/).filter(Boolean);
    const column = check ? headings.indexOf(check, 2) : 0;
    const matching = rows.filter((row) => {
      const cells = column ? [row.cells[column]] : status ? [...row.cells] : [row.cells[0]];
      return (
        (!family || row.dataset.family === family) &&
        (!show || row.classList.contains(show)) &&
        cells.some((cell) => hasStatus(cell, status)) &&
        wanted.every((word) => textOf(row).includes(word))
      );
    });
    const first = new Set(matching.slice(0, BATCH));
    for (const row of rows) if (row.hidden === first.has(row)) row.hidden = !row.hidden;
    waiting = matching.slice(BATCH);
    more.hidden = !waiting.length;
    form.querySelector("output").value = `${matching.length} of ${rows.length} rows`;
    document.querySelector(".nothing").hidden = matching.length > 0;
  }

  function reveal(count) {
    for (const row of waiting.splice(0, count)) row.hidden = false;
    more.hidden = !waiting.length;
  }

  // A pass or a skip has no section of its own, which keeps the page small.
  function plainSection(link) {
    const cell = link.closest("td");
    return element(
      "section",
      { className: cell.className === "pass" ? "result good" : "result" },
      element("h3", {}, element("a", { href: link.hash }, cell.className), " ", link.id),
      element("p", {}, link.title),
      element("p", { className: "quiet" }, cell.parentNode.dataset.about),
    );
  }

  function addButtons(section) {
    const closer = element("button", { className: "close", onclick: dismiss }, "Close");
    section.querySelector("h3").after(closer);
    for (const command of section.querySelectorAll(".command")) {
      const button = element("button", {}, "Copy");
      button.ariaLabel = `Copy: ${command.firstChild.textContent}`;
      button.onclick = async () => {
        const code = command.querySelector("code");
        getSelection().selectAllChildren(code);
        try {
          await navigator.clipboard.writeText(code.textContent);
          button.textContent = "Copied";
        } catch {
          button.textContent = "Selected";
        }
      };
      command.append(button);
    }
  }

  function open(anchor) {
    close();
    const link = links.get(anchor);
    if (!link) return;
    const row = link.closest("tr");
    if (row.hidden && !waiting.includes(row)) {
      form.reset();
      filter();
    }
    reveal(waiting.indexOf(row) + 1);
    const section = link.id ? plainSection(link) : document.getElementById(anchor);
    if (!section.querySelector(".close")) addButtons(section);
    section.tabIndex = -1;
    const cell = element("td", { colSpan: headings.length }, section);
    opened = { link, section, holder: element("tr", { className: "opened" }, cell) };
    row.after(opened.holder);
    link.ariaExpanded = "true";
  }

  function close() {
    if (!opened) return;
    if (!opened.link.id) document.querySelector(".details").append(opened.section);
    opened.holder.remove();
    opened.link.ariaExpanded = "false";
    opened = null;
  }

  function dismiss() {
    opened?.link.focus();
    close();
    history.replaceState(null, "", location.href.split("#")[0]);
  }

  function follow() {
    open(anchorOf(location));
    if (!opened) return;
    opened.section.focus({ preventScroll: true });
    opened.holder.scrollIntoView({ block: "nearest" });
    opened.link.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  function neighbour(link, key) {
    const row = link.closest("tr");
    const inRow = (each) => [...each.querySelectorAll(":scope > td a")];
    const step = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
    if (key === "ArrowLeft" || key === "ArrowRight") return inRow(row)[inRow(row).indexOf(link) + step];
    const column = link.closest("td").cellIndex;
    for (let at = rows.indexOf(row) + step; rows[at]; at += step) {
      const found = !rows[at].hidden && rows[at].cells[column].querySelector("a");
      if (found) return found;
    }
  }

  new IntersectionObserver(([entry]) => entry.isIntersecting && reveal(BATCH), { rootMargin: "800px" }).observe(more);
  more.addEventListener("click", () => reveal(Infinity));
  addEventListener("beforeprint", () => reveal(Infinity));
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("hashchange", follow);
  table.addEventListener("click", (event) => {
    const link = event.target.closest("a");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    if (link === opened?.link && link.hash === location.hash) return dismiss();
    if (link.hash !== location.hash) history.pushState(null, "", link.hash);
    follow();
  });
  addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (key === "Escape" && target !== words) dismiss();
    else if (key === "/" && target !== words) words.focus();
    else if (key === "ArrowDown" && target === words) rows.find((row) => !row.hidden)?.querySelector("td a")?.focus();
    else if (key.startsWith("Arrow") && target.hash && links.get(anchorOf(target)) === target) neighbour(target, key)?.focus();
    else return;
    event.preventDefault();
  });

  // Tab stops at whatever needs attention, and at the first cell so that the arrows have a start.
  links.values().next().value?.removeAttribute("tabindex");
  filter();
  document.documentElement.classList.add("ready");
  if (location.hash) follow();
  else if (rows.length <= 3) open(anchorOf(table.querySelector(".rows td.fail a") ?? location));
});
