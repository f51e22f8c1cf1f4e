// Carries out a fix in the notebook. Each function gives null, or the reason for stopping.
import { type Ask, type Editor, isSameSource } from "../host";
import type { Fix, Step } from "../protocol";

export async function runStep({ code, place }: Step, editor: Editor): Promise<string | null> {
  return place ? editor.runCell(place) : editor.runCode(code ?? "");
}

export async function applyAndRun(finding: string, fixId: string, editor: Editor, ask: Ask): Promise<string | null> {
  // The kernel checks once more that a rerun loses nothing.
  const { fix, lines } = await ask("begin-and-run", finding, fixId);
  if (!fix) {
    return lines.join(" ");
  }
  const steps = fix.steps.filter((step) => !step.is_done);
  const refused = whyNotToRun(fix, steps, editor) ?? editor.apply(fix.edits);
  if (refused) {
    return refused;
  }
  for (const [at, step] of steps.entries()) {
    // The user may type while an earlier step runs.
    const stopped = whyNotToRun(fix, steps.slice(at), editor) ?? (await runStep(step, editor));
    if (stopped) {
      return stopped;
    }
  }
  return null;
}

/** Only the code that the kernel has checked may run unasked. */
function whyNotToRun(fix: Fix, steps: Step[], editor: Editor): string | null {
  for (const place of steps.flatMap((step) => step.place ?? [])) {
    const now = editor.sourceOf(place);
    const checked = [place.source, ...fix.edits.map((edit) => edit.source)];
    if (!checked.some((source) => isSameSource(now, source))) {
      const fate = now === null ? "is no longer in this notebook" : "has changed since it ran";
      return `Stopped, because cell [${place.count}] must run again, and it ${fate}.`;
    }
  }
  return null;
}
