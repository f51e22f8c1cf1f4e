import signal
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

pytest.register_assert_rewrite("tests.support", "tests.advisor.common")

from tests.support.kernel import Kernel  # noqa: E402
from tests.support.notebook import Notebook  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="save the snapshots of the advisor's live tests")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared_notebook" in item.fixturenames:
            item.add_marker("kernel")
        if item.get_closest_marker("tensorflow") and find_spec("tensorflow") is None:
            item.add_marker(pytest.mark.skip("TensorFlow is not installed: run `make test-tensorflow`"))
        if any(not it.kwargs.get("reason") for it in item.iter_markers("flaky")):
            raise pytest.UsageError(
                f"{item.nodeid}: say why it cannot wait for its condition, with `flaky(reason=...)`"
            )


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
