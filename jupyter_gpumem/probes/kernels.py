"""This user's Jupyter kernels on this machine, with their notebooks. They need not have loaded the extension."""

from __future__ import annotations

import ipaddress
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path, PurePath
from typing import NamedTuple
from urllib.parse import unquote

import psutil

from jupyter_gpumem.model.evidence import Process

_LAUNCHERS = re.compile(r"\b(ipykernel(_launcher)?|colab_kernel_launcher|xpython(_launcher)?)\b")
_CONNECTION_FILE = re.compile(r"(?:--?f=)?(.+\.json)")
_SERVER_WAIT_S = 1.0
_MOST_ANSWER_BYTES = 2**22


class _Kernel(NamedTuple):
    process: psutil.Process
    file: Path  # its connection file, which has its id in its name
    children: list[psutil.Process]
    is_own: bool  # this process is that kernel, perhaps below a launcher such as `uv run`

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in (self.process, *self.children)]


def kernels(on_gpu: Mapping[int, int | None] | None) -> list[Process]:
    """Largest first. `on_gpu` has the bytes by process id, and is None where those are unknown."""
    running = list(_running())
    names = _notebooks(running)
    # In a container the driver gives the host's ids, so a kernel that is missing from its list may use the card.
    is_listed = on_gpu is not None and all(map(psutil.pid_exists, on_gpu))
    listed = []
    for kernel in running:
        sizes = [(on_gpu or {}).get(pid, 0) for pid in kernel.pids]
        is_known = None not in sizes and (is_listed or any(sizes))
        gpu_bytes = sum(size or 0 for size in sizes) if is_known else None
        pid = os.getpid() if kernel.is_own else kernel.process.pid
        name = names[kernel.process.pid]
        listed.append(Process(pid, name, is_kernel=True, ram_bytes=_ram_bytes(kernel), gpu_bytes=gpu_bytes))
    return sorted(listed, key=lambda process: (-(process.gpu_bytes or 0), -(process.ram_bytes or 0)))


def neighbours(on_card: Mapping[int, int | None]) -> tuple[Process, ...]:
    """The other processes on one card, largest first. A kernel's children count for the kernel."""
    left = {pid: size for pid, size in on_card.items() if pid != os.getpid() and size}
    running = _running() if left else ()
    using = [kernel for kernel in running if not kernel.is_own and any(pid in left for pid in kernel.pids)]
    names, others = _notebooks(using), []
    for kernel in using:
        size = sum(left.pop(pid, 0) for pid in kernel.pids)
        others.append(Process(kernel.process.pid, names[kernel.process.pid], is_kernel=True, gpu_bytes=size))
    others += [Process(pid, _program(pid), is_kernel=False, gpu_bytes=size) for pid, size in left.items()]
    if os.getpid() not in on_card:  # then the ids are another system's, and mean other programs here
        return ()
    return tuple(sorted(others, key=lambda process: -(process.gpu_bytes or 0)))


def _running() -> Iterator[_Kernel]:
    """A forked worker has its kernel's command line, and on Windows so has the launcher above it."""
    own = psutil.Process()
    user, files = _user(own), {}
    for process in map(_process, psutil.pids()):
        with suppress(psutil.Error):
            words = process.cmdline() if process else []
            match = next(filter(None, map(_CONNECTION_FILE.fullmatch, words)), None)
            if process and match and _LAUNCHERS.search(" ".join(words)) and _user(process) == user:
                files[process] = Path(match[1])
    for process, file in files.items():
        with suppress(psutil.Error):
            if (parent := process.parent()) is None or files.get(parent) != file:
                children = process.children(recursive=True)
                others = {child for child in children if files.get(child, file) != file}  # kernels that it has started
                others.update(*(other.children(recursive=True) for other in list(others)))
                is_own = files.get(own) == file and own in (process, *children)
                yield _Kernel(process, file, [child for child in children if child not in others], is_own)


def _process(pid: int) -> psutil.Process | None:
    """Not through `process_iter`, which keeps what it makes for the user's own later calls."""
    try:
        return psutil.Process(pid)
    except psutil.Error:
        return None


def _user(process: psutil.Process) -> object:
    return process.uids().real if hasattr(process, "uids") else process.username()


def _program(pid: int) -> str | None:
    """Only its name, since its command line could hold a secret."""
    try:
        return str(psutil.Process(pid).name())
    except psutil.Error:
        return None


def _ram_bytes(kernel: _Kernel) -> int | None:
    try:
        size = int(kernel.process.memory_info().rss)
    except psutil.Error:
        return None
    for child in kernel.children:
        with suppress(psutil.Error):
            size += child.memory_full_info().uss
    return size


def _notebooks(found: list[_Kernel]) -> dict[int, str | None]:
    """A kernel's environment has its notebook's name at the start. Only the server knows of a later one."""
    paths: dict[int, PurePath] = {}
    sessions: dict[int, dict[str, str]] = {}
    for kernel in found:
        with suppress(psutil.Error):
            if (server := kernel.process.ppid()) not in sessions:
                sessions[server] = _sessions(server, kernel.file.parent)
            path = sessions[server].get(kernel.file.stem.removeprefix("kernel-"))
            if path := path or kernel.process.environ().get("JPY_SESSION_NAME"):
                paths[kernel.process.pid] = PurePath(path)
    names = {pid: _telling_end(path, paths.values()) for pid, path in paths.items()}
    return {kernel.process.pid: names.get(kernel.process.pid) for kernel in found}


def _telling_end(path: PurePath, paths: Iterable[PurePath]) -> str:
    """The name, with as many folders as it takes to tell it from the others. The home folder would name its owner."""
    own = _from_home(path).parts
    others = {_from_home(other).parts for other in paths} - {own}
    length = 1
    while length < len(own) and any(other[-length:] == own[-length:] for other in others):
        length += 1
    return str(PurePath(*own[-length:]))


def _from_home(path: PurePath) -> PurePath:
    home = os.path.expanduser("~")
    return "~" / path.relative_to(home) if path.is_relative_to(home) else path


def _session_name(session: Mapping[str, object]) -> str:
    """Colab has the id of a file on Drive for a path."""
    path = str(session["path"])
    return unquote(str(session["name"])) if path.startswith("fileId=") else path


def _sessions(pid: int, runtime_folder: Path) -> dict[str, str]:
    """The notebook of each kernel id. The token goes only to an address on which that very process listens."""
    try:
        info = json.loads((runtime_folder / f"jpserver-{pid}.json").read_bytes())
        server = psutil.Process(pid)
        sockets = (getattr(server, "net_connections", None) or server.connections)("tcp")  # psutil 6 renamed it
        listening = (socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN)
        host = next(address.ip for address in listening if address.port == info["port"])
        if ipaddress.ip_address(host).is_unspecified:
            host = "::1" if ":" in host else "127.0.0.1"
        if info.get("secure"):
            return {}
        with closing(HTTPConnection(host, info["port"], timeout=_SERVER_WAIT_S)) as connection:
            headers = {"Authorization": f"token {info['token']}"}
            connection.request("GET", f"{info['base_url']}api/sessions?no_track_activity=1", headers=headers)
            answer = json.loads(connection.getresponse().read(_MOST_ANSWER_BYTES))
        root = info.get("root_dir", "")
        return {session["kernel"]["id"]: os.path.join(root, _session_name(session)) for session in answer}
    except (OSError, ValueError, LookupError, TypeError, StopIteration, HTTPException, psutil.Error):
        return {}
