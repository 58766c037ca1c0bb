// A table that is wider than the screen says so, as on the boards' pages.
addEventListener("load", () => {
  for (const box of document.querySelectorAll(".table-wrapper")) {
    const cue = Object.assign(document.createElement("div"), { className: "cue", textContent: "Scroll sideways for more →" });
    box.before(cue);
    new ResizeObserver(() => { cue.hidden = box.scrollWidth <= box.clientWidth + 1; }).observe(box);
  }
});
