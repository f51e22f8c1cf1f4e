// Runs in Colab's output frame. It shows the live page only once that has heard from the kernel, and the widget
// until then, so that a port proxy that fails leaves a working panel and no broken frame.
import { page, refusal } from "../host";
import type { Answered, Asked, PageState, Theme } from "./messages";

const FRAME = 'iframe[src*="/gpumem-"]';
const style = document.body.appendChild(document.createElement("style"));
// Out of sight but laid out, because the page measures its own height.
style.textContent = `${FRAME}{position:absolute;top:0;visibility:hidden;height:0}`;

addEventListener("message", ({ source, data }: MessageEvent<PageState | Asked | null>) => {
  const frame = [...document.querySelectorAll<HTMLIFrameElement>(FRAME)].find((one) => one.contentWindow === source);
  if (frame && data?.gpumem === "ask") {
    const { id, action, target, fix } = data.request;
    const unreachable = refusal("This button cannot reach the kernel here. `%gpumem help` lists the commands.");
    void (page.jupyterGpumemAsk?.(action, target, fix) ?? Promise.resolve(unreachable)).then((answer) => {
      const answered: Answered = { gpumem: "answer", answer: { ...answer, id } };
      frame.contentWindow?.postMessage(answered, "*");
    });
  }
  if (!frame || data?.gpumem !== "page") {
    return;
  }
  if (data.live) {
    style.textContent = `.gpumem-widget,.gpumem-picture{display:none}${FRAME}{display:block;max-width:360px}`;
  }
  frame.height = String(Number(data.height) + 1);
  const { color, colorScheme } = getComputedStyle(frame);
  const theme: Theme = { gpumem: "theme", color, scheme: colorScheme };
  frame.contentWindow?.postMessage(theme, "*");
});
