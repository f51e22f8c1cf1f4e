import signal
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

pytest.register_assert_rewrite("tests.support", "tests.advisor.common", "tests.examples.play")

from tests.support.kernel import Kernel  # noqa: E402
from tests.support.notebook import Notebook  # noqa: E402
from tests.support.recording_cache import RecordingCache, file_name  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--update-snapshots", action="store_true", help="rewrite the files in tests/advisor/cases/snapshots"
    )


def pytest_configure(config):
    """All of xdist's workers must collect the same tests, even while another run fills the cache."""
    is_worker = hasattr(config, "workerinput")
    config.recordings = config.workerinput["recordings"] if is_worker else RecordingCache().file_names()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["recordings"] = node.config.recordings


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    recordings = set(config.recordings)
    items[:] = [it for it in items if not it.get_closest_marker("recorded") or file_name(it.nodeid) in recordings]
    for item in items:
        if "shared_notebook" in item.fixturenames:
            item.add_marker("kernel")
        if item.get_closest_marker("tensorflow") and find_spec("tensorflow") is None:
            item.add_marker(pytest.mark.skip("TensorFlow is not installed: run `make test-tensorflow`"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    Kernel.is_allowed = any(item.get_closest_marker(it) for it in ("kernel", "browser"))


@pytest.fixture(scope="session", autouse=True)
def scratch_journals(tmp_path_factory):
    """For kernels that a server or a command starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_GPUMEM_DIR", str(tmp_path_factory.mktemp("journals")))
        yield


@pytest.fixture(scope="session", autouse=True)
def ctrl_c():
    """A run that a script starts in the background ignores SIGINT, and would pass that on to what it starts."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(scope="session")
def notebook_for_folder(tmp_path_factory):
    """The tests in one folder share a kernel, so that torch is imported once."""
    notebooks = {}
    with ExitStack() as running:

        def get(folder):
            if folder not in notebooks or not notebooks[folder].manager.is_alive():
                running.close()
                notebooks.clear()
                notebooks[folder] = running.enter_context(Notebook(cwd=tmp_path_factory.mktemp("notebook")))
            return notebooks[folder]

        yield get


@pytest.fixture
def shared_notebook(request, notebook_for_folder):
    return notebook_for_folder(request.path.parent)


@pytest.fixture
def notebook(shared_notebook):
    """An empty notebook with the extension loaded."""
    shared_notebook.restart()
    return shared_notebook
