import type { Answer, Request } from "../protocol";

/** From the framed page to Colab's output frame, after every answer of the kernel and every change of size. */
export interface PageState {
  gpumem: "page";
  live: boolean;
  height: number;
}

/** The answer. A page of another origin cannot read Colab's theme by itself. */
export interface Theme {
  gpumem: "theme";
  color: string;
  scheme: string;
}

/** A button's request. The port only serves figures, so it goes through the widget in the output frame. */
export interface Asked {
  gpumem: "ask";
  request: Request;
}

export interface Answered {
  gpumem: "answer";
  answer: Answer;
}
