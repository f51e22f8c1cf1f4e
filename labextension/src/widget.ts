// The panel as an anywidget module. jupyter_gpumem/panel/widget.py is its other half.
import { page } from "./editor";
import type { Details, WidgetState } from "./protocol";
import { draw, erase } from "./view/panel";

interface Model {
  get<Key extends keyof WidgetState>(key: Key): WidgetState[Key];
  on(event: string, callback: (message: Details) => void): void;
  off(event: string, callback: (message: Details) => void): void;
  send(message: object): void;
}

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
  // The state may be saved in the notebook, so the code for the buttons comes in a message after each change.
  let withCode: Details | null = null;
  const update = () => draw(root, { now: model.get("now"), details: withCode ?? model.get("details"), editor });
  const listeners = Object.entries<(message: Details) => void>({
    "change:now": update,
    "change:details": () => {
      withCode = null;
      update();
      // A front end may apply a change of state after the message that followed it.
      model.send({});
    },
    "msg:custom": (message) => {
      withCode = message;
      update();
    },
  });
  update();
  listeners.forEach(([event, listener]) => model.on(event, listener));
  model.send({});
  return () => {
    listeners.forEach(([event, listener]) => model.off(event, listener));
    erase(root);
    el.replaceChildren();
  };
}

export default { render };
