import type { Listing } from "../protocol";

const LINE_CLASS = { " ": "", "+": "gpumem-added", "-": "gpumem-removed", "…": "gpumem-hint" };

export function ListingView({ listing }: { listing: Listing }) {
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
