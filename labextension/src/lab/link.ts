// One notebook's line to its kernel. jupyter_gpumem/panel/hosts/sidebar.py is the other half, and describes the protocol.
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel, KernelMessage } from "@jupyterlab/services";

import { type Editor, refusal, Requests } from "../host";
import { ASK_KEY, COMM_ID, GREET_KEY, type SidebarMessage, SIDEBARS_KEY, type Update } from "../protocol";
import type { Notice, Shown } from "../view/panel";
import { Badges } from "./badges";
import { writeKeptEdits } from "./kept-edits";
import { RetryButton } from "./retry-button";

const WAITING = "Waiting for the kernel. If a cell was already running, the figures arrive when it ends.";
const MOST_GREETINGS = 10;
const GREETING_PAUSE_MS = 3000;
const LOAD = "get_ipython().extension_manager.load_extension('jupyter_gpumem')";

interface Evaluated {
  status: "ok" | "error";
  data?: { "text/plain"?: string };
  ename?: string;
  evalue?: string;
}

export interface Listener {
  isOpen(): boolean;
  open(): void;
  changed(): void;
}

/** What was known of a kernel when it died. */
interface Death {
  frame: Update;
  wasMeasured: boolean;
}

export class Link {
  warnings = 0;
  /** Of the extension in the kernel. Null until that has spoken, and once it has gone. */
  instance: string | null = null;
  private readonly requests = new Requests((request) => {
    // A JSON object of plain strings is Python too.
    void this.evaluate(`get_ipython().meta['${ASK_KEY}'](${JSON.stringify(request)})`).then((answer) => {
      if (answer?.status !== "ok") {
        this.requests.receive({ ...refusal("The extension is not loaded in this kernel."), id: request.id });
      }
    });
  });
  readonly ask = this.requests.ask;
  private readonly suffix = Math.random().toString(36).slice(2);
  private readonly badges: Badges;
  private readonly retryButton: RetryButton;
  private frame: Update = {};
  private beforeRestart: Death | null = null;
  private death: Death | null = null;
  private state: "unknown" | "not-python" | "absent" | "loading" | "loaded" = "unknown";
  private loadError: string | null = null;

  constructor(
    private readonly panel: NotebookPanel,
    readonly editor: Editor,
    private readonly listener: Listener,
  ) {
    this.badges = new Badges(panel.content);
    this.retryButton = new RetryButton(panel, editor);
    const session = panel.sessionContext;
    session.iopubMessage.connect((_, message) => this.receive(message), this);
    session.statusChanged.connect((_, status) => this.onStatus(status), this);
    session.connectionStatusChanged.connect((_, status) => status === "connected" && this.announce(), this);
    session.kernelChanged.connect((_, { oldValue }) => {
      this.withdraw(oldValue);
      this.forget();
      this.announce();
    }, this);
    this.announce();
  }

  get shown(): Shown {
    const common = { notice: this.notice(), title: this.panel.title.label, identity: this.idAt(this.kernel) };
    if (this.death && !this.frame.now) {
      return { ...common, ...this.death.frame, stale: true };
    }
    const forget = () => {
      this.death = null;
      this.listener.changed();
    };
    return { ...common, ...this.frame, earlier: this.death ? { ...this.death.frame, forget } : undefined };
  }

  /** Tells the kernel whether the sidebar is open. The kernel keeps that, even before the extension is loaded. */
  announce(): void {
    const open = this.listener.isOpen() ? "True" : "False";
    void this.evaluate(changeSidebars(`update({'${this.idAt(this.kernel)}': ${open}})`)).then((answer) => {
      if (answer && this.state !== "loading") {
        this.setState(answer.data?.["text/plain"] === "True" ? "loaded" : "absent");
      }
    });
  }

  /** Waits behind any running cell, so a page that reloads in the meantime still gets that cell's figures. */
  withdraw(kernel = this.kernel): void {
    if (this.state !== "not-python" && this.state !== "unknown" && kernel && !kernel.isDisposed) {
      ask(kernel, changeSidebars(`pop('${this.idAt(kernel)}', None)`)).catch(() => undefined);
    }
  }

  /** From it the kernel can tell whether a request has come from this notebook. */
  private idAt(kernel: Kernel.IKernelConnection | null): string {
    return `${kernel?.clientId} ${this.suffix}`;
  }

  private get kernel(): Kernel.IKernelConnection | null {
    return this.panel.sessionContext.session?.kernel ?? null;
  }

  /** Gives null when there is no Python kernel, or it went away before it answered. */
  private async evaluate(expression: string): Promise<Evaluated | null> {
    const { kernel } = this;
    if (!kernel) {
      return null;
    }
    try {
      // Unlike `kernel.info`, the spec is at hand while the kernel is busy, so this goes ahead of any "Run All".
      const language = (await kernel.spec)?.language ?? (await kernel.info).language_info.name;
      if (language.toLowerCase() !== "python") {
        this.setState("not-python");
        return null;
      }
      return await ask(kernel, expression);
    } catch {
      return null;
    }
  }

  private async load(): Promise<void> {
    this.loadError = null;
    this.setState("loading");
    const answer = await this.evaluate(LOAD);
    if (answer?.status === "error") {
      this.loadError =
        answer.ename === "ModuleNotFoundError" && answer.evalue?.includes("'jupyter_gpumem'")
          ? "jupyter-gpumem is not installed in this kernel's environment. Install it there, then try again."
          : `Loading failed with ${answer.ename}: ${answer.evalue}`;
    }
    this.setState(answer?.status === "ok" ? "loaded" : "absent");
  }

  private receive(message: KernelMessage.IMessage): void {
    const content = message.content as { comm_id?: string; data?: SidebarMessage };
    if (message.header.msg_type !== "comm_msg" || content.comm_id !== COMM_ID || !content.data) {
      return;
    }
    const { instance, answer, kept, badges, warnings, retry, open, paused, unloaded, ...frame } = content.data;
    if (answer) {
      this.requests.receive(answer);
      return;
    }
    if (kept) {
      writeKeptEdits(this.panel, kept);
      return;
    }
    if (unloaded) {
      this.forget("absent");
      return;
    }
    this.frame = { ...(paused ? {} : this.frame), ...frame };
    this.instance = instance ?? this.instance;
    this.warnings = warnings ?? this.warnings;
    if (badges) {
      this.badges.add(badges);
    }
    if (retry !== undefined) {
      this.retryButton.offer(retry);
    }
    if (open) {
      this.listener.open();
    }
    this.setState("loaded");
  }

  private onStatus(status: Kernel.Status): void {
    if (status === "autorestarting" || status === "dead") {
      const death = this.beforeRestart ?? (this.state === "unknown" ? this.death : this.lastKnown());
      this.forget();
      this.death = death;
      this.announceAgain(MOST_GREETINGS);
    } else if (status === "restarting") {
      // A kernel that has died also passes through this status, before "autorestarting" tells the two apart.
      const known = this.lastKnown();
      this.forget();
      this.beforeRestart = known;
    } else if (status === "starting") {
      this.announce();
    } else if (status === "idle") {
      this.beforeRestart = null;
    }
    this.listener.changed();
  }

  /** Jupyter can lose the first messages to a kernel that it has restarted by itself. */
  private announceAgain(times: number): void {
    setTimeout(() => {
      if (times > 0 && this.state === "unknown" && !this.panel.isDisposed) {
        this.announce();
        this.announceAgain(times - 1);
      }
    }, GREETING_PAUSE_MS);
  }

  /** The last figures may be the only trace of what killed the kernel. What it told of an earlier one is left out. */
  private lastKnown(): Death {
    const { now, details } = this.frame;
    const frame = {
      now: now && { ...now, kept: null },
      details: details && { ...details, crash: null, outcomes: [], retry: null },
    };
    return { frame, wasMeasured: this.state === "loaded" };
  }

  private forget(state: Link["state"] = "unknown"): void {
    this.frame = {};
    this.death = this.beforeRestart = this.loadError = this.instance = null;
    this.warnings = 0;
    this.requests.giveUp();
    this.badges.clear();
    this.retryButton.offer(null);
    this.setState(state);
  }

  private setState(state: Link["state"]): void {
    this.state = state;
    this.listener.changed();
  }

  private notice(): Notice | undefined {
    const action = { label: "Load the extension", run: () => void this.load() };
    if (this.state === "loading") {
      return { text: "Loading. If a cell is running, this waits for it to end." };
    }
    if (this.death && this.state !== "loaded") {
      const { frame, wasMeasured } = this.death;
      const known = wasMeasured ? "Load the extension to see what it recorded." : "It was not being measured.";
      const figures = "These were its last figures. Load the extension to see why it died, and to go on measuring.";
      return { text: this.loadError ?? `The kernel died. ${frame.now ? figures : known}`, action };
    }
    if (!this.kernel) {
      return { text: "This notebook has no kernel. Start one to see its memory." };
    }
    switch (this.state) {
      case "not-python":
        return { text: "This panel measures Python kernels. Switch to a Python notebook to use it." };
      case "absent":
        return {
          text:
            this.loadError ??
            "This kernel is not being measured. Load the extension here, or run `%load_ext jupyter_gpumem`. " +
              "To load it in every notebook, run `jupyter gpumem enable` in a terminal.",
          action,
        };
      case "unknown":
        return { text: WAITING };
      case "loaded":
        return this.frame.now ? undefined : { text: WAITING };
    }
  }
}

/** Python that calls a method of the kernel's table of sidebars, and gives whether the extension is loaded. */
function changeSidebars(call: string): string {
  const steps = `meta.setdefault('${SIDEBARS_KEY}', {}).${call}, meta.get('${GREET_KEY}', lambda: False)()`;
  return `(lambda meta: (${steps})[1])(get_ipython().meta)`;
}

/** Evaluates without output, history or cell events. */
async function ask(kernel: Kernel.IKernelConnection, expression: string): Promise<Evaluated> {
  for (;;) {
    const { content } = await kernel.requestExecute({
      code: "",
      silent: true,
      store_history: false,
      stop_on_error: false,
      user_expressions: { answer: expression },
    }).done;
    if (content.status === "ok") {
      return (content.user_expressions.answer ?? { status: "error" }) as unknown as Evaluated;
    }
    // Requests that wait behind a failing cell are aborted, and need another try.
    if (content.status === "error") {
      return content;
    }
  }
}
