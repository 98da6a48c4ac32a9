import pytest
import torch

import metalearn as ml


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def test_the_result_has_the_form_of_the_inputs():
    a, b = leaf(2.0), leaf(3.0)
    assert ml.grad(a * b, a).item() == 3
    assert [g.item() for g in ml.grad(a * b, (a, b))] == [3, 2]
    assert {n: g.item() for n, g in ml.grad(a * b, {"a": a, "b": b}).items()} == {"a": 3, "b": 2}


def test_each_output_has_its_own_starting_gradient():
    x = leaf(1.0, 2.0)
    seeds = [torch.tensor([10.0, 100.0]).double(), None]
    assert ml.grad([x**2, 3 * x], x, seeds).tolist() == [23, 403]
    ml.backward([x**2, 3 * x], seeds)
    assert x.grad.tolist() == [23, 403]


def test_bad_starting_gradients_are_refused_with_their_position():
    x = leaf(1.0, 2.0)
    y = x**2
    with pytest.raises(ml.MetalearnError, match=r"2 outputs.*1 starting"):
        ml.grad([y, 2 * x], x, [None])
    with pytest.raises(ml.MetalearnError, match=r"Output 1 has shape \(2,\).*\(3,\)"):
        ml.grad([y, 2 * x], x, [None, torch.ones(3)])
    with pytest.raises(ml.MetalearnError, match="Outputs 0 and 1 are the same"):
        ml.backward([y, y])


@pytest.mark.parametrize("other", [leaf(1.0), torch.ones(1)], ids=["unreached", "detached"])
def test_unused_chooses_what_an_input_without_a_gradient_gets(other):
    x = leaf(1.0)
    inputs = {"x": x, "other": other}
    with pytest.raises(ml.MetalearnError, match="'other'"):
        ml.grad(2 * x, inputs)
    assert ml.grad(2 * x, inputs, unused="none")["other"] is None
    assert ml.grad(2 * x, inputs, unused="zeros")["other"].tolist() == [0]


def test_a_freed_graph_gets_a_plain_message():
    x = leaf(1.0)
    y = x.exp()
    ml.backward(y, retain_graph=True)
    ml.backward(y)
    with pytest.raises(ml.MetalearnError, match=r"already freed.*retain_graph=True"):
        ml.backward(y)


def test_intermediate_tensors_have_gradients_through_changes_of_shape():
    middle = 2 * leaf(1.0, 2.0, 3.0, 4.0)
    square = middle.reshape(2, 2)
    joined = torch.cat([square, 3 * square]).unsqueeze(0)
    output = torch.atleast_3d(joined) ** 2
    by_middle, by_square, by_joined = ml.grad(output, [middle, square, joined], retain_graph=True)
    assert torch.equal(by_joined, 2 * joined)
    assert torch.equal(by_square, 20 * square)
    assert torch.equal(by_middle, 20 * middle)
    with pytest.raises(ml.MetalearnError, match="not a later view"):
        ml.grad(output, middle.unsqueeze(0))
