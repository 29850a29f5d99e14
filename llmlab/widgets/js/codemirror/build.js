// Writes bundle.js, which defines `CodeMirror`, and the licence of each package that went into it.

import { readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const contents = `
export { defaultKeymap, history, historyKeymap, isolateHistory } from "@codemirror/commands";
export { jsonLanguage } from "@codemirror/lang-json";
export { StreamLanguage, syntaxHighlighting } from "@codemirror/language";
export { searchKeymap } from "@codemirror/search";
export { Compartment, Transaction } from "@codemirror/state";
export { Decoration, EditorView, highlightSpecialChars, keymap, lineNumbers, placeholder } from "@codemirror/view";
export { classHighlighter } from "@lezer/highlight";
`;
const { metafile } = await build({
  stdin: { contents, resolveDir: "." },
  banner: { js: "// CodeMirror 6, as build.js bundles it. Its licences are in LICENSE, beside this file." },
  bundle: true,
  minify: true,
  globalName: "CodeMirror",
  metafile: true,
  outfile: "bundle.js",
});

const names = Object.keys(metafile.inputs).map((path) => path.match(/^node_modules\/((@[^/]+\/)?[^/]+)/)?.[1]);
const users = new Map(); // most share one text
for (const name of new Set(names.filter(Boolean).sort())) {
  const text = readFileSync(`node_modules/${name}/LICENSE`, "utf8").trim();
  users.set(text, [...(users.get(text) ?? []), name]);
}
writeFileSync("LICENSE", [...users].map(([text, of]) => `== ${of.join(", ")}\n\n${text}\n`).join("\n"));
