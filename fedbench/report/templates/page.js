for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => {
    const body = header.closest("table").tBodies[0];
    // The first click puts the best first.
    const sign = { ascending: -1, descending: 1 }[header.getAttribute("aria-sort")] ?? ("higher" in header.dataset ? -1 : 1);
    const text = row => row.cells[header.cellIndex].textContent;
    const number = row => (text(row) === "same" ? 0 : parseFloat(text(row).replace(/^[=<]/, "").replaceAll(",", "")));
    const rows = [...body.rows].sort((a, b) => {
      const x = number(a), y = number(b);
      if (isNaN(x) && isNaN(y)) return !text(a) - !text(b) || sign * text(a).localeCompare(text(b));
      // Cells with no number stay at the bottom in both directions.
      return isNaN(x) ? 1 : isNaN(y) ? -1 : sign * (x - y);
    });
    body.append(...rows);
    for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  });
}
for (const filter of document.querySelectorAll(".filter")) {
  filter.hidden = false;
  filter.addEventListener("input", event => {
    const words = event.target.value.toLowerCase().split(" ");
    for (const row of filter.parentNode.querySelector("tbody").rows) {
      const text = [...row.cells].map(cell => cell.textContent.toLowerCase()).join(" ");
      row.hidden = !words.every(word => text.includes(word));
    }
  });
}
for (const box of document.querySelectorAll(".scroll")) {
  const cue = Object.assign(document.createElement("div"), { className: "cue", textContent: "Scroll sideways for more →" });
  const update = () => { cue.hidden = box.scrollWidth <= box.clientWidth + 1; };
  box.before(cue);
  update();
  addEventListener("load", update);
  addEventListener("resize", update);
}
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach(terms => { terms.open = true; }));
