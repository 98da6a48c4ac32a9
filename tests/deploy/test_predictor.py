import csv
import io
import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import metalearn as ml
from metalearn.cli import main
from metalearn.cli.composition import CONFIGS
from metalearn.cli.recipes import built_in_values
from metalearn.storage.specs import require_trust
from tests.files import sales, write_images
from tests.support import assert_same, supervised_algorithms

QUICK = (
    "trainer.steps=2 trainer.meta_batch=2 trainer.val_tasks=4 trainer.test_tasks=20 execution=loop"
)
TABLE = f"train {QUICK} experiment=table data.root=sales.csv"
TABLE += " data.task_column=shop data.target_column=amount"
LABELS = ["007", "=1+1", "b,c", "train"]
WITHOUT_METALEARN = """
import json, sys
sys.modules["metalearn"] = None
import numpy, onnxruntime, torch
x, extra = numpy.load("x.npy"), {"metalearn.json": ""}
module = torch.export.load("m.pt2", extra_files=extra).module()
session = onnxruntime.InferenceSession("m.onnx")
runs = lambda x: module(torch.from_numpy(x)), lambda x: session.run(None, {"input": x})[0]
classes = json.loads(extra["metalearn.json"])["classes"]
assert classes == json.loads(session.get_modelmeta().custom_metadata_map["classes"])
print(json.dumps([classes, [run(x[:1]).tolist() + run(x[1:]).tolist() for run in runs]]))
"""


def rows_of(output):
    return list(csv.DictReader(io.StringIO(output.out)))


def exported(command, x):
    np.save("x.npy", x.astype(np.float32))
    for suffix in ("pt2", "onnx"):
        command(f"export p.pt --out m.{suffix}")
    return json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_METALEARN]))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_images(root / "all", range(9))
    write_images(root / "support", LABELS[:2], count=1, side=16)
    write_images(root / "support", LABELS[2:], count=3, side=16)
    options = f"data.root={root / 'all'} data.size=16 model.channels=8 run_dir={root / 'run'}"
    assert main(f"train {QUICK} experiment=images {options}".split()) == 0
    return root


def test_images_go_from_a_run_to_files_that_need_no_metalearn(photos, command, tmp_path):
    shutil.copytree(photos / "run", tmp_path / "moved")
    command(f"adapt moved {photos / 'support'} --out p.pt")
    shutil.rmtree(tmp_path / "moved")
    files = sorted(write_images(tmp_path / "new", LABELS, side=16).rglob("3.png"))
    paths = [f"./{file.relative_to(tmp_path)}" for file in files]
    rows = rows_of(command(f"predict p.pt {' '.join(paths)}"))
    assert [row["path"] for row in rows] == paths
    assert [row["prediction"] for row in rows] == ["007", "'=1+1", "b,c", "train"]
    shares = [[float(row[f"probability_{label}"]) for label in LABELS] for row in rows]
    alone = ml.Predictor.load("p.pt").predict(files[2])
    assert (alone.labels, alone.probabilities[0].tolist()) == (
        ["b,c"],
        pytest.approx(shares[2], abs=1e-5),
    )
    pixels = np.stack([np.asarray(Image.open(file)) for file in files]).transpose(0, 3, 1, 2)
    classes, answers = exported(command, pixels / 255)
    assert classes == LABELS
    np.testing.assert_allclose(answers, [shares] * 2, atol=1e-4)
    assert str(CONFIGS.parent).encode() not in (tmp_path / "m.onnx").read_bytes()


def test_a_run_on_images_ends_with_a_paired_comparison(photos):
    results = json.loads((photos / "run/results.json").read_text())
    own, against = (results["comparison"][key] for key in ("meta_learned", "against"))
    assert not results["test"]["transductive"]
    assert own["mean"] == pytest.approx(results["test"]["accuracy"]["mean"])
    assert list(against) == [
        "no_adaptation",
        "no_inner_steps",
        "untrained_start",
        "nearest_centroid",
    ]
    assert against["no_adaptation"]["mean"] == pytest.approx(1 / 3)
    assert against["nearest_centroid"]["mean"] == 1
    for other in against.values():
        assert other["difference"]["mean"] == pytest.approx(own["mean"] - other["mean"])


def test_bad_input_to_the_commands_is_refused(photos, command, tmp_path):
    support = shutil.copytree(photos / "support", tmp_path / "support")
    command(f"adapt {photos / 'run'} support --out p.pt")
    (support / "007/bad.jpg").write_text("no image")
    assert (
        "bad.jpg is not a readable image"
        in command(f"adapt {photos / 'run'} support --out q", 1).err
    )
    assert "gone.png" in command("predict p.pt gone.png", 1).err
    assert "would overwrite" in command("predict p.pt support --out p.pt", 1).err
    assert ".pt2 or .onnx" in command("export p.pt --out m.bin", 1).err
    assert "not a predictor" in command(f"predict {photos}/run/checkpoints/best.pt x.png", 1).err
    torch.save(torch.load("p.pt") | {"format": 99}, "new.pt")
    assert "format 99" in command("predict new.pt x.png", 1).err


def test_a_fixed_head_is_refused_and_a_transductive_run_warns(small_omniglot, command, tmp_path):
    command(
        f"train {QUICK} experiment=omniglot_fc data.split=lake data.root={small_omniglot} run_dir=a"
    )
    for count in (3, 6):
        write_images(tmp_path / f"s{count}", range(count))
        assert "algorithm=protomaml" in command(f"adapt a s{count} --out p.pt", 1).err
    write_images(tmp_path / "s5", range(5))
    assert "transductive" in command("adapt a s5 --out p.pt").err
    alone, among = (
        rows_of(command(f"predict p.pt {inputs}"))[0] for inputs in ("s5/0/0.png", "s5")
    )
    assert float(alone["probability_0"]) == pytest.approx(float(among["probability_0"]), abs=1e-5)


def test_a_table_is_predicted_by_name_and_in_its_own_units(command, tmp_path):
    frame = sales()
    frame.to_csv("sales.csv", index=False)
    options = "algorithm=maml model.skip=false trainer.final_fit=false data.order_column=week"
    output = command(f"{TABLE} {options} trainer.compare_finetune=true run_dir=a")
    assert "127 rows of 15 groups" in output.err
    results = json.loads((tmp_path / "a/results.json").read_text())
    against = results["comparison"]["against"]
    assert list(against) == [
        "no_adaptation",
        "untrained_start",
        "ridge",
        "straight_line",
        "pooled_linear",
        "linear_with_offsets",
        "pooled_boosting",
        "boosting_with_offsets",
        "last_value",
        "finetune",
    ]
    assert 100 < against["straight_line"]["mean"] < against["no_adaptation"]["mean"]

    tasks = ml.tasks.Table(
        "sales.csv", task_column="shop", target_column="amount", order_column="week"
    )
    task = next(t for t in tasks.sample("test", range(20)))
    shop = frame[frame.shop == f"Café {int(task.extras['group']):02}"]
    cut = int((tasks._data.x[shop.index] == task.query_x[0]).all(1).nonzero())
    shop[cut - 4 : cut].to_excel("support.xlsx", index=False)
    queries = shop[cut : cut + 4]
    queries[["region", "amount", "price", "week"]].rename(columns=str.upper).to_csv(
        "new.csv", sep=";", decimal=","
    )
    command("adapt a support.xlsx --out p.pt")
    found = [float(row["prediction"]) for row in rows_of(command("predict p.pt new.csv"))]
    maml = ml.MAML(ml.models.MLP(4, 1), loss=F.mse_loss, lr=0.03, steps=5)
    maml.model.load_state_dict(torch.load("a/checkpoints/best.pt")["weights"])
    scaled = maml.predict(task.query_x, maml.adapt(task.support_x, task.support_y)).flatten()
    training = frame.amount[frame.shop.isin(tasks.describe()["tasks"]["train"])]
    assert found == pytest.approx((scaled * training.std(ddof=0) + training.mean()).tolist(), 1e-5)
    raw = queries.assign(region=queries.region == "south")[["week", "price", "region"]].to_numpy(
        float
    )
    raw[1, 1] = np.nan
    expected = ml.Predictor.load("p.pt").predict(raw).values.numpy()
    np.testing.assert_allclose(exported(command, raw)[1], [expected] * 2, rtol=1e-5)
    queries.drop(columns="price").to_csv("new.csv")
    assert "no column 'price'" in command("predict p.pt new.csv", 1).err


def test_a_tables_labels_come_back_as_typed(command):
    frame = sales().assign(amount=lambda f: np.where(f.week % 2, "007", "b,c"))
    frame.to_csv("sales.csv", index=False)
    frame[:5].to_csv("support.csv", index=False)
    command(f"{TABLE} run_dir=a algorithm=maml")
    command("adapt a support.csv --out p.pt")
    rows = rows_of(command("predict p.pt support.csv"))
    assert [list(row) for row in rows] == [["prediction", "probability_007", "probability_b,c"]] * 5
    frame[:5].assign(amount="new").to_csv("support.csv", index=False)
    assert "head for 2 classes" in command("adapt a support.csv --out p.pt", 1).err


def test_a_users_own_class_needs_trust(command, tmp_path):
    command(
        f"train {QUICK} run_dir=a model._target_=tests.cli.users_code.Network model.norm=support"
    )
    (tmp_path / "s.csv").write_text("x,y\n1,2\n2,3\n3,1\n")
    for line in ("adapt a s.csv --out p.pt", "predict p.pt s.csv", "export p.pt --out m.pt2"):
        assert "--trust-code" in command(line, 1).err
        command(f"{line} --trust-code")
    for path in ("metalearn.cli.train.os.system", "torch.nn.functional.torch.load"):
        with pytest.raises(ml.MetalearnError, match="trust"):
            require_trust([path], "file", False)


@pytest.mark.parametrize("name", supervised_algorithms())
def test_every_algorithm_gives_a_predictor_that_is_stored_whole(name, tmp_path):
    target = built_in_values("algorithm", name)["_target_"]
    require_trust([target], "file", False)
    tasks = ml.tasks.Labelled(torch.randn(60, 3), torch.arange(60) % 15, ways=3)
    model = ml.models.MLP(3, 3, hidden=[4], norm="batch")
    algorithm = getattr(ml, target.split(".")[1])(model, loss=F.cross_entropy, norm="support")
    task = tasks.task("test", 0)
    predictor = ml.Predictor.from_algorithm(algorithm, tasks, (task.support_x, task.support_y))
    predictor.save(tmp_path / "p.pt")
    weights = algorithm.eval().adapt(task.support_x, task.support_y)
    found = ml.Predictor.load(tmp_path / "p.pt").predict(task.query_x).probabilities
    assert_same(found, algorithm.predict(task.query_x, weights).softmax(1), 1e-4)


def adapted_from_zero(x, y, **options):
    maml = ml.MAML(torch.nn.Linear(len(x[0]), 1, bias=False), loss=torch.nn.MSELoss(), **options)
    torch.nn.init.zeros_(maml.model.weight)
    x, y = torch.tensor(x), torch.tensor(y)
    tasks = ml.tasks.Generated(lambda generator: ml.Task(x, y, x, y))
    return ml.Predictor.from_algorithm(maml, tasks, (x, y)).predict(x).values.flatten().tolist()


def test_an_adaptation_that_diverges_stops_at_its_best_step(caplog):
    # Each step solves the first row, and multiplies the error of the second by -3.
    found = adapted_from_zero([[1.0, 0], [0, 2]], [[1.0], [0.1]], lr=1.0, steps=5)
    assert found == pytest.approx([1, 0.4]) and "lowest support loss: 1" in caplog.text


def test_a_slight_overshoot_gives_the_prior_and_a_blow_up_is_refused():
    assert adapted_from_zero([[1.0]], [[1.0]], lr=1.1) == [0]
    for typo in (100.0, 1e12):
        with pytest.raises(ml.InputError, match="diverged"):
            adapted_from_zero([[1.0], [typo]], [[1.0], [1.0]], lr=0.1, steps=3)


def labelled(width):
    return ml.tasks.Labelled(torch.randn(60, width), torch.arange(60) % 15, ways=3)


def test_classes_that_no_step_has_learnt_are_refused():
    maml = ml.MAML(torch.nn.Linear(2, 3), loss=F.cross_entropy, lr=1000.0, steps=1)
    with pytest.raises(ml.InputError, match="diverged"):
        ml.Predictor.from_algorithm(maml, labelled(2), (torch.ones(4, 2), list("abcc")))


def test_a_label_for_each_row_is_refused_before_anything_is_computed():
    protonet = ml.ProtoNet(ml.models.MLP(1, 3), loss=F.cross_entropy)
    with pytest.raises(ml.InputError, match="8,000 classes"):
        ml.Predictor.from_algorithm(protonet, labelled(1), (torch.randn(8000, 1), range(8000)))


class Repeated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 3)

    def forward(self, x):
        return self.head(self.norm(self.norm(x).exp()))


def test_a_batch_norm_that_runs_twice_is_saved_opened_and_exported(tmp_path):
    maml = ml.MAML(Repeated(), loss=F.cross_entropy, norm="support").eval()
    x, y, new = torch.randn(9, 2), torch.arange(9) % 3, torch.randn(5, 2)
    ml.Predictor.from_algorithm(maml, labelled(2), (x, y)).save(tmp_path / "p.pt")
    predictor = ml.Predictor.load(tmp_path / "p.pt", model=Repeated())
    expected = maml.predict(new, maml.adapt(x, y)).softmax(1)
    assert_same(predictor.predict(new).probabilities, expected, 1e-4)
    predictor.export(tmp_path / "m.pt2")
    assert_same(torch.export.load(tmp_path / "m.pt2").module()(new), expected, 1e-4)


def test_a_thread_answers_while_another_is_inside_with_examples():
    def pause(*_):
        if threading.current_thread() is not threading.main_thread() and not resume.is_set():
            is_inside.set()
            assert resume.wait(30), "the answer waited for with_examples"

    is_inside, resume, model = threading.Event(), threading.Event(), ml.models.MLP(4, 3)
    model.body.register_forward_hook(pause)
    x, protonet = torch.randn(9, 4), ml.ProtoNet(model, loss=F.cross_entropy)
    support = x[:6], list("aabbcc")
    predictor = ml.Predictor.from_algorithm(protonet, labelled(4), support, calibrate=True)
    expected = predictor.predict(x).probabilities
    with ThreadPoolExecutor(1) as pool:
        more = pool.submit(predictor.with_examples, (x[6:], list("ddd")))
        assert is_inside.wait(30)
        found = predictor.predict(x).probabilities
        resume.set()
        assert more.result().classes == list("abcd")
    assert torch.equal(found, expected) and predictor.classes == list("abc")


def flagged(kind, x, y, new):
    """The share of new inputs that a threshold from folds, or from the ridge head, marks."""
    model, is_ridge = torch.nn.Sequential(torch.nn.Linear(32, 3)), kind == "ridge"
    method = ml.ProtoNet if is_ridge else partial(ml.MAML, lr=1e-3)
    algorithm, tasks = method(model, loss=F.cross_entropy), labelled(32)
    predictor = ml.Predictor.from_algorithm(algorithm, tasks, (x, y), calibrate=is_ridge or None)
    return predictor.predict(new, novelty=True).unknown.float().mean()


@pytest.mark.parametrize("kind", ["folds", "ridge"])
@pytest.mark.parametrize(("copies", "noise"), [(2, 0.02), (4, 0.25)])
def test_near_copies_raise_no_false_alarms(kind, copies, noise):
    centres, y = torch.randn(3, 32), torch.arange(21) % 3
    x = (centres[y] + 0.7 * torch.randn(21, 32)).repeat(copies, 1)
    new = centres.repeat(200, 1) + 0.7 * torch.randn(600, 32)
    assert flagged(kind, x + noise * torch.randn_like(x), y.repeat(copies), new) < 0.2


@pytest.mark.parametrize("kind", ["folds", "ridge"])
@pytest.mark.parametrize("size", [1, 30])
def test_one_stray_example_does_not_blind_novelty(kind, size):
    centres, y = torch.randn(23, 32), torch.arange(15) % 3
    x = centres[y] + 0.4 * torch.randn(15, 32)
    x[0] = size * torch.randn(32)
    assert flagged(kind, x, y, centres[3:].repeat(10, 1) + 0.4 * torch.randn(200, 32)) > 0.7
