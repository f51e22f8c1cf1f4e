import { type ComponentChildren, render } from "preact";
import { useRef, useState } from "preact/hooks";

import type { Editor } from "../editor";
import type { Details, Now, Place, Ranked, Update } from "../protocol";
import { FindingView } from "./finding";
import { MeterView } from "./meter";
import { Hint, Result, Sentence } from "./text";

/** A word from the host, shown above the figures or in their place. */
export interface Notice {
  text: string;
  action?: { label: string; run: () => void };
}

export interface Shown extends Update {
  notice?: Notice;
  editor?: Editor;
  /** The notebook that the figures belong to, where the host has several. */
  title?: string;
  /** The figures no longer follow a kernel. */
  stale?: boolean;
}

/** Draws the panel in `element`, or brings it up to date without losing focus or scroll positions. */
export function draw(element: HTMLElement, shown: Shown): void {
  render(<Panel key={shown.title} {...shown} />, element);
}

export function erase(element: HTMLElement): void {
  render(null, element);
}

function Panel({ now, details, notice, editor, title, stale }: Shown) {
  return (
    // The attribute keeps JupyterLab's shortcuts from taking Enter and Space away from the buttons.
    <div class="gpumem-panel" role="region" aria-label="GPU and RAM use" data-lm-suppress-shortcuts>
      <style>{PANEL_STYLE}</style>
      <header class="gpumem-row">
        <h2 title={title}>{title ?? "Memory"}</h2>
        {now && !stale && (
          <span class={now.running ? "gpumem-status gpumem-running" : "gpumem-status gpumem-hint"}>{now.status}</span>
        )}
      </header>
      {notice && (
        <div class="gpumem-notice">
          <p role="status">
            <Sentence text={notice.text} />
          </p>
          {notice.action && (
            <button class="gpumem-button gpumem-primary" onClick={notice.action.run}>
              {notice.action.label}
            </button>
          )}
        </div>
      )}
      {now?.alert && (
        <p class="gpumem-alert" role="alert">
          ▲ <Sentence text={now.alert} />
        </p>
      )}
      {now && <Figures now={now} details={details} editor={editor} />}
    </div>
  );
}

function Figures({ now, details, editor }: { now: Now; details?: Details; editor?: Editor }) {
  const lists = useRef<HTMLDivElement>(null);
  const warnings = details?.findings.filter((finding) => finding.severity === "warning").length ?? 0;
  const toFindings = () => lists.current?.querySelector(".gpumem-warning")?.scrollIntoView({ block: "nearest" });
  return (
    <>
      {warnings > 0 && now.meters.length > 2 && (
        // So many meters can push the findings out of sight.
        <button class="gpumem-link gpumem-danger" onClick={toFindings}>
          ▲ {warnings === 1 ? "A warning" : "Warnings"} below
        </button>
      )}
      <div class="gpumem-columns">
        {now.meters.map((meter) => (
          <MeterView key={meter.label} meter={meter} />
        ))}
      </div>
      <p class="gpumem-graph">
        <strong>Autograd graph:</strong> {now.graph}
      </p>
      <div class="gpumem-lists" ref={lists}>
        {details ? <Lists details={details} editor={editor} /> : <Hint text="Holders and findings follow shortly." />}
      </div>
    </>
  );
}

function Lists({ details, editor }: { details: Details; editor?: Editor }) {
  const { findings, more_findings, holders, truncated, cells } = details;
  const [refusal, setRefusal] = useState<string | null>(null);
  const reveal = (place: Place) => editor && (() => void editor.reveal(place).then(setRefusal));
  return (
    <>
      <Section title="Findings">
        {findings.map((finding) => (
          <FindingView key={finding.key} finding={finding} editor={editor} />
        ))}
        {findings.length === 0 && (
          <Hint
            text={
              truncated
                ? "No waste found in the part that was scanned. Run `%gpumem` for a full scan."
                : "No waste found. Run your cells: if one wastes memory, its fix appears here."
            }
          />
        )}
        {more_findings > 0 && <Hint text={`And ${more_findings} more. Run \`%gpumem\` to see them all.`} />}
      </Section>
      <div class="gpumem-columns">
        <Section title="Largest holders">
          <ol class="gpumem-ranking gpumem-holders">
            {holders.map((holder) => (
              <Rank key={holder.name + holder.note} item={holder} />
            ))}
          </ol>
          {holders.length === 0 && <Hint text="No large variable yet. Load a model or some data to see it here." />}
          {truncated && <Hint text="The scan was cut short, so these sizes are lower bounds." />}
        </Section>
        <Section title="Cells by growth">
          <ol class="gpumem-ranking gpumem-cells">
            {cells.map((cell) => (
              <Rank key={cell.name} item={cell} onClick={reveal(cell.place)} />
            ))}
          </ol>
          {cells.length === 0 && <Hint text="No cell has added much memory. Run one to see what it takes." />}
          <Result outcome={refusal ? { done: false, text: refusal } : null} />
        </Section>
      </div>
    </>
  );
}

function Section({ title, children }: { title: string; children: ComponentChildren }) {
  return (
    <section aria-label={title}>
      <h3 class="gpumem-heading">{title}</h3>
      {children}
    </section>
  );
}

function Rank({ item, onClick }: { item: Ranked; onClick?: () => void }) {
  const name = <code title={item.name}>{item.name}</code>;
  return (
    <li>
      <div class="gpumem-row">
        {onClick ? (
          <button class="gpumem-link" onClick={onClick}>
            {name}
          </button>
        ) : (
          name
        )}
        <span class="gpumem-figure">{item.size}</span>
      </div>
      <div class="gpumem-share" style={{ width: `${item.percent}%` }} />
      {item.note && <Hint text={item.note} />}
    </li>
  );
}
