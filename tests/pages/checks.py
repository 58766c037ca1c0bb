"""What every page must satisfy in a browser: at a desk, on a phone and on paper."""

from axe_playwright_python.sync_playwright import Axe

A4 = 718
"""Its printable width, in pixels."""
VIEWS = ((1280, "screen"), (390, "screen"), (A4, "print"))

# Each script returns a list of faults.
CUT_OFF = """() => [...document.querySelectorAll("nav *, main :not(tr, tr *), thead *")].filter(element => {
  if (element.getBoundingClientRect().right <= innerWidth + 1) return false;
  const box = element.closest(".scroll");
  return !(box && getComputedStyle(box).overflowX === "auto" && /sideways/.test(box.previousElementSibling.innerText)
    && box.previousElementSibling.offsetHeight);
}).map(element => element.outerHTML.slice(0, 80))"""
HIDDEN_ROWS = """() => [...document.querySelectorAll("table")].filter(table => {
  const box = table.parentNode, rows = [...table.tBodies[0].rows], shown = rows.filter(row => !row.hidden);
  const notes = [...box.parentNode.querySelectorAll(".cue, .matches")].filter(note => note.offsetHeight);
  const says = count => notes.some(note => note.textContent.replaceAll(",", "").includes(`${count} rows`));
  const clipped = getComputedStyle(box).overflowY !== "visible" && table.offsetHeight > box.clientHeight + 1;
  return (clipped && !says(shown.length)) || (shown.length < rows.length && !says(rows.length));
}).map(table => table.tHead.textContent)"""
BROKEN_NUMBERS = """() => {
  const broken = [], range = document.createRange();
  const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  for (let node; (node = texts.nextNode());) {
    if (node.parentElement.closest("pre, svg, details:not([open])")) continue;
    // Digits within a word, as in a hash or an address, are no number.
    for (const found of node.data.matchAll(/(?<=^|[\\s[(=])[-+−]?\\d([\\d.,/]*\\d)?(e[-+]\\d+)?%?(?![\\w/])/g)) {
      range.setStart(node, found.index);
      range.setEnd(node, found.index + found[0].length);
      if (new Set([...range.getClientRects()].filter(part => part.width).map(part => part.top)).size > 1)
        broken.push(found[0]);
    }
  }
  return broken;
}"""
# A plot's text is 9 points, and its width in inches is what its least width was made from.
SMALL_TEXT = """least => [
  ...[...document.images].map(image => image.width / (parseFloat(image.style.minWidth) / 80) * 9 / 72),
  ...[...document.querySelectorAll("table")].map(table => parseFloat(getComputedStyle(table).fontSize)),
].filter(pixels => !(pixels >= least))"""
RAW_BACKTICKS = """() => [...document.querySelectorAll("main :is(h1, h2, h3, p, th, td, dd, figcaption, .caption)")]
  .map(element => element.textContent).filter(text => text.includes("`"))"""
# Each plot is laid out in the page itself, where its texts can be measured. Slanted ones need their true corners.
OVERPRINTED = """() => {
  const stage = document.body.appendChild(document.createElement("div")), faults = [];
  for (const image of document.querySelectorAll('img[src^="data:image/svg"]')) {
    const bytes = Uint8Array.from(atob(image.src.split(",")[1]), letter => letter.charCodeAt(0));
    stage.append(new DOMParser().parseFromString(new TextDecoder().decode(bytes), "image/svg+xml").documentElement);
  }
  const apart = (a, b) => [[a[0], a[1]], [a[1], a[2]], [b[0], b[1]], [b[1], b[2]]].some(([from, to]) => {
    const [p, q] = [a, b].map(box => box.map(at => at.x * (to.y - from.y) - at.y * (to.x - from.x)));
    return Math.max(...p) <= Math.min(...q) || Math.max(...q) <= Math.min(...p);
  });
  for (const plot of document.querySelectorAll("svg")) {
    const labels = [...plot.querySelectorAll("text")].filter(text => text.textContent.trim()).map(text => {
      // A line's box is higher than its letters.
      const { x, y, width, height } = text.getBBox(), top = y + 0.2 * height, bottom = y + 0.85 * height;
      const matrix = text.getScreenCTM(), ends = [[x, top], [x + width, top], [x + width, bottom], [x, bottom]];
      const corners = ends.map(at => new DOMPoint(...at).matrixTransform(matrix));
      const { left, right, top: above, bottom: below } = text.getBoundingClientRect();
      return { text: text.textContent, corners, left, right, above, below };
    });
    const frame = plot.getBoundingClientRect();
    labels.forEach((a, place) => {
      if (a.left < frame.left - 2 || a.right > frame.right + 2) faults.push(`${a.text} | the edge`);
      for (const b of labels.slice(0, place)) {
        const near = a.left < b.right && b.left < a.right && a.above < b.below && b.above < a.below;
        if (near && !apart(a.corners, b.corners)) faults.push(`${b.text} | ${a.text}`);
      }
    });
  }
  stage.remove();
  return faults;
}"""
# Chromium repeats a table's header on each sheet only then, and leaves a button blank there.
UNREPEATED_HEADERS = """() => [...document.querySelectorAll("thead")].filter(head =>
  getComputedStyle(head).breakInside !== "avoid" || getComputedStyle(head).display !== "table-header-group"
  || [...head.querySelectorAll("button")].some(button => getComputedStyle(button).display !== "contents")
).map(head => head.textContent)"""


def show(page, width, media):
    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("dispatchEvent(new Event('resize'))")


def faults_of(page):
    """Return what is wrong with the open page, by the kind of fault. A plot's labels can be checked only in SVG."""
    found = {"raw backticks": page.evaluate(RAW_BACKTICKS), "overprinted": page.evaluate(OVERPRINTED)}
    for width, media in VIEWS:
        show(page, width, media)
        checks = {"cut off": CUT_OFF, "hidden rows": HIDDEN_ROWS, "broken numbers": BROKEN_NUMBERS}
        checks |= {"small text": SMALL_TEXT} | ({"headers": UNREPEATED_HEADERS} if media == "print" else {})
        least = 7 if media == "print" else 9.9
        found |= {f"{name} at {width}": page.evaluate(script, least) for name, script in checks.items()}
    return {kind: faults[:5] for kind, faults in found.items() if faults}


def assert_usable(page, path, *, axe=True):
    """`axe` adds the checks of accessibility, which take seconds on a page with long tables."""
    page.goto(path.as_uri())
    faults = faults_of(page)
    assert not faults, faults
    show(page, 390, "screen")
    found = Axe().run(page).response["violations"] if axe else []
    serious = [(one["id"], one["nodes"][0]["html"]) for one in found if one["impact"] in ("serious", "critical")]
    assert not serious, serious
