/** A sentence whose code stands between backticks. */
export function Sentence({ text }: { text: string }) {
  return <>{text.split(/`([^`]+)`/).map((piece, index) => (index % 2 ? <code key={index}>{piece}</code> : piece))}</>;
}

export function Hint({ text }: { text: string }) {
  return (
    <p class="gpumem-hint">
      <Sentence text={text} />
    </p>
  );
}

/** Without `done`, it is neither a success nor a refusal. */
export interface Said {
  done?: boolean;
  lines: string[];
}

/** What came of a click. It stays in the page while empty, so that screen readers announce the change. */
export function Result({ said }: { said: Said | null }) {
  const tone = said?.done === undefined ? "plain" : said.done ? "done" : "refused";
  return (
    <div role="status" class={said?.lines.length ? `gpumem-result gpumem-${tone}` : "gpumem-silent"}>
      {said?.lines.map((line, index) => (
        <p key={index}>
          <Sentence text={line} />
        </p>
      ))}
    </div>
  );
}

/** It ignores the second click of a double click, by which time another button may have taken its place. */
export function Button({ primary, onClick, children }: { primary?: boolean; onClick: () => void; children: string }) {
  return (
    <button
      class={primary ? "gpumem-button gpumem-primary" : "gpumem-button"}
      onClick={({ detail }) => detail < 2 && onClick()}
    >
      {children}
    </button>
  );
}
