// Who gets a key that is pressed in a widget: the widget, except for the few in `isForNotebook`.
// In JupyterLab a stray key is a command, and `x` cuts the cell. This goes before pane.js.

const WIDGET = ".llmlab-widget";
let stopWatching = () => {};

function isForNotebook({ key, shiftKey, altKey, ctrlKey, metaKey, isComposing, target }) {
  if (isComposing) return false; // Enter and Esc then belong to the input method
  if (key === "Escape" && target.closest(".cm-panels")) return false; // it closes the editor's search
  if (key === "Enter") return shiftKey || altKey || ctrlKey || metaKey;
  return key === "Escape" || ((ctrlKey || metaKey) && key.toLowerCase() === "s");
}

// A text box would swallow the key, so it is pressed again on the cell.
function handToNotebook(event, cell) {
  event.preventDefault();
  event.stopPropagation();
  if (event.key === "Enter" || event.key === "Escape") cell.focus({ preventScroll: true });
  const { key, code, keyCode, shiftKey, altKey, ctrlKey, metaKey } = event;
  const same = { key, code, keyCode, shiftKey, altKey, ctrlKey, metaKey };
  const press = () => cell.dispatchEvent(new KeyboardEvent("keydown", { ...same, bubbles: true, cancelable: true }));
  press();
  if (key !== "Escape") stopWatching(); // running a cell redraws it, and that is no late key
  if (key.toLowerCase() === "s") stopWatching = saveAgainIfLate(cell, press);
}

// The last keys may still be on their way through the kernel to the still copy that gets saved,
// and a busy kernel can be many seconds behind. Gives a function that ends the watch.
function saveAgainIfLate(cell, save) {
  let timers = [];
  const watcher = new MutationObserver((changes) => {
    const added = changes.flatMap((change) => [...change.addedNodes]);
    if (!added.some((node) => node.querySelector?.(".saved"))) return;
    timers.forEach(clearTimeout);
    // Twice, since JupyterLab drops a save that comes while another is under way.
    timers = [400, 4000].map((delay) => setTimeout(save, delay));
  });
  watcher.observe(cell, { childList: true, subtree: true });
  const stop = () => watcher.disconnect();
  const signal = AbortSignal.timeout(60_000);
  signal.addEventListener("abort", stop);
  // A later edit is not part of this save.
  const stopOn = (type) => addEventListener(type, (event) => event.isTrusted && stop(), { capture: true, signal });
  setTimeout(() => ["keydown", "pointerdown"].forEach(stopOn), 5000);
  return stop;
}

function guard(widget) {
  if (!widget || widget.dataset.llmlabGuarded) return;
  widget.dataset.llmlabGuarded = widget.dataset.lmSuppressShortcuts = "true";
  widget.tabIndex = -1; // a click on a blank part leaves the focus in the widget
  widget.addEventListener("keydown", (event) => event.stopPropagation());
  widget.addEventListener("pointerup", () => {
    if (!widget.contains(document.activeElement)) widget.focus({ preventScroll: true });
  });
  keepFocus(widget);
}

// When a control is disabled or removed, the focus would fall to the page. What held the control
// takes it instead, and Tab goes on from there. The next button would not do: a space presses it.
function keepFocus(widget) {
  let chain = []; // the element that has the focus, then its parents
  widget.addEventListener("focusin", (event) => (chain = event.composedPath()));
  widget.addEventListener("focusout", ({ target }) =>
    setTimeout(() => target === chain[0] && isUsable(target) && document.hasFocus() && target !== document.activeElement && (chain = [])),
  );
  const isUsable = (each) => widget.contains(each) && !each.disabled && each.checkVisibility();
  new MutationObserver(() => {
    const [held, active] = [chain[0], document.activeElement];
    if (!held || isUsable(held) || ![held, document.body].includes(active)) return;
    const heir = chain.slice(0, chain.indexOf(widget) + 1).find(isUsable);
    if (heir && !heir.hasAttribute("tabindex")) heir.tabIndex = -1;
    heir?.focus({ preventScroll: true });
  }).observe(widget, { childList: true, subtree: true, attributeFilter: ["disabled", "class", "style"] });
}

function listen() {
  let indents = false; // Tab indents a line that was just begun, and otherwise moves the focus on
  const outermost = (node) => node?.closest?.(WIDGET) && (outermost(node.closest(WIDGET).parentElement) ?? node.closest(WIDGET));
  for (const type of ["focusin", "pointerdown"]) {
    addEventListener(type, ({ target }) => ((indents = false), guard(outermost(target))), true);
  }
  // After Remove, the next row's button is under the pointer, where a double click would press it.
  addEventListener("click", (event) => event.detail > 1 && event.target.closest?.(".llmlab-once") && event.stopPropagation(), true);
  addEventListener(
    "keydown",
    (event) => {
      const cell = outermost(event.target)?.closest(".jp-Cell");
      if (!outermost(event.target)) return;
      if (cell && isForNotebook(event)) return handToNotebook(event, cell);
      // Notebook 7 takes its shortcuts before we see a key, unless the key's own target forbids that.
      event.target.dataset.lmSuppressShortcuts ??= "true";
      const isIndent = indents && event.key === "Tab" && !event.shiftKey;
      if (isIndent) {
        event.preventDefault();
        document.execCommand("insertText", false, "\t"); // the only way that Ctrl+Z can undo
      }
      indents = isIndent || (event.key === "Enter" && event.target.matches("textarea, .cm-content"));
    },
    true,
  );
}

window.llmlabListens ??= (listen(), true); // every pane loads this, and once is enough
