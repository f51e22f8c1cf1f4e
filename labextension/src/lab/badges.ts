import type { Cell } from "@jupyterlab/cells";
import type { Notebook } from "@jupyterlab/notebook";

import type { Badge } from "../protocol";
import { executionCount } from "./find";

/** A line under each executed cell. It is no part of the document, so it is never saved. */
export class Badges {
  private readonly byCell = new Map<string, Badge>();
  private readonly nodes = new WeakMap<Cell, HTMLElement>();

  constructor(private readonly notebook: Notebook) {
    // Moving a cell makes a new widget for it.
    notebook.model?.cells.changed.connect(() => requestAnimationFrame(() => this.add([])));
  }

  add(badges: Badge[]): void {
    badges.forEach((badge) => this.byCell.set(badge.cell_id, badge));
    if (!this.notebook.isDisposed) {
      this.notebook.widgets.forEach((cell) => this.update(cell));
    }
  }

  clear(): void {
    this.byCell.clear();
    this.add([]);
  }

  private update(cell: Cell): void {
    const badge = this.byCell.get(cell.model.sharedModel.getId());
    const node = this.nodes.get(cell) ?? (badge && this.attach(cell));
    if (node) {
      const current = badge?.count === executionCount(cell) ? badge : undefined;
      node.hidden = !current;
      if (current && node.title !== current.title) {
        node.textContent = current.text;
        node.title = current.title;
      }
    }
  }

  private attach(cell: Cell): HTMLElement {
    const node = document.createElement("div");
    node.className = "gpumem-badge";
    this.nodes.set(cell, node);
    // The badge arrives before the reply that numbers the cell.
    cell.model.stateChanged.connect(() => cell.isDisposed || this.update(cell));
    void cell.ready.then(() => cell.node.querySelector(".jp-Cell-inputWrapper")?.after(node));
    return node;
  }
}
