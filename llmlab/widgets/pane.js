// Shows the HTML that Python draws, and reports which [data-pick] element was chosen.

const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };
const SCROLLERS = ".strip, .text, .scroll";

const groupOf = (element) => [...element.parentElement.querySelectorAll(":scope > [data-pick]")];

function render({ model, el }) {
  el.classList.add("llmlab", "live");
  el.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the arrow keys for itself

  function draw() {
    const focused = el.contains(document.activeElement) && document.activeElement.dataset.pick;
    const scrolled = [...el.querySelectorAll(SCROLLERS)].map((box) => box.scrollTop);
    el.innerHTML = model.get("html");
    el.querySelectorAll(SCROLLERS).forEach((box, i) => (box.scrollTop = scrolled[i] ?? 0));
    for (const row of el.querySelectorAll(":is(.scroll, .strip) .picked")) {
      const box = row.closest(".scroll, .strip");
      const [inner, outer] = [row, box].map((each) => each.getBoundingClientRect());
      if (inner.bottom > outer.bottom) box.scrollTop += inner.bottom - outer.bottom + 4;
      if (inner.top < outer.top) box.scrollTop -= outer.top - inner.top + 4;
    }
    for (const item of el.querySelectorAll("[data-pick]")) {
      // Tab reaches one item of each group, and the arrow keys move within it.
      const first = !item.previousElementSibling?.dataset.pick && item.previousElementSibling?.tagName !== "BR";
      item.tabIndex = first || item.classList.contains("picked") ? 0 : -1;
      if (item.dataset.pick === focused) item.focus({ preventScroll: true });
    }
  }

  el.addEventListener("click", (event) => {
    const item = event.target.closest("[data-pick]");
    if (!item) return;
    event.preventDefault(); // a card is opened by Python, which then knows that it is
    model.send(item.dataset.pick);
  });
  el.addEventListener("keydown", (event) => {
    const item = event.target.closest("[data-pick]");
    if (!item || event.shiftKey || event.ctrlKey || event.metaKey) return;
    if (event.key in STEPS) {
      const group = groupOf(item);
      group[group.indexOf(item) + STEPS[event.key]]?.focus();
    } else if (event.key === "Enter" || event.key === " ") {
      model.send(item.dataset.pick);
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  });
  model.on("change:html", draw);
  draw();
  requestAnimationFrame(draw); // now that it is on the page, and has sizes to scroll by
}

export default { render };
