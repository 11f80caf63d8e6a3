// Sorts a table by the heading that is clicked, and links the graph's boxes with the layers' rows.
for (const heading of document.querySelectorAll("th")) {
  heading.onclick = () => {
    const body = heading.closest("table").tBodies[0];
    const isFigure = heading.classList.contains("figure");
    const descends = heading.ariaSort ? heading.ariaSort === "ascending" : isFigure;
    const compare = (...rows) => {
      const [a, b] = rows.map((row) => row.cells[heading.cellIndex]);
      if (isFigure) return (a.dataset.value ?? -1) - (b.dataset.value ?? -1);
      return a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    };
    body.append(...[...body.rows].sort((a, b) => (descends ? compare(b, a) : compare(a, b))));
    for (const other of heading.parentNode.cells) other.ariaSort = null;
    heading.ariaSort = descends ? "descending" : "ascending";
  };
}

const parts = [...document.querySelectorAll("#layers [data-row]")];
function choose(row) {
  for (const part of parts) part.classList.toggle("chosen", part.dataset.row === row);
  for (const pane of document.querySelectorAll("#layers .pane")) {
    const [part, frame] = [pane.querySelector(".chosen"), pane].map((x) => x?.getBoundingClientRect());
    if (part && (part.top < frame.top + 30 || part.bottom > frame.bottom)) {
      pane.scrollTop += part.top - frame.top - frame.height / 2;
    }
  }
}
for (const part of parts) part.onclick = () => choose(part.dataset.row);
choose(document.querySelector("#layers tbody tr")?.dataset.row);
