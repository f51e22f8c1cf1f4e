import { useContext } from "preact/hooks";

import type { Editor, Host } from "../host";
import type { Card, Finding, Retry } from "../protocol";
import { failure, HostContext, useAction, useHost, useReveal } from "./context";
import { FixView } from "./fix";
import { RetryView } from "./retry";
import { changedCells, leadingFix, sightOfFinding } from "./sight";
import { Button, Hint, Result, Sentence } from "./text";

interface Props {
  finding: Finding;
  retry?: Retry;
  onDismiss?: () => void;
}

function hostFor(finding: Finding, host: Host): Host {
  return { ...host, editor: host.editor?.knowing(finding.fixes.flatMap((fix) => fix.edits)) };
}

/** Worked out at each drawing, so that typing and undo show at once. */
export function cardOf(finding: Finding, host: Host): Card {
  return finding.cards[sightOfFinding(finding, hostFor(finding, host))];
}

export function FindingView(props: Props) {
  const { host, running } = useContext(HostContext);
  const card = cardOf(props.finding, host);
  if (card.tone === "done") {
    return <Result said={{ done: true, lines: [card.text] }} />;
  }
  return (
    <HostContext.Provider value={{ host: hostFor(props.finding, host), running }}>
      <CardView {...props} card={card} />
    </HostContext.Provider>
  );
}

function CardView({ finding, card, retry, onDismiss }: Props & { card: Card }) {
  const host = useHost();
  const { editor } = host;
  const [missing, revealPlace] = useReveal();
  const leading = leadingFix(finding, host);
  const others = finding.fixes.filter((fix) => fix !== leading);
  const { place } = finding;
  const offersRetry = retry !== undefined && (!editor || editor.isRetrying() || editor.canRetry(retry));
  const reveal = revealPlace && place ? () => revealPlace(place) : undefined;
  return (
    <article class={`gpumem-finding gpumem-${card.tone}`}>
      <div class="gpumem-row gpumem-rule">
        <span>
          <strong>{card.heading}</strong> <code>{finding.rule}</code>
        </span>
        {onDismiss && (
          <button class="gpumem-link gpumem-figure" onClick={onDismiss}>
            Dismiss
          </button>
        )}
      </div>
      <div class={reveal ? "gpumem-summary gpumem-clickable" : "gpumem-summary"} onClick={reveal}>
        <p class="gpumem-message">
          <Sentence text={card.text} />
        </p>
        {finding.where && <p>{reveal ? <button class="gpumem-link">Go to {finding.where}</button> : finding.where}</p>}
      </div>
      <Result said={card.notice ? null : missing} />
      {offersRetry && <RetryView retry={retry} />}
      {card.notice && (
        <div class="gpumem-notice">
          <p role="status">{card.notice}</p>
          {card.runs_cell && editor && <RunChanged finding={finding} editor={editor} />}
        </div>
      )}
      {leading && <FixView key={leading.id} finding={finding} fix={leading} isSecondary={offersRetry} />}
      {finding.why && (
        <details>
          <summary>Why</summary>
          {finding.why.split("\n").map((line, index) => (
            <Hint key={index} text={line} />
          ))}
        </details>
      )}
      {others.length > 0 && (
        <details>
          <summary>{others.length === 1 ? "Another way" : `${others.length} other ways`}</summary>
          {others.map((fix) => (
            <FixView key={fix.id} finding={finding} fix={fix} isSecondary={offersRetry} />
          ))}
        </details>
      )}
    </article>
  );
}

function RunChanged({ finding, editor }: { finding: Finding; editor: Editor }) {
  const [said, start] = useAction();
  const [place] = changedCells(finding, editor);
  return (
    <>
      {place && (
        <Button primary onClick={() => start(() => editor.runCell(place).then(failure))}>
          {`Run cell [${place.count}]`}
        </Button>
      )}
      <Result said={said} />
    </>
  );
}
