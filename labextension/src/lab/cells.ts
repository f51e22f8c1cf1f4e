import type { Cell, ICodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";

import type { Editor } from "../editor";
import type { Edit, Place } from "../protocol";

export function executionCount(cell: Cell): number | null {
  return cell.model.type === "code" ? (cell.model as ICodeCellModel).executionCount : null;
}

/** Edits and reveals the cells of whichever notebook `target` gives at the time of the click. */
export function notebookEditor(target: () => NotebookPanel | null, bringForward: (id: string) => void): Editor {
  return {
    async reveal(place) {
      const panel = target();
      const cell = panel && findCell(panel, place);
      if (!panel || !cell) {
        return gone(place.count);
      }
      bringForward(panel.id);
      await select(panel, cell, place.line);
      return null;
    },

    apply(edits) {
      const panel = target();
      if (!panel) {
        return "Open the notebook first.";
      }
      const changes: [Cell, Edit][] = [];
      for (const edit of edits) {
        const cell = findCell(panel, edit);
        if (!cell) {
          return gone(edit.count);
        }
        const source = cell.model.sharedModel.getSource();
        if (source === edit.source) {
          continue;
        }
        if (cell.readOnly || cell.model.getMetadata("editable") === false) {
          return `Not applied: cell [${edit.count}] is read-only.`;
        }
        // IPython's history, which a late load reads, drops the line breaks at a cell's end.
        if (source.trimEnd() !== edit.original?.trimEnd()) {
          return `Not applied: cell [${edit.count}] has changed since it ran. Run it again for a fresh fix.`;
        }
        changes.push([cell, edit]);
      }
      for (const [cell, edit] of changes) {
        replaceSource(cell, edit.source);
      }
      if (changes[0]) {
        bringForward(panel.id);
        void select(panel, changes[0][0], null);
      }
      return null;
    },
  };
}

function gone(count: number | null): string {
  return `Cell [${count ?? " "}] is no longer in this notebook.`;
}

function findCell(panel: NotebookPanel, { cell_id, count }: Pick<Place, "cell_id" | "count">): Cell | undefined {
  const cells = panel.content.widgets;
  if (cell_id !== null) {
    return cells.find((cell) => cell.model.sharedModel.getId() === cell_id);
  }
  // A cell that ran before the extension was loaded is known by its number alone. An earlier kernel may have
  // left the same number on another cell, and then the choice would be a guess.
  const numbered = cells.filter((cell) => count !== null && executionCount(cell) === count);
  return numbered.length === 1 ? numbered[0] : undefined;
}

function replaceSource(cell: Cell, source: string): void {
  const model = cell.model.sharedModel;
  // Yjs merges changes that are close in time into one undo step.
  const { undoManager } = model as { undoManager?: { stopCapturing(): void } | null };
  undoManager?.stopCapturing();
  model.setSource(source);
  undoManager?.stopCapturing();
}

async function select(panel: NotebookPanel, cell: Cell, line: number | null): Promise<void> {
  const notebook = panel.content;
  notebook.deselectAll();
  notebook.activeCellIndex = notebook.widgets.indexOf(cell);
  cell.inputHidden = false;
  await notebook.scrollToCell(cell);
  await cell.ready;
  notebook.mode = "edit";
  const { editor } = cell;
  if (editor && line !== null) {
    const start = { line: Math.min(line, editor.lineCount) - 1, column: 0 };
    editor.setSelection({ start, end: { ...start, column: editor.getLine(start.line)?.length ?? 0 } });
    editor.revealPosition(start);
  }
  editor?.focus();
}
