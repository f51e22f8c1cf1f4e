import { useState } from "preact/hooks";

import type { Editor } from "../editor";
import type { Copy, Finding, Fix, Listing } from "../protocol";
import { copyText } from "./clipboard";
import { Hint, type Outcome, Result, Sentence } from "./text";

const LINE_CLASS = { " ": "", "+": "gpumem-added", "-": "gpumem-removed", "…": "gpumem-hint" };

export function FindingView({ finding, editor }: { finding: Finding; editor?: Editor }) {
  const [refusal, setRefusal] = useState<string | null>(null);
  const [best, ...others] = finding.fixes;
  const { place } = finding;
  const reveal = editor && place ? () => void editor.reveal(place).then(setRefusal) : undefined;
  return (
    <article class={`gpumem-finding gpumem-${finding.severity}`}>
      <div class={reveal ? "gpumem-clickable" : undefined} onClick={reveal}>
        <p class="gpumem-rule">
          <strong>{finding.severity === "warning" ? "▲ Warning" : "● Note"}</strong> {finding.rule}
        </p>
        <p class="gpumem-message">
          <Sentence text={finding.message} />
        </p>
        {finding.where && <p>{reveal ? <button class="gpumem-link">Go to {finding.where}</button> : finding.where}</p>}
      </div>
      <Result outcome={refusal ? { done: false, text: refusal } : null} />
      {finding.why && <Hint text={finding.why} />}
      {best && <FixView key={identity(best)} fix={best} editor={editor} />}
      {others.length > 0 && (
        <details>
          <summary>{others.length === 1 ? "Another way" : `${others.length} other ways`}</summary>
          {others.map((fix) => (
            <FixView key={identity(fix)} fix={fix} editor={editor} />
          ))}
        </details>
      )}
    </article>
  );
}

/** A fix for a new run of the cell starts afresh, without the outcome of the last click. */
function identity(fix: Fix): string {
  return [fix.title, ...fix.edits.map((edit) => edit.count)].join();
}

function FixView({ fix, editor }: { fix: Fix; editor?: Editor }) {
  const [outcome, setOutcome] = useState<Outcome | null>(null);
  const [refused, setRefused] = useState(false);
  const canApply = editor !== undefined && fix.edits.length > 0;

  const apply = () => {
    const refusal = editor?.apply(fix.edits);
    setRefused(Boolean(refusal));
    setOutcome({ done: !refusal, text: refusal ?? `Applied. ${fix.next_steps}` });
  };
  const copy = async ({ text, hint }: Copy) => {
    const done = await copyText(text);
    setOutcome({ done, text: done ? `Copied. ${hint}` : "The browser refused to copy. Run `%gpumem fix` instead." });
  };

  return (
    <div class="gpumem-fix">
      <p>
        <strong>Fix:</strong> <Sentence text={fix.title} />
      </p>
      {fix.listings.map((listing) => (
        <ListingView key={listing.caption} listing={listing} />
      ))}
      {fix.keeps_results && <Hint text={fix.keeps_results} />}
      <div class="gpumem-actions">
        {canApply && (
          <button class="gpumem-button gpumem-primary" onClick={apply}>
            Apply fix
          </button>
        )}
        {fix.listings.map(
          ({ copy: what, is_edit }) =>
            what &&
            (!is_edit || !canApply || refused) && (
              <button key={what.label} class="gpumem-button" onClick={() => void copy(what)}>
                {what.label}
              </button>
            ),
        )}
      </div>
      <Result outcome={outcome} />
    </div>
  );
}

function ListingView({ listing }: { listing: Listing }) {
  return (
    <div class="gpumem-listing" role="group" aria-label={listing.caption}>
      <div class="gpumem-caption">{listing.caption}</div>
      <div class="gpumem-lines" tabIndex={0}>
        {listing.lines.map(({ mark, text }, index) => (
          <div key={index} class={LINE_CLASS[mark]}>
            <span>
              {mark} {text.slice(0, text.length - text.trimStart().length)}
            </span>
            <span>{text.trimStart()}</span>
          </div>
        ))}
      </div>
    </div>
  );
}
