import { render } from "preact";
import { useState } from "preact/hooks";

import type { Host } from "../host";
import type { Details, Finding, Now, Update } from "../protocol";
import { HostContext, useHost } from "./context";
import { DeathView, type Earlier } from "./death";
import { cardOf, FindingView } from "./finding";
import { MeterView } from "./meter";
import { Rankings, Section } from "./rankings";
import { Button, Hint, Result, Sentence } from "./text";
import { FreeMemory, KeptMemory, Listed, ReportSwitch } from "./tools";

/** A word from the host, shown above the figures or in their place. */
export interface Notice {
  text: string;
  action?: { label: string; run: () => void };
}

export interface Shown extends Update {
  notice?: Notice;
  host?: Host;
  /** The notebook that the figures belong to, where the host has several. */
  title?: string;
  /** Of that notebook and its kernel. What a button has said or prepared is forgotten when it changes. */
  identity?: string;
  /** The figures no longer follow a kernel. */
  stale?: boolean;
  earlier?: Earlier;
}

// Inside a notebook, JupyterLab's shortcuts would take Enter and Space away from the buttons, unless this attribute is
// set. It is not set for a key such as Ctrl+S. A listener on the window comes before JupyterLab's on the document.
addEventListener(
  "keydown",
  ({ target, ctrlKey, metaKey, altKey }) => {
    const panel = target instanceof Element ? target.closest(".gpumem-panel, .gpumem-retry-slot") : null;
    panel?.toggleAttribute("data-lm-suppress-shortcuts", !(ctrlKey || metaKey || altKey));
  },
  true,
);

/** Draws the panel in `element`, or brings it up to date without losing focus or scroll positions. */
export function draw(element: HTMLElement, shown: Shown): void {
  render(<Panel key={shown.identity} {...shown} />, element);
}

export function erase(element: HTMLElement): void {
  render(null, element);
}

function Panel({ now, details, notice, host = {}, title, stale, earlier }: Shown) {
  return (
    <div
      class={stale ? "gpumem-panel gpumem-stale" : "gpumem-panel"}
      role="region"
      aria-label="GPU and RAM use"
      tabIndex={-1}
    >
      <style>{PANEL_STYLE}</style>
      <header class="gpumem-row">
        <h2 title={title}>{title ?? "Memory"}</h2>
        {now && (
          <span class={now.running && !stale ? "gpumem-status gpumem-running" : "gpumem-status gpumem-hint"}>
            {stale ? "Not live" : now.status}
          </span>
        )}
      </header>
      {notice && (
        <div class="gpumem-notice">
          <p role="status">
            <Sentence text={notice.text} />
          </p>
          {notice.action && (
            <Button primary onClick={notice.action.run}>
              {notice.action.label}
            </Button>
          )}
        </div>
      )}
      {now?.alert && (
        <p class="gpumem-alert" role="alert">
          ▲ <Sentence text={now.alert} />
        </p>
      )}
      <HostContext.Provider value={{ host: stale ? { hasEnded: true } : host, running: Boolean(now?.running) }}>
        {now && <Body key={stale} now={now} details={details} earlier={earlier} />}
      </HostContext.Provider>
    </div>
  );
}

function Body({ now, details, earlier }: { now: Now; details?: Details; earlier?: Earlier }) {
  const host = useHost();
  const { ask } = host;
  // A busy kernel hears of a dismissal only after the queued cells.
  const [leaving, setLeaving] = useState<string[]>([]);
  const all = details?.findings ?? [];
  const findings = all.filter((finding) => !finding.is_dismissed && !leaving.includes(finding.id));
  const finished = findings.filter((finding) => cardOf(finding, host).tone === "done");
  const open = findings.filter((finding) => !finished.includes(finding));
  const isUrgent = (finding: Finding) =>
    cardOf(finding, host).tone === "warning" || finding.fixes.some((fix) => fix.is_begun);
  const lead = open.slice(0, 1).find(isUrgent);
  const rest = open.filter((finding) => finding !== lead);
  const view = (finding: Finding) => {
    const dismiss = () => {
      document.activeElement?.closest<HTMLElement>(".gpumem-panel")?.focus({ preventScroll: true });
      setLeaving((ids) => [...ids, finding.id]);
      void ask?.("dismiss", finding.id).then(() => setLeaving((ids) => ids.filter((id) => id !== finding.id)));
    };
    const run = finding.cells.map((place) => place.count);
    const retry = details?.retry?.finding === finding.id ? details.retry : undefined;
    return <FindingView key={[finding.id, ...run].join()} finding={finding} retry={retry} onDismiss={ask && dismiss} />;
  };
  const moment = now.running ? "running" : now.status; // what a button has said is out of date after the next cell
  const hidden = all.length - findings.length;
  return (
    <>
      {lead && (
        <p class="gpumem-hint">
          {now.meters
            .slice(0, 3)
            .map((meter) => `${meter.label} ${meter.text}`)
            .join(" · ")}
        </p>
      )}
      {details?.outcomes.map(({ done, text }) => (
        <Result key={text} said={{ done, lines: [text] }} />
      ))}
      {finished.map(view)}
      {lead && view(lead)}
      <DeathView crash={details?.crash} earlier={earlier} />
      {ask && <KeptMemory key={`kept ${moment}`} text={now.kept} ask={ask} />}
      <div class="gpumem-columns">
        {now.meters.map((meter) => (
          <MeterView key={meter.label} meter={meter} />
        ))}
      </div>
      <p class="gpumem-graph">
        <strong>Autograd graph:</strong> {now.graph}
      </p>
      {!details && <Hint text="Holders and findings follow shortly." />}
      {details && (all.length === 0 || rest.length > 0 || hidden > 0 || details.more_findings > 0) && (
        <Section title={lead ? "More findings" : "Findings"}>
          {rest.map(view)}
          {all.length === 0 && <Hint text={nothingFound(details)} />}
          {details.more_findings > 0 && (
            <Hint text={`And ${details.more_findings} more. Run \`%gpumem\` to see them all.`} />
          )}
          {hidden > 0 && ask && (
            <button class="gpumem-link gpumem-hint" onClick={() => void ask("bring-back")}>
              Show {hidden} dismissed finding{hidden === 1 ? "" : "s"}
            </button>
          )}
        </Section>
      )}
      {details && <Rankings details={details} />}
      {ask && <Listed key={`unused ${moment}`} label="Unused variables" action="unused" ask={ask} />}
      {ask && (
        <Listed key={`kernels ${moment}`} label="All my kernels" action="kernels" ask={ask} basis={host.kernels} />
      )}
      {ask && <FreeMemory key={`free ${moment}`} ask={ask} />}
      {ask && details && <ReportSwitch isOn={details.always_report} ask={ask} />}
    </>
  );
}

function nothingFound({ truncated }: Details): string {
  return truncated
    ? "No waste found in the part that was scanned. Run `%gpumem` for a full scan."
    : "No waste found. Run your cells: if one wastes memory, its fix appears here.";
}
