"""Two real ranks with gloo. They meet through a file or a loopback socket, and talk over the loopback interface."""

import json
import subprocess
import sys

import pytest

import jupyter_gpumem
from jupyter_gpumem.model.report import Cell, Report, Usage
from tests.support.kernel import GIB, MIB
from tests.support.notebook import Notebook

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and names the loopback interface")

TRAIN = """
import datetime, os, tempfile, time
import torch
import torch.distributed as dist
import jupyter_gpumem

def train(rank, meeting, keeper=1):
    global outs
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    wait = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2, timeout=wait)
    net = torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.GELU(), torch.nn.Linear(512, 4)).eval()
    outs = []
    for _ in range(30):
        x = torch.randn(1024, 8)
        dist.all_reduce(x)
        if rank == keeper:
            outs.append(net(x))
        time.sleep(0.02)
    dist.barrier()
    dist.destroy_process_group()

def meeting():
    return tempfile.mkdtemp(dir=os.getcwd()) + "/meeting"
"""
KEEPING_LINE = TRAIN.strip("\n").split("\n").index("            outs.append(net(x))") + 1


@pytest.fixture(scope="module")
def shared_notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with Notebook(folder, env={"IPYTHONDIR": str(folder / "ipython"), "TMPDIR": str(folder)}) as notebook:
        yield notebook


def check_names_the_leak(notebook, expression, rank=1):
    reply = notebook.ok(f"ranks = {expression}\nranks")
    assert reply.result.startswith(f"Rank {rank} differs: only there, `outs`"), reply.result
    assert f"{rank} (differs)" in reply.result
    assert notebook.value("ranks.differing") == rank
    reports = notebook.value("[it.to_dict() for it in ranks.reports.values()]")
    assert len(reports) == 2
    assert reports[1 - rank]["findings"] == []
    finding = reports[rank]["findings"][0]
    assert (finding["rule"], finding["location"]["line"]) == ("missing-no-grad", KEEPING_LINE)
    assert reports[rank]["memory"]["ram"]["peak"] - reports[1 - rank]["memory"]["ram"]["peak"] > 64 * MIB


def test_forked_by_torch_multiprocessing_twice(notebook):
    launch = "torch.multiprocessing.start_processes(watched, (meeting(), {}), nprocs=2, start_method='fork')"
    notebook.play(TRAIN, "watched = jupyter_gpumem.watch_ranks(train)")
    assert "No rank has run yet" in notebook.run("watched.report").error
    for keeper in (1, 0):
        notebook.play(launch.format(keeper))
        check_names_the_leak(notebook, "watched.report", keeper)
    notebook.play("del watched")
    notebook.restart()
    assert not list(notebook.folder.glob("jupyter-gpumem-ranks-*"))


def test_accelerates_notebook_launcher(notebook):
    cell = """
        import socket, accelerate
        def main(place):
            train(int(os.environ["RANK"]), place)
        # The launcher's own store would listen on every interface, so it is given one that does not.
        port = (listener := socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        options = dict(multi_tenant=True, wait_for_workers=False, master_listen_fd=listener.detach())
        store = dist.TCPStore("127.0.0.1", port, is_master=True, **options)
        watched = jupyter_gpumem.watch_ranks(main)
        accelerate.notebook_launcher(watched, (meeting(),), num_processes=2, use_port=str(port))
    """
    notebook.play(TRAIN, cell)
    check_names_the_leak(notebook, "watched.report")


def test_ipyparallel_engines(notebook):
    start = """
        import ipyparallel, jupyter_gpumem, os
        cluster = ipyparallel.Cluster(n=2, controller_ip="127.0.0.1", controller_location="127.0.0.1", log_level=40)
        client = cluster.start_and_connect_sync(activate=True)
    """
    try:
        notebook.play(start)
        assert "%px %load_ext jupyter_gpumem" in notebook.run("jupyter_gpumem.compare_ranks(client)").error
        notebook.ok("%px %load_ext jupyter_gpumem")
        notebook.ok("%%px\n" + TRAIN.strip("\n"))
        notebook.ok("client[:].scatter('rank', [0, 1], flatten=True, block=True)")
        notebook.ok(f"%px train(rank, {str(notebook.folder / 'engines')!r})")
        check_names_the_leak(notebook, "jupyter_gpumem.compare_ranks(client[:])")
    finally:
        notebook.run("cluster.stop_cluster_sync()")


@pytest.mark.kernel  # it starts processes
def test_spawned_from_a_script(tmp_path):
    main = """
if __name__ == "__main__":
    watched = jupyter_gpumem.watch_ranks(train)
    torch.multiprocessing.spawn(watched, (meeting(),), nprocs=2)
    print(__import__("json").dumps([watched.report.differing, str(watched.report)]))
"""
    (tmp_path / "job.py").write_text(TRAIN.lstrip("\n") + main)
    done = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    differing, table = json.loads(done.stdout.splitlines()[-1])
    assert differing == 1
    assert f"job.py, line {KEEPING_LINE}" in table


def test_a_rank_that_runs_out_is_named_and_its_error_is_the_launchers(notebook):
    cell = """
        import os, signal, time, torch, jupyter_gpumem
        started, say_started = os.pipe()
        def work(rank):
            if rank == 0:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)  # an earlier launcher may have left its handler
                os.write(say_started, b".")
                time.sleep(600)
            os.read(started, 1)
            torch.empty(2**60, dtype=torch.uint8)
        watched = jupyter_gpumem.watch_ranks(work)
    """
    notebook.play(cell)
    error = notebook.run("torch.multiprocessing.start_processes(watched, nprocs=2, start_method='fork')").error
    assert "Process 1 terminated" in error and "can't allocate memory" in error
    table = notebook.ok("watched.report").result
    assert table.startswith("Rank 1 differs: it ran out of memory.")
    assert "no report" in table


def test_in_one_process_the_function_is_simply_called(notebook):
    notebook.play("import jupyter_gpumem\nwatched = jupyter_gpumem.watch_ranks(lambda a, b: a + b)")
    assert notebook.ok("watched('x', b='y')").result == "'xy'"
    assert "nothing to compare" in notebook.ok("watched.report").result


def on_gpus(*peaks_gib):
    usages = (
        {f"cuda:{at}": Usage(before=0, after=0, peak=round(it * GIB)), "ram": Usage(before=0, after=0, peak=GIB)}
        for at, it in enumerate(peaks_gib)
    )
    return jupyter_gpumem.compare_ranks([Report(Cell(1), memory).to_dict() for memory in usages])


@pytest.mark.parametrize(
    ("peaks_gib", "rank", "headline"),
    [
        ((4, 6), 1, "Rank 1 differs: its GPU peak is 2.00 GiB above that of any other rank."),
        ((4, 4.1, 1, 4), 2, "Rank 2 differs: its GPU peak is 3.00 GiB below that of any other rank."),
        ((4, 4.1, 4.2), None, "No single rank of the 3 stands out."),
        ((4, 4, 8, 8), None, "No single rank of the 4 stands out."),
    ],
)
def test_the_peak_that_stands_out(peaks_gib, rank, headline):
    ranks = on_gpus(*peaks_gib)
    assert (ranks.differing, str(ranks).splitlines()[0]) == (rank, headline)
    assert headline in ranks._repr_html_()


@pytest.mark.parametrize("source", [[], "reports", [1, 2], None])
def test_a_wrong_source_is_refused(source):
    with pytest.raises(TypeError, match="one report for each rank"):
        jupyter_gpumem.compare_ranks(source)
