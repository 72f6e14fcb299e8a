// Parses the Markdown within a block: code, emphasis and links. All else, HTML included, stays text.
// It makes one pass and never searches ahead for a partner, so marks that stay open cost no extra time.

// This bounds both the search for an opening mark and the depth of the tree.
const MAX_OPENERS = 16;
const MAX_RUN = 3;

const TOKEN = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|https?:\/\/[^\s<>[\]`"*]+/g;
// An attempt ends at the first bracket that is nested twice or the next quote, so attempts hardly overlap.
const DESTINATION = /\(((?:[^\s()]|\([^\s()]*\))*)(?: "[^"\n]*")?\)/y;
const SPACE = /\s/;
const WORD = /[\p{L}\p{N}]/u;
const SENTENCE_MARKS = ".,;:!?'_~";

export const node = (tag, children, attributes = {}) => ({ tag, children, attributes });

/** Returns a link whose text is its address as the browser reads it, so that it cannot pass for another. */
function linkTo(address) {
  if (!/^https?:\/\//i.test(address) || !URL.canParse(address)) return undefined;
  const { href, username, password } = new URL(address);
  // In "https://bank.example@other.example" the first name is not the host.
  if (username || password) return undefined;
  return node("a", [href], { href, target: "_blank", rel: "noopener noreferrer", dir: "ltr" });
}

/** Leaves out the punctuation of the sentence around a bare address. */
function trimAddress(text) {
  let [end, unopened] = [text.length, text.split(")").length - text.split("(").length];
  while (SENTENCE_MARKS.includes(text[end - 1]) || (text[end - 1] === ")" && unopened-- > 0)) end--;
  return text.slice(0, end);
}

/** Maps the start of each run of backticks to the start of the next run of the same length. */
function pairBackticks(text) {
  const [pairs, latest] = [new Map(), new Map()];
  for (const { 0: run, index } of text.matchAll(/`+/g)) {
    if (latest.has(run)) pairs.set(latest.get(run), index);
    latest.set(run, index);
  }
  return pairs;
}

/** Joins neighbouring strings, so that marks without a partner do not each become a node of the page. */
function joined(nodes) {
  const result = [];
  for (const each of nodes) {
    if (typeof each === "string" && typeof result.at(-1) === "string") result[result.length - 1] += each;
    else if (each) result.push(each);
  }
  return result;
}

class InlineParser {
  #text;
  #backticks;
  #at = 0;
  #nodes = [];
  /** The marks that wait for a partner, each with the index at which it stands in `#nodes` as text. */
  #openers = [];

  constructor(text) {
    this.#text = text;
    this.#backticks = pairBackticks(text);
  }

  parse() {
    for (;;) {
      TOKEN.lastIndex = this.#at;
      const match = TOKEN.exec(this.#text);
      this.#nodes.push(this.#text.slice(this.#at, match?.index));
      if (!match) return joined(this.#nodes);
      this.#at = TOKEN.lastIndex;
      this.#read(match[0], match.index);
    }
  }

  #read(token, start) {
    if (token[0] === "\\") this.#nodes.push(token[1]);
    else if (token[0] === "`") this.#readCode(token, start);
    else if (token[0] === "h") this.#readAddress(token, start);
    else if (token === "]") this.#closeLink();
    else if (token.endsWith("[")) this.#open("[", token);
    else this.#readEmphasis(token, start);
  }

  #open(kind, token) {
    if (this.#openers.push({ kind, index: this.#nodes.length }) > MAX_OPENERS) this.#openers.shift();
    this.#nodes.push(token);
  }

  #readCode(run, start) {
    const end = this.#backticks.get(start);
    if (end === undefined) return this.#nodes.push(run);
    const code = this.#text.slice(this.#at, end);
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    this.#nodes.push(node("code", [isPadded ? code.slice(1, -1) : code]));
    this.#at = end + run.length;
  }

  #readAddress(token, start) {
    const address = trimAddress(token);
    this.#nodes.push(linkTo(address) ?? address);
    this.#at = start + address.length;
  }

  /** An image becomes a link too, so that nothing is fetched unless the reader asks. */
  #closeLink() {
    const place = this.#openers.findLastIndex(({ kind }) => kind === "[");
    DESTINATION.lastIndex = this.#at;
    const destination = place >= 0 && DESTINATION.exec(this.#text);
    const link = destination && linkTo(destination[1]);
    if (!link) {
      if (place >= 0) this.#openers.splice(place, 1);
      return this.#nodes.push("]");
    }
    this.#at += destination[0].length;
    const [{ index }] = this.#openers.splice(place);
    const label = joined(this.#nodes.splice(index).slice(1));
    const repeats = label.length === 1 && label[0].attributes?.href === link.attributes.href;
    this.#nodes.push(label.length && !repeats ? node("span", joined([...label, " (", link, ")"])) : link);
  }

  #readEmphasis(run, start) {
    const [kind, before, after] = [run[0], this.#text[start - 1] ?? " ", this.#text[this.#at] ?? " "];
    if (run.length > MAX_RUN || (kind === "~" && run.length !== 2)) return this.#nodes.push(run);
    // Neither snake_case nor 2*3*4 is emphasis.
    const isWithin = (pattern) => pattern.test(before) && pattern.test(after);
    const isPlain = isWithin(kind === "_" ? WORD : /\d/);
    const canOpen = !isPlain && !SPACE.test(after) && !(kind === "_" && WORD.test(before));
    const canClose = !isPlain && !SPACE.test(before) && !(kind === "_" && WORD.test(after));
    const rest = canClose ? this.#closeEmphasis(run, canOpen && WORD.test(after)) : run;
    if (rest && canOpen) this.#open(kind, rest);
    else this.#nodes.push(rest);
  }

  /** Returns the part of the run that closed nothing. */
  #closeEmphasis(run, mayOpen) {
    let rest = run;
    while (rest) {
      const place = this.#openers.findLastIndex(({ kind }) => kind === run[0]);
      if (place < 0) break;
      const { index } = this.#openers[place];
      const opening = this.#nodes[index];
      // In "**a (*b*)**" the single star opens, and does not close half of the pair.
      if (mayOpen && opening.length + run.length === MAX_RUN) break;
      const used = Math.min(opening.length, rest.length, 2);
      const tag = run[0] === "~" ? "del" : used === 2 ? "strong" : "em";
      const children = joined(this.#nodes.splice(index + 1));
      this.#nodes.push(node(tag, children));
      this.#nodes[index] = opening.slice(used);
      this.#openers.length = this.#nodes[index] ? place + 1 : place;
      rest = rest.slice(used);
    }
    return rest;
  }
}

export const parseInline = (text) => new InlineParser(text).parse();
