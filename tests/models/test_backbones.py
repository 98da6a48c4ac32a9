"""A backbone is what its folder says, or it is refused with the cause."""

import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
import torchvision

import metalearn as ml
from metalearn.core.parameters import modules_in
from metalearn.models import Pretrained
from metalearn.nn.audit import audit_of
from tests.files import messages, write_image_backbone, write_text_backbone
from tests.support import assert_same

timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TEXTS = ["w1 w2 w3 w4", "w5"]


@pytest.fixture
def bert(tmp_path):
    return write_text_backbone(tmp_path / "bert")


def replace_network(folder, kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **{"vocab_size": 45, **SIZES, **settings})
    (network := transformers.AutoModel.from_config(config).eval()).save_pretrained(folder)
    return network


def edit_weights(folder, edit):
    state = edit(safetensors.load_file(folder / "model.safetensors"))
    state = {name: weight.clone() for name, weight in state.items()}
    safetensors.save_file(state, folder / "model.safetensors", {"format": "pt"})


def without(word):
    return lambda state: {name: weight for name, weight in state.items() if word not in name}


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def assert_same_direction(found, expected):
    assert_same(F.normalize(found), F.normalize(expected), 1e-5)


def tuned(model):
    return [name for name, weight in model.body.named_parameters() if weight.requires_grad]


@pytest.mark.parametrize(
    "edit", [without("layer.1.output.dense"), lambda s: {f"module.{k}": v for k, v in s.items()}]
)
def test_a_missing_weight_is_refused(edit, bert):
    edit_weights(bert, edit)
    with pytest.raises(ml.InputError, match="lack weights for"):
        Pretrained(bert, 2)


def test_missing_weights_of_timm_and_torchvision_are_refused(tmp_path):
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    edit_weights(tmp_path, without("layer4.0.conv1"))
    with pytest.raises(ml.InputError, match=r"layer4\.0\.conv1"):
        Pretrained(tmp_path, 2)
    state = torchvision.models.shufflenet_v2_x0_5().state_dict()
    torch.save(without("conv5.1.running_var")(state), tmp_path / "w.pt")
    with pytest.raises(ml.InputError, match="running_var"):
        Pretrained("torchvision/shufflenet_v2_x0_5", 2, weights=tmp_path / "w.pt")


def test_a_missing_weight_that_the_features_do_not_use_does_no_harm(tmp_path):
    write_image_backbone(tmp_path)
    replace_network(tmp_path, "dinov2", image_size=16, patch_size=8, num_hidden_layers=1)
    x = torch.rand(2, 3, 16, 16)
    expected = Pretrained(tmp_path, 2).features(x)
    edit_weights(tmp_path, without("mask_token"))
    assert_same((model := Pretrained(tmp_path, 2)).features(x), expected)
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_densenet_takes_the_names_of_its_published_files(tmp_path, monkeypatch):
    def small(*args, **kwargs):
        return torchvision.models.DenseNet(4, (2, 2), 8)

    monkeypatch.setattr(torchvision.models, "get_model", small)
    state = small().state_dict()
    old = {re.sub(r"(layer\d\.[a-z]+)(\d)", r"\1.\2", name): w for name, w in state.items()}
    torch.save(old, tmp_path / "w.pt")
    model = Pretrained("torchvision/densenet121", 2, weights=tmp_path / "w.pt")
    assert_same(model.body.state_dict(), without("classifier")(state))
    assert tuned(model)[0] == "features.denseblock2.denselayer2.norm1.weight"


@pytest.mark.parametrize("kind", ["bert", "roberta", "gpt2"])
def test_a_folder_without_a_tokenizer_is_refused_when_it_is_needed(kind, tmp_path):
    replace_network(tmp_path, kind, num_hidden_layers=1, bos_token_id=0, eos_token_id=0)
    model = Pretrained(tmp_path, 2)
    with pytest.raises(ml.InputError, match="no vocabulary"):
        model.tokenize(TEXTS)


def test_the_tokenizer_of_a_larger_model_is_refused(bert):
    replace_network(bert, "bert", vocab_size=20, num_hidden_layers=1)
    with pytest.raises(ml.InputError, match="knows only 20"):
        Pretrained(bert, 2).tokenize(TEXTS)


@pytest.mark.parametrize(("kind", "limit"), [("bert", 200), ("roberta", 199), ("mpnet", 198)])
def test_texts_are_cut_at_the_models_own_length(kind, limit, bert):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert, model_max_length=10**30)
    tokenizer.save_pretrained(bert)
    replace_network(bert, kind, num_hidden_layers=1, max_position_embeddings=200, pad_token_id=0)
    model = Pretrained(bert, 2)
    assert model.tokenize(TEXTS)["input_ids"].shape == (2, 64)
    for length in (None, 1000):
        x = model.tokenize(["w1 " * 300], length=length)
        assert x["attention_mask"].sum() == limit and model(x).isfinite().all()


POOLINGS = {
    "cls_token": lambda tokens: tokens[0],
    "max_tokens": lambda tokens: tokens.amax(0),
    "mean_tokens": lambda tokens: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "weightedmean_tokens": lambda t: (
        sum(n * v for n, v in enumerate(t, 1)) / sum(range(len(t) + 1))
    ),
    "lasttoken": lambda tokens: tokens[-1],
}


def each_texts_tokens(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModel.from_pretrained(folder)
    return [network(**tokenizer(text, return_tensors="pt"))[0][0] for text in TEXTS]


@pytest.mark.parametrize(
    ("declared", "modes"),
    [
        ({f"pooling_mode_{mode}": True for mode in POOLINGS}, list(POOLINGS)),
        ({"pooling_mode": "cls"}, ["cls_token"]),
        ({"pooling_mode": ["lasttoken", "max"]}, ["lasttoken", "max_tokens"]),
    ],
)
def test_pooling_is_as_declared_whatever_the_padding(declared, modes, bert):
    transformers.AutoTokenizer.from_pretrained(bert, padding_side="left").save_pretrained(bert)
    write_json(bert / "1_Pooling/config.json", declared)
    expected = [torch.cat([POOLINGS[mode](t) for mode in modes]) for t in each_texts_tokens(bert)]
    model = Pretrained(bert, 2)
    assert_same_direction(model.features(model.tokenize(TEXTS)), torch.stack(expected))


@pytest.mark.parametrize("is_known_absent", [False, True])
def test_offline_an_unknown_pooling_gets_a_warning(is_known_absent, bert, monkeypatch, caplog):
    cache, commit = bert.parent / "hub/models--own--bert", "a" * 40
    shutil.copytree(bert, cache / "snapshots" / commit, ignore=shutil.ignore_patterns("modules.*"))
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)
    if is_known_absent:
        (cache / ".no_exist" / commit).mkdir(parents=True)
        (cache / ".no_exist" / commit / "modules.json").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Pretrained("own/bert", 2)
    assert ("pools its tokens" in caplog.text) != is_known_absent


def test_dense_layers_follow_the_pooling_and_unknown_modules_are_refused(bert):
    def declare(*kinds):
        parts = [{"type": f"models.{kind}", "path": f"{n}_{kind}"} for n, kind in enumerate(kinds)]
        write_json(bert / "modules.json", parts)

    write_json(bert / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    sizes = {"in_features": 16, "out_features": 5}
    write_json(bert / "2_Dense/config.json", sizes | {"activation_function": "torch.nn.Tanh"})
    dense = torch.nn.ModuleDict({"linear": torch.nn.Linear(16, 5)})
    safetensors.save_file(dense.state_dict(), bert / "2_Dense/model.safetensors")
    declare("Transformer", "Pooling", "Dense", "Normalize")
    expected = torch.stack([dense.linear(t.mean(0)).tanh() for t in each_texts_tokens(bert)])
    model = Pretrained(bert, 2)
    rebuilt = Pretrained(bert, 2, architecture=model.description["architecture"])
    rebuilt.load_backbone()
    for each in (model, rebuilt):
        assert_same_direction(each.features(model.tokenize(TEXTS)), expected)
    declare("Transformer", "Pooling", "LSTM")
    with pytest.raises(ml.InputError, match="LSTM"):
        Pretrained(bert, 2)


def test_a_t5_encoder_serves_as_a_backbone(bert, tmp_path):
    config = transformers.T5Config(vocab_size=45, d_model=16, d_kv=4, d_ff=16, num_layers=2)
    (network := transformers.T5EncoderModel(config).eval()).save_pretrained(bert)
    model = Pretrained(bert, 2)
    x = model.tokenize(TEXTS[:1], length=6)
    assert_same_direction(model.features(x), network(**x).last_hidden_state.mean(1))
    predictor = ml.Predictor.from_backbone(bert, messages(range(2)))
    predictor.save(tmp_path / "p.pt")
    expected = predictor.predict(TEXTS).probabilities
    assert_same(ml.Predictor.load(tmp_path / "p.pt").predict(TEXTS).probabilities, expected, 1e-5)


@pytest.mark.parametrize(("kind", "cause"), [("fnet", "padding"), ("sew", "input_values")])
def test_an_unsuitable_architecture_is_refused_with_the_cause(kind, cause, tmp_path):
    sound = {"conv_dim": [4] * 13} if kind == "sew" else {}
    replace_network(tmp_path, kind, num_hidden_layers=1, **sound)
    with pytest.raises(ml.InputError, match=cause):
        Pretrained(tmp_path, 2)


def test_random_features_are_refused(bert, monkeypatch):
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda layer, x: F.dropout(x))
    with pytest.raises(ml.InputError, match="from call to call"):
        Pretrained(bert, 2)


def test_a_masked_autoencoder_sees_every_patch(tmp_path):
    write_image_backbone(tmp_path)
    network = replace_network(tmp_path, "vit_mae", image_size=16, patch_size=4, num_hidden_layers=1)
    network.config.mask_ratio, model, x = 0.0, Pretrained(tmp_path, 2), torch.rand(2, 3, 16, 16)
    assert torch.equal(model.features(x), model.features(x))
    assert_same_direction(model.features(x), network(2 * x - 1).last_hidden_state[:, 0])


def test_another_image_size_is_interpolated_or_refused(tmp_path):
    network = transformers.ViTModel.from_pretrained(write_image_backbone(tmp_path / "own"))
    x = torch.rand(2, 3, 24, 24)
    expected = network(2 * x - 1, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    assert_same_direction(Pretrained(tmp_path / "own", 2).features(x), expected)
    fixed = {"dynamic_img_size": False}
    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path / "timm", model_args=fixed)
    with pytest.raises(ml.InputError, match="cannot take images of size"):
        Pretrained(tmp_path / "timm", 2)(torch.rand(1, 3, 96, 96))


@pytest.mark.parametrize(("count", "expected"), [(1, {"2"}), (2, {"1", "2"})])
def test_tune_leaves_a_table_frozen_that_every_block_reads(count, expected, tmp_path):
    replace_network(tmp_path, "mpnet", num_hidden_layers=3)
    assert {name.split(".")[2] for name in tuned(Pretrained(tmp_path, 2, tune=count))} == expected


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("shufflenet_v2_x0_5", "stage4.3.branch2.0.weight"),
        ("regnet_y_400mf", "block4-5.f.a.0.weight"),
    ],
)
def test_tune_starts_at_the_last_block(name, first, tmp_path):
    torch.save(torchvision.models.get_model(name).state_dict(), tmp_path / "w.pt")
    model = Pretrained(f"torchvision/{name}", 2, weights=tmp_path / "w.pt")
    assert tuned(model)[0].endswith(first) and audit_of(modules_in(model)).is_copyable


def test_a_network_that_caches_its_biases_follows_new_weights(tmp_path):
    config = transformers.LevitConfig(image_size=64, hidden_sizes=[16] * 3, depths=[1] * 3)
    transformers.LevitModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path)
    model = Pretrained(tmp_path, 2, tune="all").eval()
    biases = [weight for name, weight in model.named_parameters() if "attention_biases" in name]
    gradients = torch.autograd.grad(model(torch.rand(2, 3, 64, 64)).sum(), biases)
    assert any(gradient.any() for gradient in gradients)


def test_a_stored_architecture_and_tokenizer_outlast_the_folder(bert):
    model = Pretrained(bert, 2, middle=True)
    stored = model.description["architecture"] | {"tuned": ["embeddings.LayerNorm.bias"]}
    inputs = ml.tasks.Texts(messages(range(15)), tokenizer=bert).make_input_format()
    expected = model(model.tokenize(TEXTS))
    write_json(bert / "1_Pooling/config.json", {"pooling_mode": "max"})
    changed = Pretrained(bert, 2, middle=True)
    shutil.rmtree(bert)
    changed.restore(stored, inputs)
    changed.load_state_dict(model.state_dict())
    assert_same(changed(changed.tokenize(TEXTS)), expected)
    assert tuned(changed) == stored["tuned"] and audit_of(modules_in(changed)).is_copyable


def test_a_run_evaluates_and_resumes_without_its_backbones_folder(bert, command, tmp_path):
    messages(range(15)).to_csv("texts.csv", index=False)
    line = f"train experiment=text data.root=texts.csv model.name={bert} execution=loop run_dir=a"
    line += (
        " trainer.val_tasks=2 trainer.test_tasks=4 trainer.compare=false trainer.final_fit=false"
    )
    command(f"{line} trainer.steps=1")
    expected = json.loads((tmp_path / "a/results.json").read_text())["test"]["loss"]["mean"]
    shutil.rmtree(bert)
    found = json.loads(command("evaluate a").out)["test"]["loss"]["mean"]
    assert found == pytest.approx(expected, rel=1e-5)
    command(f"{line} trainer.steps=2 resume=true")
    assert json.loads((tmp_path / "a/results.json").read_text())["steps"] == 2
