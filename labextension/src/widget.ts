// The panel as an anywidget module. jupyter_gpumem/panel/hosts/widget.py is its other half.
import { page, Requests } from "./host";
import type { Details, WidgetMessage, WidgetState } from "./protocol";
import { draw, erase } from "./view/panel";

interface Model {
  get<Key extends keyof WidgetState>(key: Key): WidgetState[Key];
  on(event: string, callback: (message: WidgetMessage) => void): void;
  off(event: string, callback: (message: WidgetMessage) => void): void;
  send(message: object): void;
}

const ENDED = "This panel is out of date, since its kernel has ended or restarted. Run `%gpumem panel` again.";
const UNHEARD = `This panel is out of date until its kernel answers. If that kernel has gone, run \`%gpumem panel\` again.`;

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
  // State that was saved in the notebook looks just like a kernel's, so only news from the kernel makes it live.
  let isHeard = false;
  const update = () => {
    const host = labHost?.() ?? { ask: requests.ask };
    const stale = host.hasEnded || !isHeard;
    const notice = stale ? { text: host.hasEnded ? ENDED : UNHEARD } : undefined;
    draw(root, { now: model.get("now"), details: withCode ?? model.get("details"), stale, host, notice });
  };
  const greet = () => {
    try {
      model.send({});
    } catch {
      // The comm has been disposed of, or the state was saved without one.
    }
  };
  const ended = new AbortController();
  const labHost = page.jupyterGpumemHost?.(
    { instance: model.get("instance"), element: el, changed: update },
    ended.signal,
  );
  const listeners = Object.entries<(message: WidgetMessage) => void>({
    "change:now": () => {
      isHeard = true;
      update();
    },
    "change:details": () => {
      withCode = null;
      update();
      // A front end may apply a change of state after the message that followed it.
      model.send({});
    },
    "msg:custom": ({ details, answer }) => {
      withCode = details ?? withCode;
      isHeard = true;
      update();
      if (answer) {
        requests.receive(answer);
      }
    },
    // The widget manager tells of a restart so, and of a line that is back. Only a kernel that lives can answer.
    comm_live_update: () => {
      isHeard = false;
      requests.giveUp();
      update();
      greet();
    },
  });
  update();
  listeners.forEach(([event, listener]) => model.on(event, listener));
  greet();
  return () => {
    listeners.forEach(([event, listener]) => model.off(event, listener));
    ended.abort();
    erase(root);
    el.replaceChildren();
  };
}

export default { render };
