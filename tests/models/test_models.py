from functools import partial

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from metalearn.models import MLP, Conv4, ResNet12
from tests.support import assert_matches_loop, class_tasks

SMALL = {
    "mlp": partial(MLP, hidden=(8, 8)),
    "pooled": partial(Conv4, channels=4),
    "strided": partial(Conv4, channels=4, downsample="stride"),
    "embedding": partial(Conv4, channels=4, downsample="pool_first", final_relu=False),
    "resnet12": partial(ResNet12, channels=(2, 2, 4, 4)),
}


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: MLP(1, 1), 80 + 1640 + 41),
        (lambda: Conv4((1, 28, 28), 5, downsample="stride"), 640 + 3 * 36928 + 4 * 128 + 325),
        (lambda: Conv4((3, 84, 84), 5, channels=32), 896 + 3 * 9248 + 4 * 64 + 4005),
    ],
)
def test_the_papers_networks_have_their_size(make, count):
    assert sum(parameter.numel() for parameter in make().parameters()) == count


@pytest.mark.parametrize("norm", ["layer", "group", "none"])
@pytest.mark.parametrize("make", SMALL.values(), ids=SMALL)
def test_without_batch_norm_examples_do_not_affect_one_another(make, norm):
    model, x = make((2, 17, 20), 3, norm=norm), torch.randn(4, 2, 17, 20)
    assert model(x).shape == (4, 3)
    torch.testing.assert_close(model(x[:1]), model(x)[:1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("make", SMALL.values(), ids=SMALL)
def test_each_model_batches(make):
    maml = ml.MAML(make((2, 17, 20), 3, norm="batch").double(), loss=F.cross_entropy)
    assert_matches_loop(maml, class_tasks((2, 17, 20), count=2))


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 17, 33), (2, 5, 1)])
def test_pooling_first_gives_the_features_of_a_plain_loop(shape):
    model = Conv4(shape, 3, channels=4, downsample="pool_first", final_relu=False).double()
    x = expected = torch.randn(6, *shape, dtype=torch.float64)
    convolutions = [layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)]
    for place, layer in enumerate(convolutions):
        expected = F.conv2d(expected.relu() if place else x, layer.weight, layer.bias, padding=1)
        edges = 0, expected.shape[3] % 2, 0, expected.shape[2] % 2
        expected = F.max_pool2d(F.pad(expected, edges, value=-torch.inf), 2)
        expected = F.batch_norm(expected, None, None, training=True)
    torch.testing.assert_close(model.body(x), expected.flatten(1))
    assert model(x).shape == (6, 3)


def test_a_convolutional_model_refuses_other_data():
    with pytest.raises(ml.MetalearnError, match="Use an MLP"):
        Conv4((1,), 1)


def test_a_centred_conv4_gives_the_same_features_wherever_the_drawing_is():
    images = torch.zeros(2, 1, 28, 28)
    images[0, 0, 4:12, 5:11] = images[1, 0, 14:22, 16:22] = torch.rand(8, 6)
    options = {"channels": [2, 3, 4, 5], "final_pool": False, "norm": "none", "final_relu": False}
    first, second = ml.models.Conv4((1, 28, 28), 3, centre=True, **options).body(images)
    assert len(first) == 5 * 3 * 3
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)
    assert not torch.allclose(*ml.models.Conv4((1, 28, 28), 3, **options).body(images), atol=1e-3)
