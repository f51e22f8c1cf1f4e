import type { Cell, ICodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";

import { isSameSource } from "../host";
import type { Place } from "../protocol";

/** The ids of the cells that were once found by their source, which an edit then changes. */
const found = new WeakMap<NotebookPanel, Map<string, string>>();

export function executionCount(cell: Cell): number | null {
  return cell.model.type === "code" ? (cell.model as ICodeCellModel).executionCount : null;
}

export function sourceOf(cell: Cell): string {
  return cell.model.sharedModel.getSource();
}

export function findCell(panel: NotebookPanel, place: Place): Cell | undefined {
  const cells = panel.content.widgets.filter((cell) => cell.model.type === "code");
  const known = found.get(panel) ?? new Map<string, string>();
  const key = `${place.count} ${place.source?.trim()}`;
  const withId = (id?: string | null) => cells.find((cell) => cell.model.sharedModel.getId() === id);
  const cell = withId(place.cell_id) ?? withId(known.get(key)) ?? withoutId(cells, place);
  if (cell && cell.model.sharedModel.getId() !== place.cell_id) {
    found.set(panel, known.set(key, cell.model.sharedModel.getId()));
  }
  return cell;
}

/** A cell that ran before the extension was loaded has no id, and one that was cut and pasted may have another. */
function withoutId(cells: Cell[], { cell_id, count, source }: Place): Cell | undefined {
  const isNumbered = (cell: Cell) => count !== null && executionCount(cell) === count;
  const same = cells.filter((cell) => isSameSource(sourceOf(cell), source));
  // An earlier kernel may have left the same number on another cell, so the number alone is not enough.
  const lines = source?.split("\n").flatMap((line) => line.trim() || []);
  const isEdited = (cell: Cell) =>
    !lines || 2 * lines.filter((it) => sourceOf(cell).includes(it)).length >= lines.length;
  const edited = cell_id === null && same.length === 0 ? cells.filter(isNumbered).filter(isEdited) : [];
  return [same.filter(isNumbered), same, edited].find((candidates) => candidates.length === 1)?.[0];
}
