import numpy as np
import pytest
import torch

import metalearn as ml


def nested_task(points=2, key=5):
    x = {"a": torch.randn(points, 3), "b": (torch.randn(points), torch.arange(points))}
    return ml.Task(x, torch.randn(points), x, torch.randn(points), key=key, extras={"name": "n"})


def test_stack_and_unbind_are_inverses_for_nested_fields():
    tasks = [nested_task(key=key) for key in (5, 6)]
    for before, after in zip(tasks, ml.Task.stack(tasks).unbind(), strict=True):
        torch.testing.assert_close(after.support_x, before.support_x)
        assert (after.key, after.extras) == (before.key, {"name": "n"})


def test_a_change_of_dtype_leaves_labels_alone():
    moved = nested_task().to(dtype=torch.float64)
    assert [tensor.dtype for tensor in moved.support_x["b"]] == [torch.float64, torch.int64]


def test_bad_tasks_are_refused():
    with pytest.raises(ml.MetalearnError, match="in a list"):
        ml.Task.stack([nested_task(2), nested_task(3)])
    with pytest.raises(ml.MetalearnError, match=r"support_x is a ndarray.*as_tensor"):
        ml.Task(*np.zeros((4, 2)))
