const WORDS = { same: 0, win: 1, tie: 0, loss: -1 };
function number(text) {
  const tally = text.match(/^(\d+)\/(\d+)\/(\d+)$/);
  // Wins less losses, and then wins.
  if (tally) return tally[1] - tally[3] + tally[1] / 1e6;
  return WORDS[text] ?? parseFloat(text.replace(/^[=<]/, "").replace("−", "-").replaceAll(",", ""));
}
for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => {
    const body = header.closest("table").tBodies[0];
    // The first click puts the best first.
    const sign = { ascending: -1, descending: 1 }[header.getAttribute("aria-sort")] ?? ("higher" in header.dataset ? -1 : 1);
    const text = row => row.cells[header.cellIndex].textContent;
    const rows = [...body.rows].sort((a, b) => {
      const x = number(text(a)), y = number(text(b));
      if (isNaN(x) && isNaN(y)) return !text(a) - !text(b) || sign * text(a).localeCompare(text(b));
      // Cells with no number stay at the bottom in both directions.
      return isNaN(x) ? 1 : isNaN(y) ? -1 : sign * (x - y);
    });
    body.append(...rows);
    for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  });
}
const MOST_ROWS = 60;
for (const box of document.querySelectorAll(".scroll")) {
  const rows = [...box.querySelectorAll("tbody tr")];
  const filter = box.parentNode.querySelector(".filter"), input = filter?.querySelector("input");
  const cue = Object.assign(document.createElement("div"), { className: "cue" });
  const update = () => {
    const shown = rows.filter(row => !row.hidden).length, tall = shown > MOST_ROWS;
    box.classList.toggle("tall", tall);
    const wide = box.firstElementChild.offsetWidth > box.clientWidth + 1;
    // Outside a scrolling box, the header stays in view as the page scrolls.
    box.classList.toggle("fits", !tall && !wide);
    const down = `Scroll down in the table for all ${shown.toLocaleString("en")} rows ↓`;
    cue.textContent = [tall && down, wide && "Scroll sideways for more →"].filter(Boolean).join(" ");
    cue.hidden = !cue.textContent;
  };
  box.before(cue);
  update();
  addEventListener("load", update);
  addEventListener("resize", update);
  if (!filter) continue;
  filter.hidden = false;
  input.addEventListener("input", () => {
    const words = input.value.toLowerCase().split(" ");
    for (const row of rows) {
      const text = [...row.cells].map(cell => cell.textContent.toLowerCase()).join(" ");
      row.hidden = !words.every(word => text.includes(word));
    }
    const shown = rows.filter(row => !row.hidden).length;
    box.parentNode.querySelector(".matches").textContent = shown === rows.length ? ""
      : shown ? `Filtered by “${input.value}”: ${shown} of ${rows.length} rows.`
      : `None of the ${rows.length} rows matches “${input.value}”.`;
    update();
  });
}
addEventListener("beforeprint", () => {
  const closed = document.querySelectorAll("details:not([open])");
  closed.forEach(terms => { terms.open = true; });
  addEventListener("afterprint", () => closed.forEach(terms => { terms.open = false; }), { once: true });
});
