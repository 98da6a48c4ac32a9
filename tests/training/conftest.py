import pytest


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(
        "metalearn.training.callbacks.tensorboard.TensorBoard._write_pictures", lambda *args: None
    )
