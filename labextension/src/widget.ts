// The panel as an anywidget module. jupyter_gpumem/panel/widget.py is its other half.
import { page } from "./editor";
import type { WidgetState } from "./protocol";
import { draw, erase } from "./view/panel";

interface Model {
  get<Key extends keyof WidgetState>(key: Key): WidgetState[Key];
  on(event: string, callback: () => void): void;
  off(event: string, callback: () => void): void;
}

const EVENTS = ["change:now", "change:details"];

function render({ model, el }: { model: Model; el: HTMLElement }): () => void {
  // The static picture is a second output. It shows wherever this code does not run.
  const hidePicture = document.createElement("style");
  const picture = `.${CSS.escape(model.get("picture_class"))}`;
  // One page of JupyterLab may also hold a copy of this notebook, whose picture must stay.
  hidePicture.textContent = `${picture}:not(.jp-OutputArea *),.jp-OutputArea:has(.gpumem-widget) ${picture}{display:none}`;
  const root = document.createElement("div");
  root.className = "gpumem-widget";
  root.style.maxWidth = model.get("narrow") ? "360px" : "900px";
  el.append(hidePicture, root);

  const editor = page.jupyterGpumemEditor?.(el);
  const update = () => draw(root, { now: model.get("now"), details: model.get("details"), editor });
  update();
  EVENTS.forEach((event) => model.on(event, update));
  return () => {
    EVENTS.forEach((event) => model.off(event, update));
    erase(root);
    el.replaceChildren();
  };
}

export default { render };
