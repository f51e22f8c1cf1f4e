"""The panel's messages, its widget and its port, in a real kernel without a browser."""

import http.client
import json
import queue

import psutil
import pytest

from tests.support.kernel import Kernel

pytestmark = pytest.mark.kernel


WIDGET = "application/vnd.jupyter.widget-view+json"
OUR_THREADS = "[t.name for t in __import__('threading').enumerate() if t.name in ('gpumem-panel', 'gpumem-server')]"
KEEP = "kept = b'x' * 80_000_000"


@pytest.fixture(scope="module")
def running_kernel(tmp_path_factory):
    with Kernel(cwd=tmp_path_factory.mktemp("kernel"), extension=False) as kernel:
        yield kernel


@pytest.fixture
def kernel(running_kernel):
    running_kernel.ok("%load_ext jupyter_gpumem")
    yield running_kernel
    running_kernel.ok("get_ipython().meta.pop('gpumem_sidebars', None)\n%unload_ext jupyter_gpumem")


def comm_data(kernel, code, on_message=lambda found: None):
    """Runs a cell as JupyterLab does, and gives the data of the comm messages that came meanwhile."""
    request = kernel.client.session.msg("execute_request", {"code": code, "silent": False}, metadata={"cellId": "a"})
    kernel.client.shell_channel.send(request)
    found = []
    while True:
        message = kernel.client.get_iopub_msg(timeout=120)
        if message["msg_type"] == "comm_msg":
            found.append(message["content"]["data"])
            on_message(found)
        is_ours = message["parent_header"].get("msg_id") == request["header"]["msg_id"]
        if is_ours and message["content"].get("execution_state") == "idle":
            return found


def connect_sidebar(kernel, is_open):
    kernel.value(
        f"get_ipython().meta.update(gpumem_sidebars=dict(page={is_open})) or get_ipython().meta.gpumem_greet()"
    )


def test_without_a_panel_nothing_is_imported_started_or_sent():
    with Kernel() as kernel:
        assert comm_data(kernel, "import time; time.sleep(0.7)") == []
        assert kernel.value(OUR_THREADS) == []
        assert kernel.value("sorted({'anywidget', 'ipywidgets', 'plotly'} & set(__import__('sys').modules))") == []


def test_a_closed_sidebar_gets_badges_without_a_thread(kernel):
    connect_sidebar(kernel, False)
    [news] = [it for it in comm_data(kernel, KEEP) if "badges" in it]
    [badge] = news["badges"]
    assert badge["cell_id"] == "a" and badge["text"].startswith("RAM +7")
    assert kernel.value(OUR_THREADS) == []
    kernel.ok("del kept")


def test_an_open_sidebar_gets_ticks_while_a_cell_runs_and_none_after(kernel, tmp_path):
    enough = tmp_path / "enough"
    busy = f"{KEEP}\nimport os, time\nwhile not os.path.exists({str(enough)!r}): time.sleep(0.02)"
    connect_sidebar(kernel, True)
    frames = comm_data(kernel, busy, lambda found: len(found) >= 2 and enough.touch())
    frames = [news for news in frames if "now" in news]
    assert [news["now"]["running"] for news in frames[:2] + frames[-1:]] == [True, True, False]
    assert frames[-1]["details"]["holders"][0]["name"] == "kept"
    with pytest.raises(queue.Empty):
        kernel.client.get_iopub_msg(timeout=1)
    kernel.ok("del kept")


def test_edits_go_only_to_a_notebook_that_has_the_extension_and_asked_for_the_execution(kernel):
    write = (
        "from jupyter_gpumem.model.report import Edit\n"
        "from jupyter_gpumem.shell.extension import current\n"
        "is_sent = current().panels.write_edits([Edit(3, 'size = 8', original='size = 64', cell_id='c')])"
    )
    kernel.ok("get_ipython().meta.gpumem_sidebars = {'another 1': False}")
    assert not any("kept" in news for news in comm_data(kernel, write))
    assert kernel.value("is_sent") is False

    client = kernel.client.session.session
    kernel.ok(f"get_ipython().meta.gpumem_sidebars['{client} 1'] = False")
    [kept] = [news["kept"] for news in comm_data(kernel, write) if "kept" in news]
    place = {"cell_id": "c", "count": 3, "line": None, "source": "size = 64"}
    assert kept == {"client": client, "edits": [{"place": place, "source": "size = 8"}]}
    assert kernel.value("is_sent") is True


def test_the_widget_comes_with_a_picture_that_follows_each_cell(kernel):
    widget, picture = kernel.ok("%gpumem panel").displays[:2]
    assert WIDGET in widget and "RAM: " in picture["text/plain"] and "<b>RAM</b>" in picture["text/html"]
    assert "weights" in kernel.ok("weights = b'x' * 80_000_000").shown
    kernel.ok("%gpumem panel --close")
    assert kernel.ok("del weights").displays == []
    assert kernel.value(OUR_THREADS) == []


def test_without_jupyterlab_the_sidebar_is_shown_in_place(kernel):
    reply = kernel.ok("%gpumem sidebar")
    assert WIDGET in reply.displays[0] and "shown here" in reply.stdout


def test_unloading_leaves_nothing_behind(kernel):
    connect_sidebar(kernel, True)
    kernel.ok("%gpumem panel")
    assert {"unloaded": True} in comm_data(kernel, "%unload_ext jupyter_gpumem")
    assert kernel.value(OUR_THREADS) == []
    assert kernel.value("[len(get_ipython().kernel.comm_manager.comms), [*get_ipython().meta]]") == [
        0,
        ["gpumem_sidebars"],  # the page's own word, which a later %load_ext needs
    ]


def test_the_port_is_on_loopback_read_only_and_needs_the_secret(kernel):
    kernel.ok("""
        from jupyter_gpumem.shell.extension import current
        from jupyter_gpumem.panel.hosts.server import PanelServer
        server = PanelServer(current().panels._feed)
    """)
    port, path = kernel.value("[server.port, server.path]")

    def ask(method, target):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request(method, target)
        with connection.getresponse() as response:
            return response.status, response.read()

    process = psutil.Process(kernel.pid)
    sockets = process.net_connections() if hasattr(process, "net_connections") else process.connections()
    assert [one.laddr.ip for one in sockets if one.laddr.port == port] == ["127.0.0.1"]
    status, body = ask("GET", f"{path}frame")
    assert status == 200 and json.loads(body)["now"]["meters"][0]["label"] == "RAM"
    wrong = ["/", "/frame", f"{path[:-2]}/frame", f"{path}other", f"{path}frame?after=x"]
    assert [ask("GET", target)[0] for target in wrong] == [404] * len(wrong)
    assert ask("POST", f"{path}frame")[0] == 501
    assert kernel.ok("server.close()").stderr == ""
    assert kernel.value(OUR_THREADS) == []
