import { createContext } from "preact";
import { useContext, useState } from "preact/hooks";

import type { Host } from "../host";
import type { Said } from "./text";

/** `running` says that a cell keeps the kernel from answering. */
export const HostContext = createContext<{ host: Host; running: boolean }>({ host: {}, running: false });

export function useHost(): Host {
  return useContext(HostContext).host;
}

export function failure(text: string | null): Said | null {
  return text === null ? null : { done: false, lines: [text] };
}

/** For a button that needs the kernel: what came of its last click, and a way to start its work, once at a time. */
export function useAction(): [Said | null, (work: () => Promise<Said | null>) => void, () => void] {
  const { running } = useContext(HostContext);
  const [said, setSaid] = useState<Said | "working" | "must-wait" | null>(null);
  const start = (work: () => Promise<Said | null>) => {
    if (said !== "working") {
      setSaid(running ? "must-wait" : "working");
      if (!running) {
        void work().then(setSaid);
      }
    }
  };
  const clear = () => setSaid(null);
  if (said === "must-wait") {
    const wait = "A cell is running, and the kernel does one thing at a time. Click again once it has ended.";
    return [running ? failure(wait) : null, start, clear];
  }
  return [said === "working" ? { lines: ["Waiting for the kernel…"] } : said, start, clear];
}
