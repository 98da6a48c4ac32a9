import hashlib
import http.server
import shutil
import threading
from collections import Counter

import pytest
import torch
import torchvision
from PIL import Image

import metalearn as ml
from metalearn.tasks import Omniglot
from metalearn.tasks.omniglot import jittered

PARTS = ("images_background", "images_evaluation")


def zipped(source, folder):
    for part in PARTS:
        shutil.make_archive(folder / part, "zip", source, part)
    return folder


def images_of(root, **options):
    return Omniglot(root, split="lake", **options).sample("train", range(8)).support_x


def test_every_layout_gives_the_same_tasks(small_omniglot, tmp_path):
    vision = shutil.copytree(small_omniglot, tmp_path / "vision" / "omniglot-py")
    (vision / PARTS[0] / "Alphabet_0" / "character01" / "._0001_00.png").write_text("litter")
    for part in PARTS:
        shutil.copytree(small_omniglot / part, tmp_path / "unpacked twice é" / part / part)
    for root in (zipped(small_omniglot, tmp_path), vision.parent, tmp_path / "unpacked twice é"):
        assert torch.equal(images_of(root), images_of(small_omniglot))


def test_images_are_decoded_once_and_again_after_a_change(small_omniglot, tmp_path, monkeypatch):
    root = shutil.copytree(small_omniglot, tmp_path / "copy")
    first = images_of(root)
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")
        assert torch.equal(images_of(root), first)
    for file in root.rglob("*.png"):
        Image.new("1", (105, 105), "white").save(file)
    assert images_of(root).max() == 0


def test_a_character_has_one_rotation_in_a_task(small_omniglot):
    turned, upright = (
        Omniglot(small_omniglot, split="lake", rotations=flag).sample("test", range(8))
        for flag in (True, False)
    )
    ours, theirs = (torch.cat([t.support_x, t.query_x], 2).flatten(0, 1) for t in (turned, upright))
    turns = [
        [turn for turn in range(4) if torch.equal(pair, original.rot90(turn, (1, 2)))]
        for pair, original in zip(ours, theirs, strict=True)
    ]
    assert {tuple(matches) for matches in turns} == {(0,), (1,), (2,), (3,)}


def test_a_character_is_mirrored_as_a_whole(small_omniglot):
    mirrored, plain = (
        Omniglot(small_omniglot, split="lake", mirror=flag).sample("train", range(8))
        for flag in (True, False)
    )
    ours, theirs = (torch.cat([t.support_x, t.query_x], 2).flatten(0, 1) for t in (mirrored, plain))
    matches = {
        (torch.equal(pair, original), torch.equal(pair, original.flip(-1)))
        for pair, original in zip(ours, theirs, strict=True)
    }
    assert matches == {(True, False), (False, True)}


def test_augmentation_follows_the_key_and_spares_evaluation(small_omniglot):
    plain = Omniglot(small_omniglot, split="lake")
    augmented = Omniglot(small_omniglot, split="lake", mirror=True, jitter=1.0)
    for split in ("train", "val", "test"):
        found, original = (source.task(split, 3).query_x for source in (augmented, plain))
        assert torch.equal(found, original) == (split != "train")
        assert torch.equal(found, augmented.sample(split, range(5)).query_x[3])


def test_jitter_shifts_by_the_stated_amount():
    images, numbers = torch.rand(2, 1, 40, 40).double(), torch.full((2, 6), 0.5)
    numbers[1, 4] = 1  # 0.15 half-widths are three pixels here
    same, shifted = jittered(images, numbers, 1.0)
    torch.testing.assert_close(same, images[0])
    torch.testing.assert_close(shifted[..., :-3], images[1, ..., 3:], atol=1e-6, rtol=0)


def test_too_little_data_is_known_before_training(small_omniglot):
    with pytest.raises(ml.MetalearnError, match=r"need 5 examples.*character01': 4"):
        Omniglot(small_omniglot, split="lake", shots=4)
    with pytest.raises(ml.MetalearnError, match=r"val split has 6 classes.*Alphabet_.*7 ways"):
        Omniglot(small_omniglot, split="lake", ways=7)
    with pytest.raises(ml.MetalearnError, match="needs Armenian"):
        Omniglot(small_omniglot)


def test_damaged_files_are_named(small_omniglot, tmp_path):
    root = shutil.copytree(small_omniglot, tmp_path / "copy")
    (root / PARTS[0] / "Alphabet_1" / "character02" / "0001_03.png").write_bytes(b"\x89PNG")
    with pytest.raises(ml.MetalearnError, match=r"Alphabet_1/character02/0001_03\.png"):
        images_of(root)
    (root / f"{PARTS[0]}.zip").write_text("<html>")
    with pytest.raises(ml.MetalearnError, match=r"images_background\.zip is not a whole zip"):
        images_of(root)


@pytest.fixture
def mirror(small_omniglot, tmp_path, monkeypatch):
    """A server on loopback in the place of Omniglot's home. Yields the folder that it serves."""
    folder = zipped(small_omniglot, tmp_path / "served")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=folder)

    sums = {part: hashlib.md5((folder / f"{part}.zip").read_bytes()).hexdigest() for part in PARTS}
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(torchvision.datasets.Omniglot, "download_url_prefix", address)
        monkeypatch.setattr(torchvision.datasets.Omniglot, "zips_md5", sums)
        yield folder
        server.shutdown()


def test_a_missing_data_set_is_downloaded(mirror, small_omniglot, tmp_path):
    assert torch.equal(images_of(tmp_path / "fresh"), images_of(small_omniglot))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.write_text("<html>Sign in</html>"), "a web page"),
        (lambda file: file.write_bytes(file.read_bytes()[:999]), "999 bytes"),
        (lambda file: file.unlink(), "404"),
    ],
)
def test_a_bad_download_is_not_kept(mirror, tmp_path, spoil, message):
    spoil(mirror / f"{PARTS[0]}.zip")
    with pytest.raises(ml.MetalearnError, match=f"{message}.*Put images_background.zip.*fresh"):
        images_of(tmp_path / "fresh")
    assert not list((tmp_path / "fresh").glob("*"))


@pytest.mark.parametrize(
    ("kind", "test_count", "follows_seed"),
    [
        ("vinyals", 423, False),
        pytest.param("lake", 659, True, marks=pytest.mark.slow),
        pytest.param("random", 423, True, marks=pytest.mark.slow),
    ],
)
def test_real_splits_are_disjoint_and_fixed_by_their_seed(
    real_omniglot, kind, test_count, follows_seed
):
    source, same, other = (Omniglot(real_omniglot, split=kind, split_seed=s) for s in (0, 0, 1))
    classes = source.describe()["classes"]
    assert sorted(name for names in classes.values() for name in names) == sorted(
        source.class_names
    )
    assert (len(source.class_names), len(classes["test"])) == (1623, test_count)
    assert same.describe() == source.describe()
    assert (other.describe() != source.describe()) == follows_seed
    for split, names in classes.items():
        drawn = source.sample(split, range(200)).extras["classes"].flatten().tolist()
        assert {source.class_names[number] for number in drawn} <= set(names)


def test_the_vinyals_split_is_the_published_one(real_omniglot):
    classes = Omniglot(real_omniglot).describe()["classes"]
    assert [len(names) for names in classes.values()] == [1028, 172, 423]
    # Checksums of the sorted names in the published lists, which are not part of the data set.
    published = {"train": "c350ea5778649d32", "val": "d3f56052fbd17195", "test": "bbbdc01c73fd2d34"}
    assert {
        split: hashlib.sha256("\n".join(sorted(names)).encode()).hexdigest()[:16]
        for split, names in classes.items()
    } == published


def test_a_task_within_an_alphabet_has_only_that_alphabets_characters(small_omniglot):
    def alphabets(source, split):
        tasks = [source.task(split, number) for number in range(20)]
        names = [[source.class_names[n] for n in task.extras["classes"].tolist()] for task in tasks]
        assert all(len(set(own)) == len(own) for own in names)
        return [sorted(Counter(name.split("/")[0] for name in own).values()) for own in names]

    source = Omniglot(small_omniglot, split="lake", ways=4, within_alphabet=True)
    assert alphabets(source, "test") == [[4]] * 20
    usual = Omniglot(small_omniglot, split="lake")
    assert any(len(counts) > 1 for counts in alphabets(usual, "test"))


def test_training_characters_come_in_groups_from_one_alphabet(real_omniglot):
    source = Omniglot(real_omniglot, train_ways=12, train_group_size=4)
    for number in range(10):
        classes = source.task("train", number).extras["classes"].tolist()
        counts = Counter(source.class_names[each].split("/")[0] for each in classes)
        assert len(set(classes)) == 12 and sorted(counts.values()) == [4, 4, 4]
