import { useState } from "preact/hooks";

import type { Crash, Update } from "../protocol";
import { HostContext, useHost } from "./context";
import { FindingView } from "./finding";
import { MeterView } from "./meter";
import { Rankings } from "./rankings";
import { Sentence } from "./text";

/** What the host saw last of a kernel that has died. */
export interface Earlier extends Update {
  forget(): void;
}

/** `crash` is what the dead kernel's journal tells. It stays beside the new kernel's figures until it is dismissed. */
export function DeathView({ crash, earlier }: { crash?: Crash | null; earlier?: Earlier }) {
  const { ask } = useHost();
  const [dismissed, setDismissed] = useState<string | null>(null);
  const lines = crash?.lines ?? (earlier?.now ? ["The last kernel died, and left no record of a running cell."] : []);
  if (lines.length === 0 || (dismissed === lines.join() && !earlier)) {
    return null;
  }
  const dismiss = () => {
    setDismissed(lines.join());
    earlier?.forget();
    void ask?.("forget-crash");
  };
  // The journal has only masked code. What the page saw of the same finding has the true code, to copy.
  const [recorded] = crash?.findings ?? [];
  const seen = earlier?.details?.findings.find((finding) => !recorded || finding.rule === recorded.rule);
  const finding = seen ?? recorded;
  return (
    <section class="gpumem-notice gpumem-death" aria-label="The kernel that died">
      <div class="gpumem-row gpumem-rule">
        <strong>▲ A kernel died</strong>
        <button class="gpumem-link gpumem-figure" onClick={dismiss}>
          Dismiss
        </button>
      </div>
      {lines.map((line, index) => (
        <p key={index} class={index ? undefined : "gpumem-message"}>
          <Sentence text={line} />
        </p>
      ))}
      <HostContext.Provider value={{ host: { hasEnded: true }, running: false }}>
        {finding && <FindingView key={finding.id} finding={finding} />}
        {earlier?.now && (
          <details>
            <summary>Its last figures</summary>
            {earlier.now.meters.map((meter) => (
              <MeterView key={meter.label} meter={meter} />
            ))}
            {earlier.details && <Rankings details={earlier.details} />}
          </details>
        )}
      </HostContext.Provider>
    </section>
  );
}
