import pickle
from types import SimpleNamespace

import pytest
import torch

from metalearn.execution import compiling, torch_internals


@pytest.fixture
def compiled_graphs(monkeypatch, tmp_path):
    """The graphs that were sent to the compiler. Each stands in for its compiled code."""
    graphs = []

    def compile_library(module, inputs, settings):
        graphs.append(module)
        return b"%d" % (len(graphs) - 1), b""

    def work_here(jobs, errors):
        for job in pickle.loads(pickle.dumps(jobs)):
            job.run()
        return SimpleNamespace(communicate=lambda: (b"", b""), poll=lambda: 0)

    monkeypatch.setenv("METALEARN_CACHE", str(tmp_path))
    monkeypatch.setattr(compiling, "_start_worker", work_here)
    monkeypatch.setattr(torch_internals, "compile_library", compile_library)
    monkeypatch.setattr(compiling, "load_library", lambda path: graphs[int(path.read_text())])
    return graphs


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
