"""Each kind of input has one format, and a user can supply their own."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.files import write_images
from tests.support import assert_same


class Signals(ml.tasks.InputFormat):
    def __init__(self, gain=1.0):
        self.gain = gain

    def read(self, inputs, **options):
        return torch.stack([torch.from_numpy(np.loadtxt(path)) for path in inputs])

    def encode(self, raw):
        return self.gain * raw

    def example_inputs(self):
        return torch.rand(3, 4)


def labelled(x, **options):
    return ml.tasks.Labelled(x, torch.arange(len(x)) % 15, **options)


def protonet(shape):
    return ml.ProtoNet(ml.models.MLP(shape, 3, hidden=[5]), loss=F.cross_entropy)


def test_a_users_format_serves_every_command_and_needs_trust(command):
    x, algorithm = torch.randn(4, 4), protonet(4)
    for row, name in enumerate(["hum/0", "hum/1", "knock/0", "knock/1"]):
        Path("support", name).parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(f"support/{name}", x[row])
    tasks = labelled(torch.randn(60, 4), input_format=Signals(gain=3.0))
    ml.Predictor.from_algorithm(algorithm, tasks, "support").save("p.pt")
    assert "--trust-code" in command("predict p.pt support", 1).err
    lines = command("predict p.pt support --trust-code").out.splitlines()
    assert lines[0] == "path,prediction,probability_hum,probability_knock"
    weights = algorithm.eval().adapt(3 * x, torch.tensor([0, 0, 1, 1]), ways=2)
    expected = algorithm.predict(3 * x, weights).softmax(1)
    found = [[float(cell) for cell in line.split(",")[2:]] for line in lines[1:]]
    assert_same(torch.tensor(found), expected, 1e-5)
    command("export p.pt --out m.pt2 --trust-code")
    assert_same(torch.export.load("m.pt2").module()(x), expected, 1e-5)


def test_a_format_that_would_lose_its_settings_is_refused():
    class Forgetful(Signals):
        def __init__(self, rate=1):
            super().__init__(1 / rate)

    with pytest.raises(ml.MetalearnError, match=r"Set self\.rate"):
        Forgetful(2).describe()
    with pytest.raises(ml.MetalearnError, match="cannot be stored"):
        Signals(torch.ones(1)).describe()


def test_a_waveform_is_not_described_as_a_table(tmp_path):
    x = torch.randn(60, 16000)
    support = x[:2], ["a", "b"]
    ml.Predictor.from_algorithm(protonet(16000), labelled(x), support).save(tmp_path / "p.pt")
    description = torch.load(tmp_path / "p.pt")["inputs"]
    assert (description["kind"], description["shape"]) == ("tensors", [16000])
    assert len(json.dumps(description)) < 100


def test_vectors_are_read_from_a_table_if_one_is_given():
    x, algorithm = torch.randn(60, 2), protonet(2)
    table = pd.DataFrame({"x2": x[:4, 1], "x1": x[:4, 0], "y": list("abab")})
    from_table, from_tensors = (
        ml.Predictor.from_algorithm(algorithm, labelled(x), support).predict(inputs).probabilities
        for support, inputs in ((table, table), ((x[:4], list("abab")), x[:4]))
    )
    assert_same(from_table, from_tensors)


def test_pixels_are_read_from_images_if_they_are_given(command):
    write_images(Path("support"), "ab", count=1)
    tasks = labelled(torch.rand(60, 3, 8, 8))
    ml.Predictor.from_algorithm(protonet((3, 8, 8)), tasks, "support").save("p.pt")
    rows = command("predict p.pt support").out.splitlines()[1:]
    assert [row.split(",")[:2] for row in rows] == [[f"support/{c}/0.png", c] for c in "ab"]
    with pytest.raises(ml.MetalearnError, match="not trained on files"):
        ml.Predictor.from_algorithm(protonet((2, 8)), labelled(torch.rand(60, 2, 8)), "support")
