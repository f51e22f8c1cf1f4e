"""Colab's side pane and port proxy. The panel falls back from the served page to the widget, and then to a picture.

No test reaches these parts of Colab's own page: the port proxy (paths, requests held for 20 s, messages from the
frame), the widget manager, updating an earlier cell's output, the private request for a scratch cell, a panel in a
scratch or mirrored cell, and the clipboard in a frame.
"""

from __future__ import annotations

from IPython.display import Javascript, display

from jupyter_gpumem.panel.hosts.scripts import script


def show_live_page(port: int, path: str) -> None:
    from google.colab import output

    display(Javascript(script("output")))
    output.serve_kernel_port_as_iframe(port, path=path, height="600")


def open_scratch_cell(code: str) -> bool:
    """Asks for a scratch cell in the side pane, the one thing that code can put there. False if Colab lacks the call.

    This is the request of `_frontend.create_scratch_cell`, which would block the kernel until the user has answered
    a dialog. Colab discards a reply that nobody waits for.
    """
    try:
        from google.colab import _message

        _message.send_request("add_scratch_cell", {"content": code, "openInBottomPane": False})
    except (ImportError, AttributeError, TypeError):
        return False
    return True
