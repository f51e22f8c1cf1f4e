// One notebook's line to its kernel. jupyter_gpumem/panel/sidebar.py is the other half, and describes the protocol.
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel, KernelMessage } from "@jupyterlab/services";

import { COMM_ID, GREET_KEY, type SidebarMessage, SIDEBARS_KEY, type Update } from "../protocol";
import type { Notice, Shown } from "../view/panel";
import { Badges } from "./badges";

const WAITING = "Waiting for the kernel. If a cell was already running, the figures arrive when it ends.";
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

export class Link {
  private readonly id = Math.random().toString(36).slice(2);
  private readonly badges: Badges;
  private frame: Update = {};
  private beforeRestart: Update = {};
  private state: "unknown" | "not-python" | "absent" | "loading" | "loaded" = "unknown";
  private died = false;
  private loadError: string | null = null;

  constructor(
    private readonly panel: NotebookPanel,
    private readonly listener: Listener,
  ) {
    this.badges = new Badges(panel.content);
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
    return { ...this.frame, notice: this.notice(), stale: this.died, title: this.panel.title.label };
  }

  /** Tells the kernel whether the sidebar is open. The kernel keeps that, even before the extension is loaded. */
  announce(): void {
    const open = this.listener.isOpen() ? "True" : "False";
    void this.evaluate(changeSidebars(`update({'${this.id}': ${open}})`)).then((answer) => {
      if (answer && this.state !== "loading") {
        this.setState(answer.data?.["text/plain"] === "True" ? "loaded" : "absent");
      }
    });
  }

  /** Waits behind any running cell, so a page that reloads in the meantime still gets that cell's figures. */
  withdraw(kernel = this.kernel): void {
    if (this.state !== "not-python" && this.state !== "unknown" && kernel && !kernel.isDisposed) {
      ask(kernel, changeSidebars(`pop('${this.id}', None)`)).catch(() => undefined);
    }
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
    const { badges, open, paused, unloaded, ...frame } = content.data;
    if (unloaded) {
      this.forget("absent");
      return;
    }
    this.frame = { ...(this.died || paused ? {} : this.frame), ...frame };
    this.died = false;
    if (badges) {
      this.badges.add(badges);
    }
    if (open) {
      this.listener.open();
    }
    this.setState("loaded");
  }

  private onStatus(status: Kernel.Status): void {
    if (status === "autorestarting" || status === "dead") {
      // The last figures may be the only trace of what killed the kernel.
      this.frame = this.frame.now ? this.frame : this.beforeRestart;
      this.died = this.frame.now !== undefined;
      this.state = "unknown";
    } else if (status === "restarting") {
      // A kernel that has died also passes through this status, before "autorestarting" tells the two apart.
      this.beforeRestart = this.frame;
      this.forget();
    } else if (status === "starting") {
      this.announce();
    }
    this.listener.changed();
  }

  private forget(state: Link["state"] = "unknown"): void {
    this.frame = {};
    this.died = false;
    this.loadError = null;
    this.badges.clear();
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
    if (this.died) {
      return { text: this.loadError ?? "The kernel died. These were its last figures.", action };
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
            "This kernel is not being measured. Load the extension here, or run `%load_ext jupyter_gpumem`.",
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
