// Parses Markdown's blocks into a tree of plain data. A node is a string or `{tag, attributes, children}`.
// A line is read again for each list or quote around it. Their depth is limited, so the time is linear.

import { node, parseInline } from "./markdown-inline.js";

const MAX_DEPTH = 12;
const TAB_COLUMNS = 4;
// The page's own headings take the first two levels.
const HEADING_TAGS = ["h3", "h4", "h5", "h6", "h6", "h6"];

// Each is anchored, and no two neighbouring repeats match the same character, so none can backtrack far.
const FENCE = /^(?:`{3,}(?!`)|~{3,})/;
const HEADING = /^(#{1,6})[ \t]/;
const UNDERLINE = /^={3,}$/;
const RULE = /^(?:-{3,}|\*{3,}|_{3,})$/;
const MARKER = /^(?:[-*+]|(\d{1,9})[.)])(?:[ \t]|$)/;
const ALIGNMENT = /^:?-+:?$/;

/** Returns where a line's indent ends, as an index and as a column. It stops at the column `limit`. */
function indentOf(line, limit = Infinity) {
  let [index, columns] = [0, 0];
  for (; columns < limit && (line[index] === " " || line[index] === "\t"); index++) {
    columns += line[index] === " " ? 1 : TAB_COLUMNS - (columns % TAB_COLUMNS);
  }
  return { index, columns };
}

const dedent = (line, columns) => line.slice(indentOf(line, columns).index);

const isRule = (text) => RULE.test(text.replaceAll(" ", ""));

function fenceOf(text) {
  const [fence] = FENCE.exec(text) ?? [];
  // More backticks on the same line make it inline code.
  return fence?.[0] === "`" && text.includes("`", fence.length) ? undefined : fence;
}

function markerOf(line) {
  const text = line.trim();
  const match = MARKER.exec(text);
  if (!match || isRule(text)) return undefined;
  const [{ columns }, [marker, number]] = [indentOf(line), match];
  return { columns, width: marker.length, number, rest: line.trimStart().slice(marker.length) };
}

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (!cells[0]) cells.shift();
  if (!cells.at(-1)) cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** Returns each column's alignment, if a table begins at this line. */
function columnsAt(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return undefined;
  const cells = cellsOf(lines[at + 1]);
  const fits = cells.length > 0 && cells.length === cellsOf(lines[at]).length;
  if (!fits || !cells.every((cell) => ALIGNMENT.test(cell))) return undefined;
  return cells.map((cell) => (!cell.endsWith(":") ? "start" : cell.startsWith(":") ? "center" : "end"));
}

/** Returns the first line from `start` on that fails `belongs`. */
function endOf(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

// Each reader returns a block and the line after it.

/** A fence that is still open runs to the end, so that code is drawn as code while it arrives. */
function readCode(lines, start) {
  const [opening, { columns }] = [lines[start].trim(), indentOf(lines[start])];
  const fence = fenceOf(opening);
  const closes = (text) => text.startsWith(fence) && text === fence[0].repeat(text.length);
  const isCode = (line) => !closes(line.trim()) || indentOf(line).columns >= columns + TAB_COLUMNS;
  const end = endOf(lines, start + 1, isCode);
  const code = lines.slice(start + 1, end).map((line) => dedent(line, columns));
  const [language] = opening.slice(fence.length).trim().split(" ", 1);
  return [node("figure", [code.join("\n")], { "data-language": language }), end + 1];
}

function readHeading(lines, start) {
  const text = lines[start].trim();
  const level = HEADING.exec(text)[1].length;
  const words = text.slice(level).trim().split(" ");
  if (words.length > 1 && /^#+$/.test(words.at(-1))) words.pop();
  return [node(HEADING_TAGS[level - 1], parseInline(words.join(" ")), { dir: "auto" }), start + 1];
}

const readRule = (lines, start) => [node("hr", []), start + 1];

function readQuote(lines, start, depth) {
  const end = endOf(lines, start, (line) => line.trimStart().startsWith(">"));
  const inner = lines.slice(start, end).map((line) => dedent(line.trimStart().slice(1), 1));
  return [node("blockquote", parseBlocks(inner, depth + 1)), end];
}

function readList(lines, start, depth) {
  const [first, items] = [markerOf(lines[start]), []];
  let end = start;
  while (end < lines.length) {
    const marker = markerOf(lines[end]);
    if (!marker || Boolean(marker.number) !== Boolean(first.number)) break;
    // CommonMark wants three spaces below "1.", but models often write two.
    const belongs = (line) => !line.trim() || indentOf(line).columns >= marker.columns + 2;
    const next = endOf(lines, end + 1, belongs);
    const inner = lines.slice(end + 1, next).map((line) => dedent(line, marker.columns + marker.width));
    items.push(node("li", parseBlocks([marker.rest, ...inner], depth + 1)));
    end = next;
  }
  return [first.number ? node("ol", items, { start: first.number }) : node("ul", items), end];
}

/** Short rows are not padded, since a wide header over many of them would make a quadratic number of cells. */
function readTable(lines, start, depth) {
  const columns = columnsAt(lines, start);
  const end = endOf(lines, start + 2, (line) => line.includes("|") && !readerOfLine(line, depth));
  const cell = (tag, text, index) => node(tag, parseInline(text), { "data-align": columns[index] ?? "start" });
  const row = (tag, line) => node("tr", cellsOf(line).map((text, index) => cell(tag, text, index)));
  const body = lines.slice(start + 2, end).map((line) => row("td", line));
  return [node("table", [node("thead", [row("th", lines[start])]), node("tbody", body)]), end];
}

function readParagraph(lines, start, depth) {
  const isUnderline = (line) => UNDERLINE.test(line.trim());
  const belongs = (line, at) => line.trim() && !isUnderline(line) && !readerAt(lines, at, depth);
  const end = endOf(lines, start + 1, belongs);
  const children = parseInline(lines.slice(start, end).join("\n").trim());
  const isHeading = isUnderline(lines[end] ?? "");
  return [node(isHeading ? HEADING_TAGS[0] : "p", children, { dir: "auto" }), isHeading ? end + 1 : end];
}

function readerOfLine(line, depth) {
  const text = line.trim();
  if (fenceOf(text)) return readCode;
  if (HEADING.test(text)) return readHeading;
  if (isRule(text)) return readRule;
  if (depth >= MAX_DEPTH) return undefined;
  if (text.startsWith(">")) return readQuote;
  return markerOf(line) && readList;
}

const readerAt = (lines, at, depth) => readerOfLine(lines[at], depth) ?? (columnsAt(lines, at) && readTable);

/** Returns the blocks, each with the index of its `firstLine`. */
export function parseBlocks(lines, depth = 0) {
  const blocks = [];
  const skipBlanks = (start) => endOf(lines, start, (line) => !line.trim());
  for (let at = skipBlanks(0); at < lines.length; ) {
    const [block, end] = (readerAt(lines, at, depth) ?? readParagraph)(lines, at, depth);
    blocks.push({ ...block, firstLine: at });
    at = skipBlanks(end);
  }
  return blocks;
}
