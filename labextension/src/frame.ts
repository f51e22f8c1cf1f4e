// What jupyter_gpumem/panel/frame.py sends. Python words everything, and the view only draws it.
// In sentences, code stands between backticks.

export interface Frame {
  now?: Now;
  details?: Details;
}

/** The part that changes on every tick. */
export interface Now {
  running: boolean;
  status: string;
  alert: string | null;
  meters: Meter[];
  graph: string;
}

export interface Meter {
  label: string;
  name: string | null;
  text: string;
  percent: number | null;
  nearly_full: boolean;
  note: string | null;
  parts: { label: string; text: string; percent: number }[];
  curve: Curve | null;
}

/** Coordinates run from 0 to 100, with y downwards. */
export interface Curve {
  title: string;
  top: string;
  points: string;
  limit: number | null;
  cells: { label: string; start: number; end: number; peak: number | null }[];
}

/** The part that changes when the recorder scans memory or a cell ends. */
export interface Details {
  findings: Finding[];
  more_findings: number;
  holders: Ranked[];
  truncated: boolean;
  cells: (Ranked & { place: Place })[];
}

export interface Ranked {
  name: string;
  size: string;
  percent: number;
  note: string;
}

export interface Place {
  cell_id: string | null;
  count: number | null;
  line: number | null;
}

export interface Finding {
  key: string;
  rule: string;
  severity: "warning" | "note";
  message: string;
  why: string;
  where: string | null;
  place: Place | null;
  fixes: Fix[];
}

export interface Fix {
  title: string;
  keeps_results: string;
  next_steps: string;
  edits: Edit[];
  listings: Listing[];
}

export interface Edit {
  cell_id: string | null;
  count: number;
  original: string | null;
  source: string;
}

/** Code to read and to copy: one cell's edit, a file's diff, or code to run once. */
export interface Listing {
  caption: string;
  lines: { mark: " " | "+" | "-" | "…"; text: string }[];
  copy: { label: string; text: string; hint: string } | null;
  is_edit: boolean;
}
