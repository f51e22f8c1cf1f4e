import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";

import type { Details, Lines, Ranked, RankedHolder } from "../protocol";
import { useAction, useHost, useReveal } from "./context";
import { Hint, Result } from "./text";

export function Section({ title, children }: { title: string; children: ComponentChildren }) {
  return (
    <section aria-label={title}>
      <h3 class="gpumem-heading">{title}</h3>
      {children}
    </section>
  );
}

export function Rankings({ details: { holders, truncated, cells } }: { details: Details }) {
  const [missing, reveal] = useReveal();
  return (
    <div class="gpumem-columns">
      <Section title="Largest holders">
        <ol class="gpumem-ranking gpumem-holders">
          {holders.map((holder) => (
            <HolderView key={holder.id} holder={holder} />
          ))}
        </ol>
        {holders.length === 0 && <Hint text="No large variable yet. Load a model or some data to see it here." />}
        {truncated && <Hint text="The scan was cut short, so these sizes are lower bounds." />}
      </Section>
      <Section title="Cells by growth">
        <ol class="gpumem-ranking gpumem-cells">
          {cells.map((cell) => (
            <li key={cell.name}>
              <Rank item={cell} onClick={reveal && (() => reveal(cell.place))} />
            </li>
          ))}
        </ol>
        {cells.length === 0 && <Hint text="No cell has added much memory. Run one to see what it takes." />}
        <Result said={missing} />
      </Section>
    </div>
  );
}

export function LinesView({ lines: { title, ranked } }: { lines: Lines }) {
  const [missing, reveal] = useReveal();
  return (
    <section class="gpumem-rises" aria-label={title}>
      <Hint text={title} />
      <ol class="gpumem-ranking">
        {ranked.map(({ place, ...line }, index) => (
          <li key={index}>
            <Rank item={line} onClick={reveal && place ? () => reveal(place) : undefined} />
          </li>
        ))}
      </ol>
      <Result said={missing} />
    </section>
  );
}

function HolderView({ holder }: { holder: RankedHolder }) {
  const { ask } = useHost();
  const [said, start, clear] = useAction();
  const [explainedSize, setExplainedSize] = useState<string | null>(null);
  // An explanation closes when the size that it is about changes.
  const shown = explainedSize === null || explainedSize === holder.size ? said : null;
  const toggle = () => {
    setExplainedSize(null);
    if (shown || !ask) {
      return clear();
    }
    start(async () => {
      const { done, lines } = await ask("why", holder.id);
      setExplainedSize(holder.size);
      return done ? { lines } : { done, lines };
    });
  };
  return (
    <li>
      <Rank item={holder} onClick={ask && toggle} isOpen={shown !== null} />
      <Result said={shown} />
    </li>
  );
}

function Rank({ item, onClick, isOpen }: { item: Ranked; onClick?: () => void; isOpen?: boolean }) {
  const bar = (
    <>
      <span class="gpumem-row">
        <code class={onClick && "gpumem-link"} title={item.name}>
          {item.name}
        </code>
        <span class="gpumem-figure">{item.size}</span>
      </span>
      <span class="gpumem-share" style={{ width: `${item.percent}%` }} />
    </>
  );
  return (
    <>
      {onClick ? (
        <button class="gpumem-rank" aria-expanded={isOpen} onClick={onClick}>
          {bar}
        </button>
      ) : (
        bar
      )}
      {item.note && <Hint text={item.note} />}
    </>
  );
}
