// Puts the edits that a retry has ended with into the cells. That can be hours after the click, so nothing here moves
// the focus or scrolls.
import { Notification } from "@jupyterlab/apputils";
import type { NotebookPanel } from "@jupyterlab/notebook";

import type { Edit, KeptEdits } from "../protocol";
import { isSameSource } from "../source";
import { copyText } from "../view/clipboard";
import { isReadOnly, replaceSource } from "./cells";
import { executionCount, findCell, sourceOf } from "./find";
import { isRetrying } from "./retry";

/** Each view of a notebook gets the same message. */
const seen = new WeakSet<KeptEdits>();

export function writeKeptEdits(panel: NotebookPanel, kept: KeptEdits): void {
  if (seen.has(kept)) {
    return;
  }
  seen.add(kept);
  const hasAsked = kept.client === panel.sessionContext.session?.kernel?.clientId;
  // A page that was reloaded during the retry has a new connection, and has missed the output too.
  const isHere = ({ place }: Edit) => findCell(panel, place)?.model.sharedModel.getId() === place.cell_id;
  for (const edit of kept.edits.filter((edit) => hasAsked || isHere(edit))) {
    const obstacle = hasAsked ? write(panel, edit) : "was retried from another page";
    if (obstacle) {
      offerToCopy(`The retry's edit was not written, since cell [${edit.place.count}] ${obstacle}.`, panel, edit);
    }
  }
}

/** Gives null, or what is wrong with the cell. */
function write(panel: NotebookPanel, { place, source }: Edit): string | null {
  const cell = findCell(panel, place);
  // A notebook that shares the kernel may have a cell of its own with the same code.
  const isLookAlike =
    cell && ![null, cell.model.sharedModel.getId()].includes(place.cell_id) && executionCount(cell) !== place.count;
  if (!cell || isLookAlike) {
    return "is not in this notebook";
  }
  if (isSameSource(sourceOf(cell), source)) {
    return null;
  }
  if (!isSameSource(sourceOf(cell), place.source)) {
    return "has changed after it ran";
  }
  if (isReadOnly(cell)) {
    return "is read-only";
  }
  replaceSource(cell, source);
  if (isRetrying(panel)) {
    // The mark says that the output is of other code. Older versions of JupyterLab have no setter for it.
    Reflect.set(cell.model, "isDirty", false);
  }
  return null;
}

function offerToCopy(text: string, panel: NotebookPanel, edit: Edit): void {
  // JupyterLab cuts a long message short, so the name comes last.
  const inNotebook = (message: string) => `${message} (${panel.title.label})`;
  const copy = async (event: MouseEvent) => {
    event.preventDefault(); // or the notification would close, and with it the only way to this code
    const isCopied = await copyText(edit.source);
    const result = isCopied ? `Copied the whole of cell [${edit.place.count}], with the edit.` : "The browser refused.";
    Notification.update({ id, message: inNotebook(result) });
  };
  const id = Notification.warning(inNotebook(text), {
    autoClose: false,
    actions: [{ label: "Copy code", callback: (event) => void copy(event) }],
  });
}
