// Shows the HTML that Python draws, and reports which [data-pick] element was chosen.

const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };
const SCROLLERS = ".strip, .text, .scroll";

const groupOf = (element) => [...element.parentElement.querySelectorAll(":scope > [data-pick]")];

// A pager's button leads to another page each time, but is still the same button.
const placeOf = ({ dataset: { pick } }) => (pick?.startsWith("page-") ? pick.split(":")[0] : pick);

function render({ model, el }) {
  el.classList.add("llmlab", "live");
  el.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the arrow keys for itself

  let picks = ""; // a list scrolls to its picked item only when that changes

  function draw() {
    const focused = el.contains(document.activeElement) && placeOf(document.activeElement);
    const scrolled = [...el.querySelectorAll(SCROLLERS)].map((box) => box.scrollTop);
    el.innerHTML = model.get("html");
    el.querySelectorAll(SCROLLERS).forEach((box, i) => (box.scrollTop = scrolled[i] ?? 0));
    const picked = [...el.querySelectorAll(":is(.scroll, .strip) .picked")];
    const before = picks;
    picks = el.isConnected ? picked.map((each) => each.dataset.pick ?? each.textContent).join() : "";
    for (const row of picks === before ? [] : picked) {
      const box = row.closest(".scroll, .strip");
      const [inner, outer] = [row, box].map((each) => each.getBoundingClientRect());
      if (inner.bottom > outer.bottom) box.scrollTop += inner.bottom - outer.bottom + 4;
      const top = outer.top + (box.querySelector("thead")?.offsetHeight ?? 0);
      if (inner.top < top) box.scrollTop -= top - inner.top + 4;
    }
    for (const item of el.querySelectorAll("[data-pick]")) {
      // Tab reaches one item of each group, and the arrow keys move within it.
      const first = !item.previousElementSibling?.dataset.pick && item.previousElementSibling?.tagName !== "BR";
      item.tabIndex = first || item.classList.contains("picked") ? 0 : -1;
      if (placeOf(item) === focused) item.focus({ preventScroll: true });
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
