import gc
import logging
import os
import shlex
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from metalearn.cli import main
from tests.support import write_omniglot

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_finish():
    """Otherwise each full collection walks everything that torch and the models imported."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("METALEARN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def only_warnings_are_logged():
    """Hydra's sweepers lower the root logger's level, which would leak into later tests."""
    logging.getLogger().setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def pictures_only_on_request(request, monkeypatch):
    """Drawing them takes a quarter of a short run."""
    if request.node.get_closest_marker("pictures") is None:
        writer = "metalearn.training.callbacks.tensorboard.TensorBoard._write_pictures"
        monkeypatch.setattr(writer, lambda *args: None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_omniglot():
    root = Path(os.environ.get("METALEARN_DATA", "")).absolute() / "omniglot"
    if "METALEARN_DATA" not in os.environ or not root.is_dir():
        pytest.skip("set METALEARN_DATA to a folder that holds omniglot/")
    return root


@pytest.fixture(scope="session")
def small_omniglot(tmp_path_factory):
    return write_omniglot(tmp_path_factory.mktemp("omniglot"))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, checks its exit status, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        found = main(shlex.split(line))
        output = capsys.readouterr()
        assert found == status, output.err
        return output

    return run
