// The samplers, one line each: a grip to move it by, a switch, and a slider for each setting.

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function render({ model, el }) {
  el.classList.add("llmlab", "live", "stages");
  const list = make("div");
  const status = make("p", { className: "unseen", role: "status" }); // for a screen reader
  const inputs = [];
  const state = () => model.get("state");
  const change = (changes) => (model.set("state", { ...state(), ...changes }), model.save_changes());

  function setting({ name, label, low, high, step }) {
    const common = { ariaLabel: name, name };
    const slider = make("input", { type: "range", min: low, max: high, step, ...common });
    const box = make("input", { type: "number", step: step === 1 ? 1 : "any", ...common }); // it has no bounds
    for (const input of [slider, box]) {
      input.oninput = () => input.value && change({ values: { ...state().values, [name]: +input.value } });
      input.onblur = () => (input.value = state().values[name]);
      inputs.push(input);
    }
    return make("label", { className: "setting" }, make("span", {}, label), slider, box);
  }

  const lines = model.get("lines").map(({ name, place, sliders }, index) => {
    const settings = make("div", { className: "settings" }, ...sliders.map(setting));
    const line = make("fieldset", { className: "stage", ariaLabel: name });
    if (place !== "chain") return line.append(make("span"), make("span", {}, name), settings), line;
    const grip = make("button", { className: "grip", ariaLabel: `Move ${name}` }, "⠿");
    grip.title = "Drag, or press ↑, ↓, Home or End";
    grip.onpointerdown = (event) => grip.setPointerCapture(event.pointerId);
    grip.onpointermove = ({ pointerId, clientY }) => {
      if (!grip.hasPointerCapture(pointerId)) return;
      const middle = (each) => each.getBoundingClientRect().top + each.offsetHeight / 2;
      move(index, [...list.children].filter((each) => each !== line && middle(each) < clientY).length);
    };
    grip.onkeydown = (event) => {
      const at = state().order.indexOf(index);
      const to = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: Infinity }[event.key];
      if (to !== undefined) event.preventDefault(), move(index, to);
    };
    const box = make("input", { type: "checkbox" });
    box.onchange = () => change({ on: state().on.filter((each) => each !== index).concat(box.checked ? [index] : []) });
    line.append(grip, make("label", {}, box, name), settings);
    return line;
  });

  function move(index, to) {
    const order = state().order.filter((each) => each !== index);
    order.splice(Math.max(to, 0), 0, index);
    if (order.join() === state().order.join()) return;
    change({ order });
    status.textContent = `${lines[index].ariaLabel} is now ${order.indexOf(index) + 1} of ${order.length}`;
  }

  // The lines really move, so that Tab follows them. But the one in use stays put while the others
  // go round it, since an element that moves loses the focus and the pointer.
  function draw() {
    const { order, on, values } = state();
    const wanted = order.map((index) => lines[index]);
    if (wanted.some((line, at) => list.children[at] !== line)) {
      const held = wanted.findIndex((line) => line.matches(":focus-within, :active"));
      list.prepend(...wanted.slice(0, Math.max(held, 0)));
      list.append(...wanted.slice(held + 1));
    }
    for (const index of order) {
      lines[index].querySelector("[type=checkbox]").checked = on.includes(index);
      lines[index].disabled = model.get("idle").includes(index);
    }
    for (const input of inputs) {
      const isTyping = input === document.activeElement && input.type === "number";
      if (!isTyping) input.value = values[input.name];
    }
  }

  const placed = (place) => lines.filter((_, index) => model.get("lines")[index].place === place);
  el.append(...placed("before"), list, ...placed("after"), status);
  model.on("change:state", draw);
  model.on("change:idle", draw);
  draw();
}

export default { render };
