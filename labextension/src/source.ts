// Compares and edits the text of cells.
import type { Edit } from "./protocol";

const STRING_OR_COMMENT = /("""[^]*?"""|'''[^]*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|#.*/g;

/** IPython's history, which a late load reads, drops the blank lines around a cell. */
export function isSameSource(one: string | null, other: string | null): boolean {
  return one !== null && one.trim() === other?.trim();
}

/** Without comments and blank lines. Each line ends in a newline, so that the parts of a split cell add up. */
export function codeOf(source: string): string {
  const lines = source.replace(STRING_OR_COMMENT, (_, text?: string) => text ?? "").split("\n");
  return lines.map((line) => line.trimEnd() && `${line.trimEnd()}\n`).join("");
}

export function isSameCode(one: string | null, other: string | null): boolean {
  return one !== null && other !== null && codeOf(one) === codeOf(other);
}

/** The lines that differ, with the numbers of characters that are the same before and after them. */
export function difference(old: string, edited: string) {
  const [removed, added] = [old.split(/^/m), edited.split(/^/m)];
  let [before, after] = [0, 0];
  while (removed.length > 0 && removed[0] === added[0]) {
    before += removed.shift()?.length ?? 0;
    added.shift();
  }
  while (removed.length > 0 && removed.at(-1) === added.at(-1)) {
    after += removed.pop()?.length ?? 0;
    added.pop();
  }
  return { removed: removed.join(""), added: added.join(""), before, after };
}

/**
 * The parts of a cell with the edit made, and with the comments that the user has added since it ran.
 * Null if its code has changed, or the lines to replace are no longer together as they were.
 */
export function withEdit(parts: string[], { place, source }: Edit): string[] | null {
  if (parts.length === 1 && isSameSource(parts[0] ?? null, place.source)) {
    return [source];
  }
  if (place.source === null || !isSameCode(parts.join("\n"), place.source)) {
    return null;
  }
  const old = `${place.source.trimEnd()}\n`;
  const change = difference(old, `${source.trimEnd()}\n`);
  // An edit that only adds lines is placed by the line after them, or at the end by the line before.
  const next = change.removed ? "" : (old.slice(change.before).split(/^/m)[0] ?? "");
  const last = change.removed || next ? "" : (old.split(/^/m).at(-1) ?? "");
  const [removed, added] = [last + change.removed + next, last + change.added + next];
  const edited = parts.map((part) => withLinesReplaced(part, removed, added));
  return isSameCode(edited.join("\n"), source) ? edited : null;
}

/** Comments that the user has put into those lines move to just above the new ones. */
function withLinesReplaced(text: string, removed: string, added: string): string {
  const lines = text.split(/^/m);
  const wanted = codeOf(removed);
  for (const start of lines.keys()) {
    let [end, code] = [start, ""];
    while (end < lines.length && code.length < wanted.length && wanted.startsWith(code)) {
      code += codeOf(lines[end++] ?? "");
    }
    const first = lines[start] ?? "";
    if (wanted && code === wanted && codeOf(first) && !lines[start - 1]?.trimEnd().endsWith("\\")) {
      const indent = first.slice(0, first.length - first.trimStart().length);
      const own = commentsIn(lines.slice(start, end).join("")).filter((comment) => !removed.includes(comment));
      const edited = [
        ...lines.slice(0, start),
        ...own.map((comment) => `${indent}${comment}\n`),
        added,
        ...lines.slice(end),
      ];
      return text.endsWith("\n") ? edited.join("") : edited.join("").replace(/\n$/, "");
    }
  }
  return text;
}

function commentsIn(source: string): string[] {
  return [...source.matchAll(STRING_OR_COMMENT)].flatMap(([comment, text]) => (text ? [] : comment));
}
