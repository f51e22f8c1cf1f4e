import type { Edit, Place } from "./protocol";

/** What a host that can reach the notebook's cells offers. Each call gives null, or the reason for refusing. */
export interface Editor {
  reveal(place: Place): Promise<string | null>;
  apply(edits: Edit[]): string | null;
}

/** The widget is a bundle of its own, so it finds the Lab extension's editor on the page. */
export const page = globalThis as { jupyterGpumemEditor?: (element: HTMLElement) => Editor };
