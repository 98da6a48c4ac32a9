import io
import os
import pickle
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

import metalearn as ml
from metalearn.core.trees import tensors_in
from metalearn.tasks.images.decoding import ImageReader, Unreadable
from metalearn.tasks.images.format import ImageFormat
from metalearn.tasks.tensors import input_format_of
from tests.files import write_images
from tests.support import assert_same

NAMES = [f"c{number:02}" for number in range(9)]
PIXELS = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return io.BytesIO(file.getvalue())


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(Image.fromarray(np.rot90(PIXELS)), exif=exif)


@pytest.mark.parametrize(
    "file",
    [
        *(saved(Image.fromarray(PIXELS).convert(mode)) for mode in ("L", "P", "LA", "RGB", "RGBA")),
        saved(Image.fromarray(PIXELS).convert("CMYK"), "TIFF"),
        saved(Image.fromarray(PIXELS.astype(np.uint16) * 257)),
        saved(Image.fromarray(PIXELS.astype(np.float32) / 255), "TIFF"),
        turned(),
    ],
)
def test_every_form_of_an_image_gives_the_same_pixels(file):
    assert ImageReader(size=(4, 6)).pixels(file).tolist() == [PIXELS.tolist()] * 3


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "JPEG"])
@pytest.mark.parametrize("orientation", range(9))
def test_every_orientation_is_applied_once(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(Image.fromarray(PIXELS), kind, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert (ImageReader(size=expected.shape, channels=1).pixels(file)[0] == expected).all()


SHORT, TEXT, BYTE = 3, 2, 1


@pytest.mark.parametrize(
    "tags",
    [
        [(0x0112, SHORT, 1, b"\6"), (0x011A, TEXT, 3, b"72")],
        [(0x0112, SHORT, 1, b"\6"), (0x0128, TEXT, 3, b"in")],
        [(0x0112, TEXT, 2, b"6")],
        [(0x0112, BYTE, 1, b"\6")],
    ],
)
def test_a_photo_is_turned_although_a_tag_has_the_wrong_type(tags):
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)
    file = saved(Image.fromarray(np.rot90(PIXELS)), "JPEG", exif=exif, quality=100)
    np.testing.assert_allclose(ImageReader(size=(4, 6)).pixels(file)[0], PIXELS, atol=3)


def test_heic_is_read_or_says_what_to_install(tmp_path, monkeypatch):
    path, form = tmp_path / "support/nut/IMG_1.HEIC", ImageFormat(size=(4, 6))
    write_images(tmp_path / "support", ["nut"], count=0)
    pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(PIXELS)).save(path, quality=-1)
    pixels, labels = form.read_support(tmp_path / "support")
    np.testing.assert_allclose(255 * pixels[0, 0], PIXELS, atol=3)
    assert labels == ["nut"]
    monkeypatch.setattr("metalearn.tasks.images.decoding.can_read_heic", lambda: False)
    with pytest.raises(ml.MetalearnError, match=r"IMG_1\.HEIC .*pip install pillow-heif"):
        form.read_support(tmp_path / "support")


def png_of_16_bit_colour(value):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    data = b"IDAT" + zlib.compress(struct.pack(">B3H", 0, *[value] * 3))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, data, b"IEND")))


def write_deep_images(root, white):
    generator = np.random.default_rng(0)
    for name in NAMES:
        (root / name).mkdir(parents=True)
        for number in range(2):
            levels = generator.integers(0, white // (1 + 3 * number) + 1, (32, 32), np.uint16)
            Image.fromarray(levels).save(root / name / f"{number}.png")
    return root


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_sixteen_bit_files_share_one_scale_that_keeps_their_levels(bits, tmp_path):
    tasks = ml.tasks.Images(write_deep_images(tmp_path, 2**bits - 1), channels=1)
    task = tasks.task("test", 0)
    peaks = torch.cat([task.support_x, task.query_x]).amax((1, 2, 3)).sort().values
    assert peaks.tolist() == pytest.approx([0.25] * 3 + [1] * 3, abs=0.01)
    form = ImageFormat.from_settings(tasks.make_input_format().settings())
    dark = tmp_path / "c00/1.png"
    expected = np.asarray(Image.open(dark)) / (2**bits - 1)
    np.testing.assert_allclose(form.read(dark)[0, 0], expected, atol=0.002)


def test_a_support_set_gives_the_bit_depth_that_training_did_not(tmp_path):
    form, root = ImageFormat(size=(32, 32)), write_deep_images(tmp_path / "new", 4095)
    with pytest.raises(ml.InputError, match="uses 12 of 16 bits"):
        form.read(root / "c00/0.png")
    for support in (root, {"a": root / "c00"}, ([str(root / "c00/0.png")], ["a"])):
        assert form.fitted_to(support).bit_depth == 12
    assert ImageFormat(size=(32, 32), bit_depth=16).fitted_to(root).bit_depth == 16
    (root / "colour.png").write_bytes(png_of_16_bit_colour(4095))
    with pytest.raises(ml.InputError, match="12-bit colour would lose its levels"):
        form.fitted_to(root).read(root / "colour.png")


@pytest.mark.parametrize("size", [4, 32])
def test_copies_of_an_image_are_left_out_whatever_their_file_format(size, tmp_path):
    write_images(tmp_path / "train", NAMES[:6])
    write_images(tmp_path / "test", NAMES[6:])
    shutil.copy(tmp_path / "test/c06/0.png", tmp_path / "test/c06/again.png")
    Image.open(tmp_path / "train/c00/1.png").save(tmp_path / "test/c07/copy.bmp")
    shutil.copytree(tmp_path / "train/c01", tmp_path / "test/twin")
    tasks = ml.tasks.Images(tmp_path, size=size)
    (copies,) = tasks.facts().findings.left_out.values()
    assert copies[:2] == [
        "test/c06/again.png = test/c06/0.png",
        "test/c07/copy.bmp = train/c00/1.png",
    ]
    assert tasks.class_names == NAMES
    assert "twin" in ml.tasks.Images(tmp_path, size=size, keep_copies=True).class_names


def test_one_image_or_folder_is_like_a_list_of_one(tmp_path):
    form, root = ImageFormat(size=(4, 4)), write_images(tmp_path, ["a"])
    for path in (root / "a", root / "a/0.png"):
        assert_same([form.read(str(path)), form.read([path])], [form.read(path)] * 2, 0)
    assert next(form.find_inputs(["./a/0.png"]))[1] == {"path": ["./a/0.png"]}


def test_an_empty_name_does_not_stand_for_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path, ["a"]))
    with pytest.raises(ml.InputError, match="is not a readable image"):
        ImageFormat(size=(4, 4)).read(["a/0.png", ""])


def test_a_folder_beside_the_splits_is_not_opened(tmp_path, monkeypatch):
    write_images(tmp_path / "train", NAMES)
    (tmp_path / "lost+found").mkdir()
    opened, real = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda folder: opened.append(folder.name) or real(folder))
    assert ml.tasks.Images(tmp_path).class_names == NAMES
    assert "lost+found" not in opened


def test_a_small_class_is_quoted_apart_from_its_count(tmp_path, caplog):
    write_images(write_images(tmp_path, NAMES), ["two"], count=2)
    findings = ml.tasks.Images(tmp_path).facts().findings
    assert "that shots and queries need: 'two': 2." in caplog.text
    assert list(findings.as_dict()["left_out"].values()) == [["two: 2"]]


def test_a_list_takes_an_encoding_and_names_labels_that_may_be_one(tmp_path, caplog):
    write_images(tmp_path, NAMES)
    rows = [f"{name}/{n}.png,{'Кк'[n % 2]}ит {name}" for name in NAMES for n in range(4)]
    (path := tmp_path / "list.csv").write_text("\n".join(["path,label", *rows]), "cp1251")
    form = ml.tasks.Images(path, encoding="cp1251").make_input_format()
    assert "'Кит c00', 'кит c00'" in caplog.text
    assert form.read_support(path, encoding="cp1251", decimal=",")[1][0] == "Кит c00"


def test_support_classes_that_may_be_one_are_named(tmp_path, caplog):
    tasks = ml.tasks.Images(write_images(tmp_path / "all", NAMES), size=8)
    support = write_images(tmp_path / "new", ["red ant", "red_ant", "bee"], count=1)
    protonet = ml.ProtoNet(ml.models.MLP(192, 2), loss=torch.nn.CrossEntropyLoss())
    predictor = ml.Predictor.from_algorithm(protonet, tasks, support)
    assert predictor.classes == ["bee", "red ant", "red_ant"]
    assert "'red ant', 'red_ant' count as different classes" in caplog.text


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_a_damaged_or_odd_file_is_left_out(tmp_path, caplog):
    folder, generator = write_images(tmp_path, NAMES) / "c00", np.random.default_rng(0)
    for kind in ("png", "jpeg", "tiff", "gif", "bmp", "webp", "ppm"):
        content = np.frombuffer(saved(Image.open(folder / "0.png"), kind).getvalue(), np.uint8)
        for number in range(20):
            damaged = content[: len(content) // (1 + number % 2)].copy()
            damaged[generator.integers(40, 140, 3) % len(damaged)] = generator.integers(256)
            (folder / f"damaged{number}.{kind}").write_bytes(damaged)
    (folder / "loop.png").symlink_to("loop.png")
    os.mkfifo(folder / "pipe.png")
    (tmp_path / "nothing").mkdir()
    left_out = ml.tasks.Images(tmp_path).facts().findings.left_out
    names = {entry.split()[0] for entry in left_out["unreadable images"]}
    assert names >= {"c00/loop.png", "c00/pipe.png", "c00/damaged1.png"}
    assert left_out["empty folders"] == ["nothing"]


@pytest.mark.parametrize("mode", ["palette", "grey palette", "16 bits"])
def test_a_data_sets_images_give_their_colours_from_0_to_1(mode):
    colour = Image.fromarray(np.stack([PIXELS, 255 - PIXELS, PIXELS // 2], 2))
    image, expected = {
        "palette": (colour.quantize(), colour),
        "grey palette": (Image.fromarray(PIXELS).convert("P"), PIXELS),
        "16 bits": (Image.fromarray(PIXELS.astype(np.uint16) * 257), PIXELS),
    }[mode]
    examples = [(image, number % 15) for number in range(30)]
    x = ml.tasks.Labelled(examples, keep_copies=True).task("val", 0).query_x
    np.testing.assert_allclose(255 * x[0].permute(1, 2, 0), np.atleast_3d(expected), atol=1e-3)


def test_what_is_transparent_is_white():
    assert (ImageReader(size=(2, 2)).pixels(saved(Image.new("RGBA", (5, 5)))) == 255).all()


def test_a_crop_takes_the_centre():
    pixels = np.zeros((40, 80), np.uint8)
    pixels[8:32, 28:52] = 200
    assert (ImageReader(size=(10, 10), crop=0.5).pixels(pixels) == 200).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_image_is_refused_by_its_header():
    content = bytearray(saved(Image.new("1", (1, 1))).getvalue())
    content[16:24] = struct.pack(">II", 13300, 13300)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(Unreadable, match="limit of 175 megapixels"):
        ImageReader(size=(2, 2)).pixels(io.BytesIO(content))


def test_a_messy_folder_is_reported(tmp_path, caplog):
    root = write_images(tmp_path / "zip/photos", [*NAMES, "birds/pé trel"])
    write_images(root, ["small"], count=2)
    write_images(tmp_path / "zip/__MACOSX", ["junk"])
    (root / "c00/0.png").rename(root / "c00/A b.PNG")
    for name in (".DS_Store", "c00/._0.png", "c01/broken.jpg", "c02/notes.txt"):
        (root / name).write_text("no image")
    (root / "c03/loop").symlink_to(root)
    tasks = ml.tasks.Images(tmp_path / "zip", ways=2)
    assert tasks.class_names == ["birds/pé trel", *NAMES, "small"]
    assert all(word in caplog.text for word in ("c01/broken.jpg", "c02/notes.txt", "'small': 2"))
    assert "DS_Store" not in caplog.text
    splits = tasks.describe()["classes"]
    assert sorted(name for names in splits.values() for name in names) == tasks.class_names
    assert ml.tasks.Images(root, ways=2, shots=1).describe() == tasks.describe()
    assert tasks.task("test", 0).support_x.shape == (4, 3, 32, 32)


def test_given_splits_are_kept_and_may_not_share_a_class(tmp_path):
    write_images(tmp_path / "Train", NAMES[:6])
    write_images(tmp_path / "test", NAMES[6:])
    splits = ml.tasks.Images(tmp_path).describe()["classes"]
    assert (splits["test"], sorted(splits["train"] + splits["val"])) == (NAMES[6:], NAMES[:6])
    write_images(tmp_path / "test", NAMES[:1])
    with pytest.raises(ml.MetalearnError, match=r"'c00' are in more than one.*split='random'"):
        ml.tasks.Images(tmp_path)
    assert ml.tasks.Images(tmp_path, split="random").class_names == NAMES


def test_a_csv_a_stream_and_a_folder_give_the_same_tasks(tmp_path):
    write_images(tmp_path, NAMES)
    rows = [f"{name}\\{number}.png;{name}" for name in NAMES for number in (3, 2, 1, 0, 0)]
    (tmp_path / "list.csv").write_text("\n".join(["Path ; Label", *rows]), "utf-8-sig")
    augment = ["crop", v2.RandomHorizontalFlip()]
    sources = [
        ml.tasks.Images(tmp_path, augment=augment),
        ml.tasks.Images(tmp_path, augment=augment, memory=0),
        ml.tasks.Images(tmp_path / "list.csv", augment=augment),
    ]
    sources[1].prefetch("train", [5])
    first, *others = (source.task("train", 5).support_x for source in sources)
    assert_same(others, [first, first], 0)
    plain = ml.tasks.Images(tmp_path)
    assert not torch.equal(plain.task("train", 5).support_x, first)
    assert torch.equal(plain.task("test", 5).support_x, sources[0].task("test", 5).support_x)


def test_the_cache_is_used_and_notices_damage_or_a_change(tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setenv("METALEARN_CACHE", str(cache := tmp_path / ".cache"))
    first = ml.tasks.Images(write_images(tmp_path, NAMES)).task("test", 0).query_x
    caplog.clear()
    assert torch.equal(ml.tasks.Images(tmp_path).task("test", 0).query_x, first)
    assert "Decoding the files" not in caplog.text
    for stored in cache.rglob("*.npz"):
        content = bytearray(stored.read_bytes())
        content[len(content) // 2] ^= 255
        stored.write_bytes(content)
    assert torch.equal(ml.tasks.Images(tmp_path).task("test", 0).query_x, first)
    assert caplog.text.count("Decoding the files") == 1
    file = tmp_path / "c00/0.png"
    before = file.stat()
    file.write_bytes(b"x" * before.st_size)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    ml.tasks.Images(tmp_path)
    assert "c00/0.png (not in a known image format)" in caplog.text


@pytest.mark.parametrize("size", [None, 12])
def test_each_file_is_decoded_once(size, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    root, decoders, real = write_images(tmp_path, NAMES), [], Image._getdecoder
    monkeypatch.setattr(Image, "_getdecoder", lambda *args: decoders.append(1) or real(*args))
    ml.tasks.Images(root, size=size).task("train", 0)
    assert (len(decoders), caplog.text.count("Decoding the files")) == (4 * len(NAMES), 1)


def test_kept_pixels_are_those_that_a_predictor_reads(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for side, name in zip(range(40, 1200, 140), NAMES, strict=True):
        image = Image.open(write_images(tmp_path, [name], count=1) / name / "0.png")
        image.resize((side, side + 9)).save(tmp_path / name / "1.jpg", exif=exif)
    tasks = ml.tasks.Images(tmp_path)
    expected = tasks.make_input_format().read(tmp_path)
    assert torch.equal(tasks.read_examples(torch.arange(18)), expected)


def write_layout(root, layout):
    for number, split in enumerate(("train", "val", "test")):
        names = [f"n{number}{label}" for label in range(5)]
        labels = np.arange(5).repeat(2)
        images = np.full((10, 8, 8, 3), 1, np.uint8) * (labels + 10 * number).astype(
            np.uint8
        ).reshape(-1, 1, 1, 1)
        content = {"data": images, "labels": labels.tolist()}
        if layout == "folders":
            write_images(root / split, names, count=2)
        elif layout == "csv":
            (root / "images").mkdir(exist_ok=True)
            for row, image in enumerate(images):
                Image.fromarray(image).save(root / "images" / f"{split}{row}.jpg")
            rows = (f"{split}{row}.jpg,{names[label]}" for row, label in enumerate(labels))
            (root / f"{split}.csv").write_text("\n".join(["filename,label", *rows]))
        elif layout == "cache":
            classes = {name: [2 * label, 2 * label + 1] for label, name in enumerate(names)}
            file = root / f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl"
            file.write_bytes(pickle.dumps({"image_data": images, "class_dict": classes}, 5))
        elif layout == "category":
            for stem in {f"train_phase_{split}", split} - {"train"}:
                file = root / f"miniImageNet_category_split_{stem}.pickle"
                file.write_bytes(pickle.dumps(content, 2))
        else:
            (root / f"CIFAR_FS_{split}.pickle").write_bytes(
                pickle.dumps(content | {"labels": list(labels)})
            )


@pytest.mark.parametrize("layout", ["folders", "csv", "cache", "category", "cifar"])
def test_the_benchmarks_layouts_are_read(layout, tmp_path, command, monkeypatch):
    name, side = ("cifarfs", 32) if layout == "cifar" else ("miniimagenet", 84)
    (tmp_path / name).mkdir()
    write_layout(tmp_path / name, layout)
    tasks = ml.tasks.Images(tmp_path / name, size=side, keep_copies=True)
    assert [len(names) for names in tasks.describe()["classes"].values()] == [5, 5, 5]
    if layout not in ("folders", "csv"):
        task = tasks.task("test", 0)
        assert torch.equal(task.support_x, task.query_x)
        assert sorted((task.query_x[:, 0, 0, 0] * 255).round().tolist()) == [20, 21, 22, 23, 24]
    if layout in ("csv", "cifar"):
        monkeypatch.setenv("METALEARN_DATA", str(tmp_path))
        command(
            f"train experiment={name}_5w1s data.queries=1 model.channels=2 trainer.steps=1 "
            "trainer.val_tasks=1 trainer.test_tasks=1 trainer.check=skip execution=loop"
        )


def test_a_pickle_runs_no_code(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "CIFAR_FS_train.pickle").write_bytes(pickle.dumps({"data": Makes()}))
    with pytest.raises(ml.MetalearnError, match=r"it would run \w+\.mkdir"):
        ml.tasks.Images(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_tensors_and_data_sets_become_the_same_tasks():
    x, y = torch.arange(60.0).unsqueeze(1), torch.arange(60) % 15
    dataset = torch.utils.data.TensorDataset(x, y)
    sources = ml.tasks.Labelled(x, y), ml.tasks.Labelled(dataset), ml.tasks.Labelled({"a": x}, y)
    task, same, named = (source.task("val", 3) for source in sources)
    assert_same([same.query_x, named.query_x["a"]], [task.query_x] * 2)
    assert len(torch.cat([task.support_x, task.query_x]).unique()) == 20
    labels = [sources[0].class_names[number] for number in task.extras["classes"][task.query_y]]
    assert labels == [str(int(value) % 15) for value in task.query_x]
    with pytest.raises(ml.MetalearnError, match="59 labels for"):
        ml.tasks.Labelled(x, y[1:])


@pytest.mark.parametrize(
    "wrap",
    [lambda x, y: (x, y), lambda x, y: ({"a": x}, y), lambda x, y: (list(zip(x, y, strict=True)),)],
)
def test_no_query_is_a_copy_of_a_support_or_training_example(wrap):
    x, y = torch.arange(90.0).unsqueeze(1), torch.arange(90) % 15
    source = ml.tasks.Labelled(*wrap(x.repeat(3, 1), torch.cat([y, y, y + 15])))

    def values(inputs):
        return set(next(tensors_in(inputs)).flatten().tolist())

    trained = set().union(*(values(task.query_x) for task in source.sample("train", range(20))))
    for task in source.sample("test", range(10)):
        assert len(values(task.query_x) - values(task.support_x) - trained) == 15


def test_image_files_stand_for_tensors_only_if_those_ran_from_0_to_1(tmp_path):
    x, y, folder = torch.rand(30, 3, 4, 4), torch.arange(30) % 15, write_images(tmp_path, "a") / "a"
    assert input_format_of(ml.tasks.Labelled(x, y)).read(folder).shape == (4, 3, 4, 4)
    with pytest.raises(ml.InputError, match="not trained on files"):
        input_format_of(ml.tasks.Labelled((x - 0.5) / 0.25, y)).read(folder)


def test_a_class_may_be_called_train(tmp_path):
    assert "train" in ml.tasks.Images(write_images(tmp_path, [*NAMES, "train"])).class_names


def test_splits_are_found_beside_other_folders_and_never_taken_for_classes(tmp_path):
    write_images(tmp_path / "a/data/train", NAMES[:7])
    write_images(tmp_path / "a/data/test", NAMES[7:])
    (tmp_path / "a/docs").mkdir()
    assert ml.tasks.Images(tmp_path / "a").describe()["classes"]["test"] == NAMES[7:]
    for split in ("train_set", "test_set"):
        write_images(tmp_path / "b" / split, NAMES)
    with pytest.raises(ml.MetalearnError, match="one class in two splits"):
        ml.tasks.Images(tmp_path / "b")


def test_a_changed_image_of_the_same_size_changes_the_description(tmp_path):
    descriptions = []
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(write_images(tmp_path, NAMES) / NAMES[0] / "new.bmp")
        descriptions.append(ml.tasks.Images(tmp_path).describe()["content"])
    assert descriptions[0] != descriptions[1]
