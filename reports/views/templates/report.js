
// Filters the table of results, and opens the one that the address names beneath its row.
// Without this script, every result that is not a pass or a skip follows the table.
addEventListener("DOMContentLoaded", () => {
  const form = document.querySelector(".filters");
  const table = document.querySelector(".rows").closest("table");
  const sheet = table.parentNode;
  const rows = [...table.querySelector(".rows").rows];
  const headings = [...table.tHead.rows].at(-1).cells;
  const words = form.elements.words;
  const LINKS = "a[href^='#']";
  const links = new Map();
  for (const link of table.querySelectorAll(`.rows > tr > td ${LINKS}`)) links.set(anchorOf(link), link);
  // Laying out thousands of rows takes seconds, so they appear as the reader scrolls to them.
  const BATCH = 80;
  const more = document.querySelector(".more");
  let waiting = [];
  let opened = null;
  let filteredBy = null;
  // What the filters keep, by row. Null if they keep everything.
  let kept = null;

  function anchorOf(address) {
    try {
      return address.id || decodeURIComponent(address.hash.slice(1));
    } catch {
      return address.hash.slice(1);
    }
  }

  function cached(compute) {
    const known = new Map();
    return (key) => known.get(key) ?? known.set(key, compute(key)).get(key);
  }

  // What a filter keeps or drops: each link to a result, and each other cell that says something.
  const itemsOf = cached((row) =>
    [...row.cells].slice(1).flatMap((cell) => {
      const own = cell.firstChild?.id ? [cell.firstChild] : [...cell.querySelectorAll(LINKS)];
      return own.length || !cell.firstChild ? own : [cell];
    }),
  );

  const nameOf = cached((row) => {
    const parts = [...row.cells[0].childNodes].filter((part) => !part.classList?.contains("why"));
    return parts.map((part) => part.textContent).join("").toLowerCase();
  });

  const textOf = cached((item) => {
    const parts = [item.closest("td").textContent];
    if (item.id) {
      // Of a pass, only what it left out: its sizes and counts would match any number.
      const isPass = item.parentNode.className === "pass";
      parts.push(item.id, isPass ? item.title.match(/Not tested: .*/) : item.title);
    } else if (item.hash) {
      const section = document.getElementById(anchorOf(item));
      parts.push(anchorOf(item));
      for (const said of section?.querySelectorAll("h3, .cause, .said, .command code") ?? []) parts.push(said.textContent);
    }
    return parts.join(" ").toLowerCase();
  });

  // A select named X looks at data-X of the link, its cell, its row or its column, or else at classes.
  function has(item, name, value) {
    const cell = item.closest("td");
    const row = cell.parentNode;
    const stated = item.dataset[name] ?? cell.dataset[name] ?? row.dataset[name] ?? headings[cell.cellIndex]?.dataset[name];
    return ` ${stated ?? `${cell.className} ${row.className}`} `.includes(` ${value} `);
  }

  function filter() {
    const given = [...new FormData(form)].filter(([, value]) => value.trim());
    if (filteredBy === JSON.stringify(given)) return;
    filteredBy = JSON.stringify(given);
    const chosen = given.filter(([name]) => name !== "words");
    const wanted = words.value.toLowerCase().split(/\s+/).filter(Boolean);
    const keptIn = (row) => {
      const rest = wanted.filter((word) => !nameOf(row).includes(word));
      return itemsOf(row).filter(
        (item) => chosen.every(([name, value]) => has(item, name, value)) && rest.every((word) => textOf(item).includes(word)),
      );
    };
    kept = given.length ? new Map(rows.map((row) => [row, keptIn(row)])) : null;
    const matching = rows.filter((row) => !kept || kept.get(row).length);
    const first = new Set(matching.slice(0, BATCH));
    for (const row of rows) if (!row.hidden && !first.has(row)) row.hidden = true;
    for (const link of table.querySelectorAll(".unmatched")) link.classList.remove("unmatched");
    waiting = [...matching];
    reveal(BATCH);
    const results = kept ? [...kept.values()].flat().filter((item) => item.hash).length : links.size;
    const ofRows = `${kept ? `${matching.length.toLocaleString("en-US")} of ` : ""}${counted(rows.length, "row")}`;
    form.querySelector("output").value = "countsResults" in table.dataset ? `${counted(results, "result")} in ${ofRows}` : ofRows;
    document.querySelector(".nothing").hidden = matching.length > 0 || !kept;
  }

  function isKept(link) {
    return !kept || kept.get(link.closest("tr")).includes(link);
  }

  function reveal(count) {
    for (const row of waiting.splice(0, count)) {
      if (row.hidden) row.hidden = false;
      for (const item of kept ? itemsOf(row) : []) if (item.hash && !isKept(item)) item.classList.add("unmatched");
    }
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

  // A replay command is for the folder where the check ran. If the report has been moved since, or
  // lies outside that folder, only its whole path leads to the saved input.
  function mendPath(command) {
    const { here, file } = command.dataset;
    if (!file || location.protocol !== "file:") return;
    const folder = anchorOf({ hash: `#${location.pathname.replace(/\/[^/]*$/, "")}` });
    if (folder.endsWith(`/${here}`)) return;
    const path = `${folder}/${file}`;
    const quoted = /[^\w@%+=:,./-]/.test(path) ? `'${path.replaceAll("'", `'"'"'`)}'` : path;
    command.querySelector("code").textContent = `bitparity replay ${quoted}`;
  }

  function addCopyButtons(part) {
    for (const command of part.querySelectorAll(".command")) {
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

  function open(link) {
    const row = link.closest("tr");
    reveal(waiting.indexOf(row) + 1);
    const section = link.id ? plainSection(link) : document.getElementById(anchorOf(link));
    if (!section.querySelector(".close")) {
      section.querySelector("h3").after(element("button", { className: "close", onclick: dismiss }, "Close"));
      addCopyButtons(section);
    }
    section.tabIndex = -1;
    const place = new Comment();
    section.before(place);
    const cell = element("td", { colSpan: row.cells.length }, section);
    opened = { link, section, place, holder: element("tr", { className: "opened" }, cell) };
    row.after(opened.holder);
    link.ariaExpanded = "true";
  }

  function close() {
    if (!opened) return;
    opened.place.replaceWith(opened.section);
    opened.holder.remove();
    opened.link.ariaExpanded = "false";
    opened = null;
  }

  function dismiss() {
    opened?.link.focus();
    close();
    history.replaceState(null, "", location.href.split("#")[0]);
    history.scrollRestoration = "auto";
  }

  function unknownId(anchor) {
    const kernel = anchor.replace(/:[^:]*$/, "");
    const start = [anchor, kernel, anchor.split(":")[0]].find((each) => [...links.keys()].some((id) => id.includes(each)));
    const search = start ? [" ", element("a", { href: `?${new URLSearchParams({ words: start })}` }, `Show those of ${start}.`)] : [];
    return element("span", {}, `No result here has the id “${anchor}”.`, ...search);
  }

  // Draws what the address says.
  function show(notices) {
    close();
    filter();
    document.documentElement.classList.add("ready");
    const anchor = anchorOf(location);
    const link = links.get(anchor);
    if (link && kept && !kept.get(link.closest("tr")).length) {
      form.reset();
      history.replaceState(null, "", location.pathname + location.hash);
      filter();
    }
    if (anchor && !link && !document.getElementById(anchor)) notices.push(unknownId(anchor));
    const notice = document.querySelector(".notice");
    notice.replaceChildren(...notices.flatMap((each) => [each, " "]));
    // The browser would scroll to where the reader was, among rows that are not there yet.
    history.scrollRestoration = anchor ? "manual" : "auto";
    if (notices.length) notice.scrollIntoView({ block: "nearest" });
    if (!link) return;
    open(link);
    opened.section.focus({ preventScroll: true });
    opened.holder.scrollIntoView({ block: "nearest" });
    opened.holder.previousSibling.scrollIntoView({ block: "nearest" });
    link.scrollIntoView({ block: "nearest", inline: "nearest" });
    if (!sheet.classList.contains("fits")) sheet.scrollIntoView({ block: "nearest" });
  }

  function neighbour(link, key) {
    const row = link.closest("tr");
    const inRow = itemsOf(row).filter((item) => item.hash);
    const step = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
    if (key === "ArrowLeft" || key === "ArrowRight") return inRow[inRow.indexOf(link) + step];
    const column = link.closest("td").cellIndex;
    for (let at = rows.indexOf(row) + step; rows[at]; at += step) {
      const found = !rows[at].hidden && rows[at].cells[column]?.querySelector(LINKS);
      if (found) return found;
    }
  }

  const nearEnd = new IntersectionObserver(
    (entries) => {
      if (!entries.at(-1).isIntersecting) return;
      reveal(BATCH);
      // On a tall screen the end may still be near.
      nearEnd.unobserve(more);
      nearEnd.observe(more);
    },
    { rootMargin: "400px", scrollMargin: "400px" },
  );
  nearEnd.observe(more);
  more.addEventListener("click", () => reveal(Infinity));
  addEventListener("beforeprint", () => {
    const link = opened?.link;
    close();
    reveal(Infinity);
    for (const folded of document.querySelectorAll("details:not(.input)")) folded.open = true;
    for (const [anchor, each] of links) {
      if (!each.id) document.getElementById(anchor)?.classList.toggle("filtered-out", !isKept(each));
    }
    if (link) addEventListener("afterprint", () => opened || open(link), { once: true });
  });
  addEventListener("click", (event) => {
    const link = event.target.closest(LINKS);
    if (!link || !links.has(anchorOf(link)) || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    if (link === opened?.link && link.hash === location.hash) return dismiss();
    if (link.hash !== location.hash) history.pushState(null, "", link.hash);
    show([]);
  });
  addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (key === "Escape" && target !== words) dismiss();
    else if (key === "/" && target !== words) words.focus();
    else if (key === "ArrowDown" && target === words) [...links.values()].find((link) => isKept(link))?.focus();
    else if (key.startsWith("Arrow") && target.hash && target.matches(".rows > :not(.opened) > td a")) neighbour(target, key)?.focus();
    else return;
    event.preventDefault();
  });

  document.querySelectorAll(".command").forEach(mendPath);
  addCopyButtons(document.querySelector("header"));
  // Tab stops at whatever needs attention, and at the first cell so that the arrows have a start.
  links.values().next().value?.removeAttribute("tabindex");
  // Before the rows are shown, so that they are laid out once.
  fit(sheet);
  keepInAddress(form, show);
  const failure = table.querySelector(`.rows td.fail ${LINKS}`);
  if (!location.hash && rows.length <= 3 && failure && isKept(failure)) open(failure);
});
