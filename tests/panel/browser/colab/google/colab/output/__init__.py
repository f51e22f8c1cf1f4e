import json

from google.colab.output import _widgets
from IPython.display import Javascript, display


def enable_custom_widget_manager():
    _widgets._installed_url = "stand-in"


def serve_kernel_port_as_iframe(port, path="/", width="100%", height="400", cache_in_notebook=False):
    attributes = json.dumps({"width": width, "height": height, "allow": "clipboard-write", "style": "border: 0"})
    display(
        Javascript(f"""
            const area = window.element;
            google.colab.kernel.proxyPort({port}, {{cache: {json.dumps(cache_in_notebook)}}}).then(base => {{
                const src = new URL({json.dumps(path)}, base);
                area.append(Object.assign(document.createElement("iframe"), {attributes}, {{src}}));
            }});""")
    )
