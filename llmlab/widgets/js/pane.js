// Shows the HTML that Python draws, and reports which [data-pick] element was chosen.

const SCROLLERS = ".strip, .text, .scroll, .wide";

const groupOf = (item) => [...item.parentElement.querySelectorAll(":scope > [data-pick]")];

// A pager's button leads to another page each time, but is still the same button. And two things
// may make the same pick, as a token and its row in a table do.
const placeOf = ({ tagName, dataset: { pick } }) =>
  `${tagName} ${pick?.startsWith("page-") ? pick.split(":")[0] : pick}`;

// The nearest item on the next line, up (-1) or down (1). On the last line, the next item.
function onNextLine(group, at, way) {
  const here = group[at].getBoundingClientRect();
  const ahead = way > 0 ? group.slice(at + 1) : group.slice(0, at).reverse();
  const boxes = ahead.map((item) => [item, item.getBoundingClientRect()]);
  const first = boxes.find(([, box]) => Math.abs(box.top - here.top) > here.height / 2)?.[1];
  const line = boxes.filter(([, box]) => first && Math.abs(box.top - first.top) < 4);
  line.sort(([, a], [, b]) => Math.abs(a.left - here.left) - Math.abs(b.left - here.left));
  return line[0]?.[0] ?? ahead[0];
}

const MOVES = {
  ArrowLeft: (group, at) => group[at - 1],
  ArrowRight: (group, at) => group[at + 1],
  ArrowUp: (group, at) => onNextLine(group, at, -1),
  ArrowDown: (group, at) => onNextLine(group, at, 1),
  Home: (group) => group[0],
  End: (group) => group.at(-1),
};

function scrollTo(item) {
  const box = item.closest(".scroll, .strip, .text");
  const [inner, outer] = [item, box].map((each) => each.getBoundingClientRect());
  const top = outer.top + (box.querySelector("thead")?.offsetHeight ?? 0);
  if (inner.top >= top && inner.bottom <= outer.bottom) return;
  box.scrollTop += inner.top - top - Math.max(0, outer.bottom - top - inner.height) / 2;
}

function render({ model, el }) {
  el.classList.add("llmlab", "live");
  el.tabIndex = -1; // it holds the focus while nothing in it can

  let picks = ""; // a list scrolls to its picked item only when that changes

  function showPicked() {
    const picked = el.offsetHeight ? [...el.querySelectorAll(":is(.scroll, .strip, .text) .picked")] : [];
    const before = picks;
    picks = picked.map((each) => each.dataset.pick ?? each.dataset.place).join();
    if (picks !== before) picked.forEach(scrollTo);
  }

  function draw() {
    const focused = el.contains(document.activeElement) && placeOf(document.activeElement);
    const scrolled = [...el.querySelectorAll(SCROLLERS)].map((box) => [box.scrollLeft, box.scrollTop]);
    el.innerHTML = model.get("html");
    el.querySelectorAll(SCROLLERS).forEach((box, i) => scrolled[i] && box.scrollTo(...scrolled[i]));
    showPicked();
    const items = [...el.querySelectorAll("[data-pick]")];
    for (const item of items) {
      // Tab reaches one item of each group, and the arrow keys move within it.
      const previous = item.previousElementSibling;
      const isFirst = !previous?.dataset.pick && previous?.tagName !== "BR";
      item.tabIndex = isFirst || item.classList.contains("picked") ? 0 : -1;
      if (item.tagName === "SPAN") item.role = "button";
    }
    if (focused) {
      const same = items.find((item) => placeOf(item) === focused);
      (same ?? el.querySelector(".picked[data-pick]") ?? el).focus({ preventScroll: true });
    }
  }

  function choose(item) {
    if (item.ariaDisabled) return;
    item.closest(".pager")?.previousElementSibling?.scrollTo(0, 0);
    model.send(item.dataset.pick);
  }

  el.addEventListener("click", (event) => {
    const item = event.target.closest("[data-pick]");
    if (!item) return;
    event.preventDefault(); // a card is opened by Python, which then knows that it is
    choose(item);
  });
  el.addEventListener("keydown", (event) => {
    const item = event.target.closest("[data-pick]");
    if (!item || event.shiftKey || event.ctrlKey || event.metaKey) return;
    if (event.key in MOVES) {
      const group = groupOf(item);
      MOVES[event.key](group, group.indexOf(item))?.focus();
    } else if (event.key === "Enter" || event.key === " ") {
      choose(item);
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  });
  model.on("change:html", draw);
  draw();
  new ResizeObserver(showPicked).observe(el); // it has no sizes to scroll by until it is on the page
}

export default { render };
