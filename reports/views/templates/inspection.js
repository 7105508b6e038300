
// Shows one of the inspection's tables, filtered, and sorted by any column.
addEventListener("DOMContentLoaded", () => {
  const form = document.querySelector(".filters");
  const { words, table, tensor, sort } = form.elements;
  const headings = [...document.querySelectorAll("[data-sort]")];
  // These tables have the same rows, so a column of one orders them all.
  const bodies = [...document.querySelectorAll(".sorts > tbody")];
  const original = new Map(bodies.map((body) => [body, [...body.rows]]));
  let sortedBy = "";

  // The largest first. NaN, inf and a refusal come before any number.
  function reorder(heading) {
    const values = original.get(heading?.closest("table").tBodies[0] ?? bodies[0]).map((row) => {
      const cell = heading && row.cells[heading.cellIndex];
      const value = cell ? Number(cell.dataset.value ?? cell.textContent) : 0;
      return Number.isNaN(value) ? Number.MAX_VALUE : value;
    });
    const order = [...values.keys()].sort((a, b) => values[b] - values[a]);
    for (const [body, rows] of original) for (const at of order) body.append(rows[at]);
    for (const each of headings) each.ariaSort = each === heading ? "descending" : null;
  }

  function show(notices) {
    const heading = headings.find((each) => each.dataset.sort === sort.value);
    if (sort.value !== sortedBy) reorder(heading);
    sortedBy = sort.value;
    const wanted = words.value.toLowerCase().split(/\s+/).filter(Boolean);
    for (const section of document.querySelectorAll("[data-table]")) {
      const rows = [...section.querySelector("tbody").rows];
      for (const row of rows) {
        const name = row.cells[0].textContent.toLowerCase();
        row.hidden = ![row.dataset.tensor, ""].includes(tensor.value) || !wanted.every((word) => name.includes(word));
      }
      if (section.classList.toggle("unchosen", section.dataset.table !== table.value)) continue;
      const shown = rows.filter((row) => !row.hidden).length.toLocaleString("en-US");
      form.querySelector("output").value = `${shown} of ${counted(rows.length, "row")}`;
      if (section.contains(heading)) bringIntoView(heading);
    }
    document.querySelector(".notice").textContent = notices.join(" ");
  }

  function bringIntoView(heading) {
    const sheet = heading.closest(".sheet");
    const hiddenPart = heading.getBoundingClientRect().right - sheet.getBoundingClientRect().right;
    const coveredPart = heading.parentNode.cells[0].getBoundingClientRect().right - heading.getBoundingClientRect().left;
    sheet.scrollBy(Math.max(hiddenPart, 0) - Math.max(coveredPart, 0), 0);
  }

  for (const heading of headings) {
    heading.addEventListener("click", () => {
      sort.value = sort.value === heading.dataset.sort ? "" : heading.dataset.sort;
      sort.dispatchEvent(new Event("input", { bubbles: true }));
    });
  }
  keepInAddress(form, show);
});
