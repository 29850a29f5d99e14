// A code editor for Jinja or JSON. `CodeMirror` comes from codemirror/bundle.js, which goes before this.

const { Compartment, Decoration, EditorView, StreamLanguage, Transaction } = CodeMirror;

const KEYWORDS = new Set(
  `if elif else endif for endfor in is not and or set endset macro endmacro call endcall filter endfilter
  break continue raw endraw with endwith generation endgeneration`.split(/\s+/),
);
const OPENER = /^\{[{%#][-+]?/;
const CLOSERS = { "{": /^-?\}\}/, "%": /^[-+]?%\}/ };

// CodeMirror's own Jinja grammars go wrong on real chat templates: one at strings that span lines
// and at slices, the other at every "#" of plain text. Colours need only the tokens, so here they are.
const jinja = StreamLanguage.define({
  startState: () => ({ tag: null, quote: null, braces: 0 }),
  token(line, state) {
    if (state.tag === "#") {
      if (line.match(/^.*?#\}/)) state.tag = null;
      else line.skipToEnd();
      return "comment";
    }
    if (!state.tag) {
      const opener = line.match(OPENER);
      if (!opener) return line.match(/^[^][^{]*/), null;
      Object.assign(state, { tag: opener[0][1], braces: 0 });
      return state.tag === "#" ? "comment" : "meta";
    }
    if ((state.quote ??= line.eat(/['"]/) ?? null)) {
      while (state.quote && !line.eol()) {
        const character = line.next();
        if (character === "\\") line.next();
        else if (character === state.quote) state.quote = null;
      }
      return "string";
    }
    if (!state.braces && line.match(CLOSERS[state.tag])) return (state.tag = null), "meta";
    if (line.match(/^\d[\d.]*/)) return "number";
    if (line.match(/^\.\w+/)) return "propertyName";
    const word = line.match(/^\w+/)?.[0];
    if (word) return KEYWORDS.has(word) ? "keyword" : /^(true|false|none)$/i.test(word) ? "atom" : null;
    state.braces = Math.max(0, state.braces + ({ "{": 1, "}": -1 }[line.next()] ?? 0));
    return null;
  },
});

const LANGUAGES = { jinja, json: CodeMirror.jsonLanguage };
const NOTEBOOKS_OWN = ["Mod-Enter", "Escape"];

function render({ model, el }) {
  el.classList.add("llmlab-editor", `llmlab-${model.get("language")}`);
  const marks = new Compartment();
  const current = () => model.get(model.get("typed")[0] === model.get("loaded")[0] ? "typed" : "loaded")[1];
  const view = new EditorView({
    parent: el,
    doc: current(),
    extensions: [
      LANGUAGES[model.get("language")],
      CodeMirror.syntaxHighlighting(CodeMirror.classHighlighter),
      CodeMirror.lineNumbers(),
      CodeMirror.history(),
      CodeMirror.highlightSpecialChars(),
      CodeMirror.keymap.of([
        // White space in a template reaches the prompt, so a new line is not indented unasked.
        { key: "Enter", run: () => (view.dispatch(view.state.replaceSelection("\n"), { scrollIntoView: true, userEvent: "input" }), true) },
        ...CodeMirror.historyKeymap,
        ...CodeMirror.searchKeymap,
        ...CodeMirror.defaultKeymap.filter(({ key }) => !NOTEBOOKS_OWN.includes(key)),
      ]),
      EditorView.lineWrapping,
      EditorView.contentAttributes.of({ "aria-label": model.get("label") }),
      EditorView.updateListener.of(({ docChanged, transactions, state }) => {
        if (!docChanged || transactions.some((each) => each.annotation(Transaction.remote))) return;
        model.set("typed", [model.get("loaded")[0], state.doc.toString()]);
        model.save_changes();
      }),
      marks.of([]),
    ],
  });

  // Python's text replaces the editor's as a step of its own, which Ctrl+Z takes back.
  function load() {
    const text = view.state.toText(current());
    if (text.eq(view.state.doc)) return;
    view.dispatch({
      changes: { from: 0, to: view.state.doc.length, insert: text },
      annotations: [Transaction.remote.of(true), CodeMirror.isolateHistory.of("full")],
    });
    mark();
  }

  function mark() {
    const [number, kind] = model.get("mark");
    const start = (doc) => doc.line(Math.min(number, doc.lines)).from;
    const line = Decoration.line({ class: `llmlab-${kind}-line` });
    const lit = EditorView.decorations.compute(["doc"], ({ doc }) => Decoration.set(line.range(start(doc))));
    view.dispatch({ effects: marks.reconfigure(number ? lit : []) });
    // Only the editor scrolls, and never away from someone who is typing in it.
    if (!number || view.hasFocus) return;
    const centre = () => {
      const [{ top, height }, box] = [view.lineBlockAt(start(view.state.doc)), view.scrollDOM];
      if (top >= box.scrollTop && top + height <= box.scrollTop + box.clientHeight) return;
      box.scrollTop = top - Math.max(0, box.clientHeight - height) / 2;
    };
    centre();
    setTimeout(centre, 100); // the heights of lines that were out of sight had only been estimated
  }

  model.on("change:loaded", load);
  model.on("change:typed", load); // in another view of the same editor
  model.on("change:mark", mark);
  mark();
  return () => view.destroy();
}

export default { render };
