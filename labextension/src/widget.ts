// The panel as an anywidget module. jupyter_gpumem/panel/widget.py is its other half.
import { page, Requests } from "./host";
import type { Details, WidgetMessage, WidgetState } from "./protocol";
import { draw, erase } from "./view/panel";

interface Model {
  get<Key extends keyof WidgetState>(key: Key): WidgetState[Key];
  on(event: string, callback: (message: WidgetMessage) => void): void;
  off(event: string, callback: (message: WidgetMessage) => void): void;
  send(message: object): void;
}

const STALE = "This panel is out of date: its kernel has restarted or does not answer. Run `%gpumem panel` again.";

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

  const requests = new Requests((request) => model.send(request));
  page.jupyterGpumemAsk = requests.ask;
  // The state may be saved in the notebook, so the code for the buttons comes in a message after each change.
  let withCode: Details | null = null;
  let stale = false;
  const update = () => {
    const shown = { now: model.get("now"), details: withCode ?? model.get("details") };
    draw(root, { ...shown, stale, host: lab ?? { ask: requests.ask }, notice: stale ? { text: STALE } : undefined });
  };
  const ended = new AbortController();
  const lab = page.jupyterGpumemHost?.(el, update, ended.signal);
  const listeners = Object.entries<(message: WidgetMessage) => void>({
    "change:now": update,
    "change:details": () => {
      withCode = null;
      update();
      // A front end may apply a change of state after the message that followed it.
      model.send({});
    },
    "msg:custom": ({ details, answer }) => {
      withCode = details ?? withCode;
      stale = false;
      update();
      if (answer) {
        requests.receive(answer);
      }
    },
    // The widget manager tells of a restart so, and of a line that is back. Only a kernel that lives can answer.
    comm_live_update: () => {
      stale = true;
      requests.giveUp();
      update();
      try {
        model.send({});
      } catch {
        // The comm has been disposed of.
      }
    },
  });
  update();
  listeners.forEach(([event, listener]) => model.on(event, listener));
  model.send({});
  return () => {
    listeners.forEach(([event, listener]) => model.off(event, listener));
    ended.abort();
    erase(root);
    el.replaceChildren();
  };
}

export default { render };
