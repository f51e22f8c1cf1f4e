import { ILabShell, ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { LabIcon, ToolbarButton } from "@jupyterlab/ui-components";
import { Widget } from "@lumino/widgets";

import { type FollowedWidget, type Host, page } from "../host";
import { draw } from "../view/panel";
import { notebookEditor } from "./cells";
import { Link, type Listener } from "./link";

const SIDEBAR = "jupyter-gpumem-sidebar";
const OPEN = "gpumem:open";
const CAPTION = "GPU and RAM";
const MARKED = "gpumem-marked";

const icon = new LabIcon({
  name: "jupyter-gpumem:chip",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="#616161" fill-rule="evenodd" d="M7 1h2v3h2V1h2v3h2V1h2v3h3v3h3v2h-3v2h3v2h-3v2h3v2h-3v3h-3v3h-2v-3h-2v3h-2v-3H9v3H7v-3H4v-3H1v-2h3v-2H1v-2h3V9H1V7h3V4h3zM6 6v12h12V6zM8 13h2v3H8zM11 11h2v5h-2zM14 8h2v8h-2z"/>
  </svg>`,
});

class Sidebar extends Widget implements Listener {
  private readonly links = new Map<NotebookPanel, Link>();
  private readonly buttons = new Map<NotebookPanel, Widget>();
  private readonly widgets = new Set<() => void>();

  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly notebooks: INotebookTracker,
    private readonly hasTab: boolean,
  ) {
    super();
    this.id = SIDEBAR;
    this.title.icon = icon;
    this.title.caption = CAPTION;
    this.node.tabIndex = -1;

    notebooks.forEach((panel) => this.follow(panel));
    notebooks.widgetAdded.connect((_, panel) => this.follow(panel));
    notebooks.currentChanged.connect(() => this.changed());
    app.serviceManager.sessions.runningChanged.connect(() => this.changed());
    addEventListener("pagehide", () => this.links.forEach((link) => link.withdraw()));
    // Badges need the style sheet too, and the sidebar may never have been drawn.
    document.head.appendChild(document.createElement("style")).textContent = PANEL_STYLE;
  }

  /** Several notebooks can share a kernel, and an output can be shown outside its notebook. */
  followWidget({ instance, element, changed }: FollowedWidget, signal: AbortSignal): () => Host | undefined {
    this.widgets.add(changed);
    signal.addEventListener("abort", () => this.widgets.delete(changed));
    let wasLinked = false;
    return () => {
      const panels = [...this.links].filter(([, link]) => link.instance === instance).map(([panel]) => panel);
      const panel = panels.find((one) => one.node.contains(element)) ?? panels[0];
      wasLinked ||= panel !== undefined;
      if (panel) {
        return this.hostOf(panel);
      }
      return wasLinked ? { hasEnded: true } : undefined;
    };
  }

  private hostOf(panel: NotebookPanel | null): Host {
    const link = panel && this.links.get(panel);
    const sessions = [...this.app.serviceManager.sessions.running()];
    const kernels = sessions.map(({ kernel, path }) => `${kernel?.id} ${path}`);
    const instances = [...this.links.values()].map(({ instance }) => instance); // a restart keeps the kernel's id
    return { editor: link?.editor, ask: link?.ask, kernels: [...kernels, ...instances].join() };
  }

  isOpen(): boolean {
    return this.isVisible;
  }

  open(): void {
    if (!this.isVisible) {
      this.app.shell.activateById(this.id);
    }
  }

  changed(): void {
    const warnings = (panel: NotebookPanel | null) => (panel && this.links.get(panel)?.warnings) ?? 0;
    const count = warnings(this.notebooks.currentWidget);
    this.title.className = count ? MARKED : "";
    this.title.caption = count ? `${CAPTION}: ${count} warning${count === 1 ? "" : "s"}` : CAPTION;
    this.buttons.forEach((button, panel) => button.toggleClass(MARKED, warnings(panel) > 0));
    this.update();
  }

  protected onUpdateRequest(): void {
    this.widgets.forEach((redraw) => redraw());
    if (this.isVisible) {
      const current = this.notebooks.currentWidget;
      const shown = (current && this.links.get(current)?.shown) ?? {
        notice: { text: "Open a notebook to see its GPU and RAM use." },
      };
      draw(this.node, { ...shown, host: this.hostOf(current) });
    }
  }

  protected onAfterShow(): void {
    this.onVisibilityChanged();
  }

  protected onAfterHide(): void {
    this.onVisibilityChanged();
  }

  protected onAfterAttach(): void {
    this.onVisibilityChanged();
  }

  private onVisibilityChanged(): void {
    this.links.forEach((link) => link.announce());
    this.update();
  }

  private follow(panel: NotebookPanel): void {
    const editor = notebookEditor(panel, (id) => this.app.shell.activateById(id));
    const link = new Link(panel, editor, this);
    this.links.set(panel, link);
    panel.title.changed.connect(() => this.changed());
    panel.context.model.contentChanged.connect(() => this.update());
    if (!this.hasTab) {
      const button = new ToolbarButton({ icon, tooltip: CAPTION, onClick: () => void this.app.commands.execute(OPEN) });
      this.buttons.set(panel, button);
      panel.toolbar.addItem(SIDEBAR, button);
    }
    panel.disposed.connect(() => {
      this.buttons.delete(panel);
      link.withdraw();
      this.links.delete(panel);
      this.changed();
    });
  }
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "jupyter-gpumem:sidebar",
  description: "Shows the GPU and RAM use of the active notebook, and applies fixes to its cells.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette, ILayoutRestorer, ILabShell],
  activate(
    app,
    notebooks: INotebookTracker,
    palette: ICommandPalette | null,
    restorer: ILayoutRestorer | null,
    lab: ILabShell | null,
  ) {
    // Notebook 7 shows no icons of side panels, so there the icon goes into the toolbar.
    const sidebar = new Sidebar(app, notebooks, lab !== null);
    app.shell.add(sidebar, "right", { rank: 500 });
    restorer?.add(sidebar, SIDEBAR);
    app.commands.addCommand(OPEN, {
      label: "Show GPU and RAM Panel",
      execute: () => {
        sidebar.open();
        sidebar.node.focus();
      },
    });
    palette?.addItem({ command: OPEN, category: "Memory" });
    // Notebook 7 does not restore its side panels.
    addEventListener("pagehide", () => sessionStorage.setItem(SIDEBAR, String(sidebar.isOpen())));
    void app.restored.then(() => sessionStorage.getItem(SIDEBAR) === "true" && sidebar.open());
    page.jupyterGpumemHost = (...given) => sidebar.followWidget(...given);
  },
};

export default plugin;
