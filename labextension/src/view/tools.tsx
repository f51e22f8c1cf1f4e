// The controls that belong to no finding.
import { useEffect, useRef, useState } from "preact/hooks";

import type { Ask } from "../host";
import { copyText } from "./clipboard";
import { useAction } from "./context";
import { Button, Result, type Said, Sentence } from "./text";

export function KeptMemory({ text, ask }: { text: string | null; ask: Ask }) {
  const [said, start] = useAction();
  return (
    <>
      {text && (
        <div class="gpumem-notice gpumem-kept">
          <p>
            <Sentence text={text} />
          </p>
          <Button onClick={() => start(() => ask("return"))}>Hand it back</Button>
        </div>
      )}
      <Result said={said} />
    </>
  );
}

interface ListedProps {
  label: string;
  action: "unused" | "kernels";
  ask: Ask;
  /** An open list is made again when this changes. */
  basis?: string;
}

/** A list that the kernel makes on request, since that takes time. */
export function Listed({ label, action, ask, basis }: ListedProps) {
  const [said, start, clear] = useAction();
  const [code, setCode] = useState("");
  const [copied, setCopied] = useState<Said | null>(null);
  const list = () =>
    start(async () => {
      const { done, lines, target } = await ask(action);
      setCode(target);
      // Memory changes, and the kernels of other servers end, without a word to this page.
      const age = action === "kernels" ? [`This list is from ${new Date().toLocaleTimeString()}.`] : [];
      return done ? { lines: [...lines, ...age] } : { done, lines };
    });
  useEffect(() => void (said && list()), [basis]);
  const toggle = () => {
    setCode("");
    setCopied(null);
    return said ? clear() : list();
  };
  const copy = async () => {
    const done = await copyText(code);
    setCopied({ done, lines: [done ? "Copied. Paste it into a new cell." : "The browser refused to copy."] });
  };
  return (
    <div class="gpumem-fix">
      <button class="gpumem-button" aria-expanded={said !== null} onClick={toggle}>
        {label}
      </button>
      <Result said={said} />
      {code && <Button onClick={() => void copy()}>Copy the del line</Button>}
      <Result said={copied} />
    </div>
  );
}

export function FreeMemory({ ask }: { ask: Ask }) {
  const [said, start, clear] = useAction();
  const [preview, setPreview] = useState<string | null>(null);
  const box = useRef<HTMLDivElement>(null);
  // It is at the panel's end, so what it says would push it out of sight.
  const lines = said?.lines.join();
  useEffect(() => void (lines && box.current?.scrollIntoView({ block: "nearest" })), [lines]);
  const look = async () => {
    const { done, lines, target } = await ask("preview-free");
    setPreview(done ? target : null);
    return done ? { lines } : { done, lines };
  };
  const free = (target: string) => {
    setPreview(null);
    return ask("free", target);
  };
  const cancel = () => {
    setPreview(null);
    clear();
  };
  return (
    <div class="gpumem-fix" ref={box}>
      <Result said={said} />
      <div class="gpumem-actions">
        {/* One element for both clicks, so that it keeps the focus. */}
        <Button primary={preview !== null} onClick={() => start(preview === null ? look : () => free(preview))}>
          {preview === null ? "Free memory" : "Drop and free"}
        </Button>
        {preview !== null && <Button onClick={cancel}>Cancel</Button>}
      </div>
    </div>
  );
}

export function ReportSwitch({ isOn, ask }: { isOn: boolean; ask: Ask }) {
  // A busy kernel takes the request only after the queued cells.
  const [wanted, setWanted] = useState(isOn);
  useEffect(() => setWanted(isOn), [isOn]);
  const change = (on: boolean) => {
    setWanted(on);
    void ask("switch", on ? "on" : "off").then(({ done }) => done || setWanted(!on));
  };
  return (
    <label class="gpumem-switch">
      <input type="checkbox" role="switch" checked={wanted} onChange={(event) => change(event.currentTarget.checked)} />
      <span>
        Show the full report under every cell
        {wanted !== isOn && <span class="gpumem-hint"> (once the kernel is free)</span>}
      </span>
    </label>
  );
}
