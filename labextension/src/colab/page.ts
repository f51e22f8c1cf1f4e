// The page that jupyter_gpumem/panel/hosts/server.py serves. It runs in a frame, behind Colab's port proxy.
import { Requests } from "../host";
import type { PageUpdate, Update } from "../protocol";
import { draw } from "../view/panel";
import type { Answered, Asked, PageState, Theme } from "./messages";

const LONGEST_PAUSE_MS = 60_000;
const root = document.body.appendChild(document.createElement("div"));
let live = false;
const requests = new Requests((request) => parent.postMessage({ gpumem: "ask", request } satisfies Asked, "*"));

function tellParent(): void {
  const state: PageState = { gpumem: "page", live, height: root.offsetHeight };
  parent.postMessage(state, "*");
}

async function follow(): Promise<never> {
  let frame: Update = {};
  let version = 0;
  let pauseMs = 1000;
  for (;;) {
    try {
      // The server holds the request until it has something newer.
      const response = await fetch(`frame?after=${version}`, { cache: "no-store" });
      const update = (await response.json()) as PageUpdate;
      frame = { ...frame, ...update };
      version = update.version;
      live = true;
      pauseMs = 1000;
      draw(root, { ...frame, host: { ask: requests.ask } });
      tellParent();
    } catch {
      live = false;
      version = 0;
      const notice = { text: "The kernel does not answer. If it has restarted, run `%gpumem sidebar` again." };
      draw(root, { ...frame, notice, stale: true });
      tellParent();
      await new Promise((resume) => setTimeout(resume, pauseMs));
      pauseMs = Math.min(pauseMs * 2, LONGEST_PAUSE_MS);
    }
  }
}

addEventListener("message", ({ source, data }: MessageEvent<Theme | Answered | null>) => {
  if (source === parent && data?.gpumem === "theme") {
    Object.assign(document.documentElement.style, { color: data.color, colorScheme: data.scheme });
  } else if (source === parent && data?.gpumem === "answer") {
    requests.receive(data.answer);
  }
});
document.body.style.margin = "0";
new ResizeObserver(tellParent).observe(root);
void follow();
