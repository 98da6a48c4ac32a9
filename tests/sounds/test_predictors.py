from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metalearn as ml
from metalearn.models.sound_encoders import WhisperEncoder
from tests.sounds.files import tone, write_sounds, write_wav2vec2
from tests.support import assert_same


@pytest.fixture(scope="module")
def support(tmp_path_factory):
    return write_sounds(tmp_path_factory.mktemp("support"), range(3), count=6)


@pytest.fixture(scope="module")
def predictor(whisper, support):
    return ml.Predictor.from_backbone(whisper, support)


def test_a_saved_predictor_scores_and_knows_what_is_new(predictor, tmp_path):
    predictor.save(tmp_path / "p.pt")
    loaded, checked = ml.Predictor.load(tmp_path / "p.pt"), write_sounds(tmp_path, range(3), 2, 1)
    assert loaded.score(checked)["accuracy"] == 1
    clips = [checked / "tone1/0.wav", np.random.default_rng(0).normal(0, 0.2, 70_000)]
    together = loaded.predict(clips, novelty=True)
    assert together.labels[0] == "tone1" and together.unknown.tolist() == [False, True]
    alone = torch.cat([predictor.predict([clip]).probabilities for clip in clips])
    assert_same(together.probabilities, alone, 1e-4)


def test_a_clip_is_embedded_once_however_it_is_padded(whisper, predictor, support, monkeypatch):
    counts, embed = [], WhisperEncoder.embed
    counting = lambda self, x, lengths: counts.append(len(x)) or embed(self, x, lengths)  # noqa: E731
    monkeypatch.setattr(WhisperEncoder, "embed", counting)
    given = {folder.name: sorted(folder.iterdir()) for folder in sorted(support.iterdir())}
    ml.Predictor.from_backbone(whisper, given | {"long": [tone(5000, 1.5)]})
    assert max(counts) <= 5  # only the checks' few examples, and the new clip


@pytest.mark.parametrize("tune", [0, 1])
def test_a_run_and_its_predictor_take_batches_of_different_widths(
    tune, whisper, tmp_path, monkeypatch
):
    monkeypatch.setattr("metalearn.tasks.sounds.format._SAMPLES_AT_A_TIME", 40_000)
    root = write_sounds(tmp_path / "old", range(6), count=2)
    for c in (0, 2, 4):
        pytest.importorskip("soundfile").write(root / f"tone{c}/2.wav", tone(300, 1.1 + c), 16000)
    tasks, adapters = ml.tasks.Sounds(root), []
    for embed in (True, False):
        torch.manual_seed(0)
        model = ml.models.Pretrained(whisper, 2, tune=tune, adapter=True)
        r2d2 = ml.R2D2(model, loss=F.cross_entropy)
        sizes = {"steps": 2, "meta_batch": 2, "val_tasks": 2, "test_tasks": 2, "check": "skip"}
        optimizer, run = torch.optim.SGD(r2d2.parameters(), 0.01), tmp_path / f"run{embed}"
        ml.Trainer(r2d2, tasks, optimizer, run_dir=run, embed=embed, **sizes).fit()
        adapters.append(model.adapter.weight.detach())
    assert adapters[0].any()
    assert_same(*adapters, 1e-5)
    assert ml.Predictor.from_run(run, root).predict(root / "tone5").labels == ["tone5"] * 2


def test_corrections_equal_a_fresh_fit_though_the_batches_differ(whisper, predictor, support):
    files = sorted(support.glob("*/*"))
    labels = [file.parent.name for file in files]
    long = tone(5000, 4.5)
    edited = predictor.with_examples(([long, files[0]], ["high", "tone1"])).without([files[1]])
    fresh = ml.Predictor.from_backbone(
        whisper, ([long, files[0], *files[2:]], ["high", "tone1", *labels[2:]])
    )
    columns = [edited.classes.index(name) for name in fresh.classes]
    found, expected = (each.predict(support).probabilities for each in (edited, fresh))
    assert_same(found[:, columns], expected, 1e-3)
    assert "high" not in edited.without([long]).classes


def test_a_sound_may_have_several_labels_or_none(whisper, tmp_path):
    soundfile, generator = pytest.importorskip("soundfile"), np.random.default_rng(0)

    def chord(own):
        return sum((tone(300 * 1.5**c) for c in own), generator.normal(0, 1e-3, 3200))

    sets = [own for size in (0, 1, 2) for own in combinations(range(6), size)] * 3
    for number, own in enumerate(sets):
        soundfile.write(tmp_path / f"{number}.wav", chord(own), 16000)
    rows = (f"{number}.wav,{';'.join(map(str, own))}\n" for number, own in enumerate(sets))
    (table := tmp_path / "list.csv").write_text("path,label\n" + "".join(rows))
    predictor = ml.Predictor.from_backbone(whisper, table, label_separator=";")
    assert predictor.predict(map(chord, [(1, 4), (), (2,)])).labels == [["1", "4"], [], ["2"]]
    task = ml.tasks.Sounds(table, label_separator=";", shots=2, queries=2).task("train", 0)
    assert task.support_y.shape[1] == 2 and task.support_y.sum(0).min() >= 2


def test_a_model_that_does_not_mask_padding_answers_alike_in_any_batch(tmp_path, support):
    layers = nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 4, 9, 50), nn.ReLU(), nn.AdaptiveAvgPool1d(1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 3))
    tasks = ml.tasks.Sounds(write_sounds(tmp_path, range(6), count=2))
    predictor = ml.Predictor.from_algorithm(ml.R2D2(model, loss=F.cross_entropy), tasks, support)
    clips = [tone(300, seconds) for seconds in (0.2, 0.9, 1.9, 2.1)]
    alone = torch.cat([predictor.predict(clip).probabilities for clip in clips])
    assert_same(predictor.predict(clips).probabilities, alone, 1e-6)


def test_a_model_for_other_inputs_is_refused(whisper, command):
    error = command(f"train experiment=photos data.root=. model.name={whisper}", 1).err
    assert "takes sounds. Choose a model.name for images" in error


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pt2", "onnx"])
@pytest.mark.parametrize("name", ["whisper", "wav2vec2"])
def test_an_export_takes_waveforms_of_any_length(name, ending, whisper, support, tmp_path):
    folder = whisper if name == "whisper" else write_wav2vec2(tmp_path / "model")
    predictor = ml.Predictor.from_backbone(folder, support)
    predictor.export(file := tmp_path / f"p.{ending}")
    if ending == "pt2":
        run = torch.export.load(file).module()
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(file)
        run = lambda x: torch.tensor(session.run(None, {"input": x.numpy()})[0])  # noqa: E731
    for count, width in [(1, 100), (1, 16_000), (2, 490_000)]:
        x = 0.1 * torch.randn(count, width)
        x[1:, 5000:] = 0
        assert_same(run(x), predictor.predict(x).probabilities, 1e-3)
