// Draws Markdown that grows at its end. It builds nodes, and the model's text only ever becomes text.

import { codeBlock } from "./code-block.js";
import { parseBlocks } from "./markdown-blocks.js";

// An unfinished line may yet join the block before it, as "2" does when it becomes "2." below a list.
const OPEN_BLOCKS = 2;

function create(node) {
  if (typeof node === "string") return new Text();
  return node.tag === "figure" ? codeBlock() : document.createElement(node.tag);
}

function update(target, node) {
  if (typeof node === "string") {
    if (!node.startsWith(target.data)) target.data = node;
    else if (node.length > target.length) target.appendData(node.slice(target.length));
    return;
  }
  for (const [name, value] of Object.entries(node.attributes)) {
    if (target.getAttribute(name) !== value) target.setAttribute(name, value);
  }
  const parent = node.tag === "figure" ? target.querySelector("code") : target;
  updateChildren(parent, parent.firstChild, node.children);
}

/** Changes only what differs from `first` on, so that a selection and a pressed button outlive each token. */
function updateChildren(parent, first, nodes) {
  let next = first;
  const targets = nodes.map((node) => {
    // A text has no `localName`, just as a string has no `tag`.
    const target = next && next.localName === node.tag ? next : create(node);
    update(target, node);
    if (!next) parent.append(target);
    else if (next !== target) next.replaceWith(target);
    next = target.nextSibling;
    return target;
  });
  while (next?.nextSibling) next.nextSibling.remove();
  next?.remove();
  return targets;
}

export class Markdown {
  #element;
  /** The source of the blocks that may still change. Those before them are never parsed again. */
  #open = "";
  #lastSettled;

  constructor(element) {
    this.#element = element;
  }

  append(text) {
    if (!text) return;
    const lines = (this.#open + text).split(/\r?\n/);
    const blocks = parseBlocks(lines);
    const first = this.#lastSettled ? this.#lastSettled.nextSibling : this.#element.firstChild;
    const targets = updateChildren(this.#element, first, blocks);
    this.#lastSettled = targets.at(-OPEN_BLOCKS - 1) ?? this.#lastSettled;
    this.#open = lines.slice(blocks.at(-OPEN_BLOCKS)?.firstLine).join("\n");
  }
}
