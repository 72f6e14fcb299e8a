// A block of code in a reply, with its button that copies it.

import { fromTemplate, setText } from "./dom.js";

const CONFIRM_MS = 1500;

/** Returns whether the code was copied. If not, it is left selected for the reader to copy. */
async function copy(code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    return true;
  } catch {
    // A page that another machine serves over plain HTTP has no `navigator.clipboard`.
    getSelection().selectAllChildren(code);
    return document.execCommand("copy");
  }
}

export function codeBlock() {
  const block = fromTemplate("code-block");
  const button = block.querySelector("button");
  button.addEventListener("click", async () => {
    setText(button, (await copy(block.querySelector("code"))) ? "Copied" : "Selected");
    setTimeout(() => setText(button, "Copy"), CONFIRM_MS);
  });
  return block;
}
