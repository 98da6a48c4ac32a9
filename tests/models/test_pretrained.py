"""These download three small models, and skip where that is not possible."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image

import metalearn as ml
from metalearn.evaluation.gradient_check.checking import check_quickly
from metalearn.tasks.images.decoding import ImageReader
from tests.files import downloaded, write_images
from tests.support import assert_matches_loop, assert_same, meta_gradient

timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")

RESNET, DINO, MINILM = (
    "timm/resnet18.a1_in1k",
    "facebook/dinov2-small",
    "sentence-transformers/all-MiniLM-L6-v2",
)
Y = torch.tensor([0, 1])


@pytest.mark.parametrize("name", [RESNET, DINO, MINILM])
def test_second_order_goes_through_a_backbone_whose_trunk_runs_once(name, tmp_path):
    downloaded(name)
    model = ml.models.Pretrained(name, 2)
    x = torch.rand(2, 2, 3, 28, 28)
    if name == MINILM:
        x = [model.tokenize(t, length=8) for t in (["a cat", "my tax form"], ["dogs", "a bill"])]
    task = ml.Task(x[0], Y, x[1], Y, ways=2)
    maml = ml.MAML(model, loss=F.cross_entropy, lr=0.05, steps=2, norm="frozen")
    check_quickly(maml, [task], "error")
    exact = meta_gradient(maml, [task])
    maml.first_order = True
    last = next(key for key, value in exact.items() if value is not None and value.ndim > 1)
    assert last.startswith("model.body") and next(iter(exact.values())) is None
    assert (meta_gradient(maml, [task])[last] - exact[last]).norm() > 0.01 * exact[last].norm()
    calls = []
    frozen = [m for m in model.modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Linear)]
    frozen[3].register_forward_hook(lambda *args: calls.append(1))
    maml.adapt(task.support_x, Y, steps=4)
    assert len(calls) == 2  # in the first of the four steps, and in the audit's extra pass

    tasks = ml.tasks.Generated(lambda generator: task)
    predictor = ml.Predictor.from_algorithm(maml, tasks, (task.support_x, Y))
    predictor.save(tmp_path / "p.pt")
    expected = maml.predict(task.query_x, maml.adapt(task.support_x, Y)).softmax(1)
    assert_same(
        ml.Predictor.load(tmp_path / "p.pt").predict(task.query_x).probabilities, expected, 1e-4
    )


@pytest.mark.parametrize("name", [RESNET, DINO])
def test_images_are_prepared_as_the_backbone_expects(name):
    downloaded(name)
    image = Image.radial_gradient("L").resize((400, 300)).convert("RGB")
    if name == RESNET:
        config = timm.data.resolve_data_config(timm.get_pretrained_cfg(name[5:]).to_dict())
        expected = timm.data.create_transform(**config)(image)
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        expected = processor(image, return_tensors="pt")["pixel_values"][0]
    model = ml.models.Pretrained(name, 2)
    form = ImageReader(**model.preprocessing | {"size": (224, 224)})
    assert (model.normalize(torch.tensor(form.pixels(image)) / 255) - expected).abs().mean() < 0.02


SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
PATCHES = SMALL | {"image_size": 32, "patch_size": 16}
SQUARE, LARGER = {"height": 32, "width": 32}, {"height": 40, "width": 40}
TWO_TOWERS = {"vision_config": PATCHES, "text_config": SMALL | {"vocab_size": 50000}}
FAMILIES = {
    "CLIP": (TWO_TOWERS, {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
    "Siglip": (TWO_TOWERS, {"size": SQUARE}),
    "Beit": (PATCHES, {"size": SQUARE, "crop_size": SQUARE}),
    "DeiT": (PATCHES, {"size": LARGER, "crop_size": SQUARE}),
    "MobileViT": (
        {"image_size": 64, "hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7},
        {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}},
    ),
    "EfficientNet": (
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128, "image_size": 64},
        {"size": {"height": 64, "width": 64}},
    ),
    "Levit": (
        {"image_size": 112, "hidden_sizes": [16] * 3, "depths": [1] * 3},
        {"size": {"shortest_edge": 112}, "crop_size": {"height": 112, "width": 112}},
    ),
    "ConvNext": ({"hidden_sizes": [4] * 4, "depths": [1] * 4}, {"size": {"shortest_edge": 384}}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_backbone_gets_the_pixels_of_its_own_processor(family, tmp_path):
    config, processing = FAMILIES[family]
    part = lambda name: getattr(transformers, family + name)  # noqa: E731
    part("Model")(part("Config")(**config)).save_pretrained(tmp_path / "own")
    (processor := part("ImageProcessor")(**processing)).save_pretrained(tmp_path / "own")
    support = write_images(tmp_path / "support", "ab", count=2)
    ml.Predictor.from_backbone(tmp_path / "own", support).save(tmp_path / "p.pt")
    predictor, seen = ml.Predictor.load(tmp_path / "p.pt"), []
    predictor._content.model.body.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    ramps = Image.radial_gradient("L"), Image.linear_gradient("L"), Image.new("L", (256, 256), 40)
    image = Image.merge("RGB", ramps).resize((500, 300))
    predictor.predict([image])
    expected = processor(image, return_tensors="pt")["pixel_values"]
    assert (seen[0] - expected).abs().mean() < 0.02 * expected.std()


@pytest.mark.parametrize(("mode", "is_known"), [("squash", True), ("border", False)])
def test_a_timm_crop_mode_is_followed_or_refused(mode, is_known, tmp_path):
    original = timm.create_model("test_resnet")
    original.pretrained_cfg |= {"crop_mode": mode, "crop_pct": 0.8}
    timm.models.save_for_hf(original, tmp_path, safe_serialization=True)
    if is_known:
        found = ml.models.Pretrained(tmp_path, 2).preprocessing
        assert (found["crop"], found["stretch"]) == (0.8, True)
    else:
        with pytest.raises(ml.InputError, match="own processor"):
            ml.models.Pretrained(tmp_path, 2)


def test_googlenet_is_rebuilt_as_its_pretrained_weights_need(tmp_path):
    original = torchvision.models.googlenet(transform_input=True, init_weights=False).eval()
    torch.save(original.state_dict(), tmp_path / "w.pt")
    model = ml.models.Pretrained("torchvision/googlenet", 2, weights=str(tmp_path / "w.pt"))
    rebuilt = ml.models.Pretrained(model.name, 2, architecture=model.description["architecture"])
    rebuilt.load_state_dict(model.state_dict())
    original.fc, x = torch.nn.Identity(), torch.rand(1, 3, 64, 64)
    assert_same(rebuilt.body(x), original(x), 1e-5)


def test_in_python_a_backbone_brings_its_size_and_its_stored_statistics(tmp_path):
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path / "own")
    model = ml.models.Pretrained(tmp_path / "own", 2)
    tasks = ml.tasks.Images(write_images(tmp_path / "all", range(10), count=2))
    protonet = ml.ProtoNet(model, loss=F.cross_entropy)
    ml.evaluate(protonet, tasks, count=2)
    assert protonet.norm == "frozen"
    assert list(tasks.task("test", 0).support_x.shape[2:]) == model.image_size() != [32, 32]


def tiny_vit():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.ViTConfig(image_size=16, patch_size=8, num_hidden_layers=2, **sizes)


@pytest.mark.parametrize("library", ["torchvision", "timm", "transformers"])
def test_a_backbone_on_disk_goes_all_the_way(library, command, tmp_path):
    options = "model.name=own"
    if library == "torchvision":
        original = torchvision.models.shufflenet_v2_x0_5()
        torch.save(original.state_dict(), "own")
        options = "model.name=torchvision/shufflenet_v2_x0_5 model.weights=own data.size=16"
    elif library == "timm":
        original = timm.create_model("test_resnet")
        timm.models.save_for_hf(original, "own", safe_serialization=True)
        options += " data.size=16"
    else:
        original = transformers.ViTModel(tiny_vit())
        original.save_pretrained("own")
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("own")
    write_images(tmp_path / "all", range(6), count=2)
    command(
        f"train experiment=images data.root=all model=pretrained {options} run_dir=a "
        "execution=loop trainer.steps=1 trainer.val_tasks=1 trainer.test_tasks=1 "
        "trainer.compare=false"
    )
    name, first = next(original.named_parameters())
    assert torch.equal(torch.load("a/checkpoints/best.pt")["weights"][f"body.{name}"], first)
    (tmp_path / "own").rename("gone")
    command("adapt a all --out p.pt")
    assert len(command("predict p.pt all").out.splitlines()) == 13
    if library == "transformers":
        command("export p.pt --out m.pt2")


def test_a_model_with_dict_inputs_and_structured_outputs_works_unchanged():
    model = transformers.ViTForImageClassification(tiny_vit()).double()
    x = [{"pixel_values": pixels} for pixels in torch.rand(2, 2, 3, 16, 16).double()]
    tasks = [ml.Task(x[0], Y, x[1], Y, ways=2), ml.Task(x[1], Y, x[0], Y, ways=2)]
    protomaml = ml.ProtoMAML(model, loss=lambda output, y: F.cross_entropy(output.logits, y))
    assert "accuracy" in meta_gradient(protomaml, tasks)
    assert_matches_loop(protomaml, tasks)
