"""Damage is noticed, and messages name paths and stay short."""

import errno

import pytest
import torch

import metalearn as ml
from metalearn.core.errors import listing, require_choice
from metalearn.core.files import atomic_write, is_intact, read_tensors, write_cache, write_tensors


@pytest.mark.parametrize("damaged", [b"feature", b"featurez", b"features!", b""])
def test_a_damaged_cache_is_not_intact(damaged, tmp_path):
    path = tmp_path / "cached"
    assert not is_intact(path)
    with write_cache(path) as scratch:
        scratch.write_bytes(b"features")
    assert is_intact(path)
    path.write_bytes(damaged)
    assert not is_intact(path)


def test_no_changed_byte_changes_stored_tensors_unnoticed(tmp_path):
    write_tensors(path := tmp_path / "a.pt", {"weight": (weight := torch.randn(4))})
    sound = path.read_bytes()
    for place in range(len(sound)):
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 0x10]) + sound[place + 1 :])
        try:
            assert torch.equal(read_tensors(path, "")["weight"], weight), place
        except ml.InputError:
            continue


def test_a_failed_write_names_its_path_and_keeps_the_old_file(tmp_path):
    (path := tmp_path / "out.csv").write_text("old")
    with pytest.raises(OSError, match=r"out\.csv'") as caught, atomic_write(path) as scratch:
        scratch.write_text("new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert caught.value.errno == errno.ENOSPC
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_long_values_are_shortened_in_messages():
    long = f"start{'x' * 10**5}end"
    assert len(text := listing([long, "b"])) < 110 and "'start" in text and "end', 'b'" in text
    with pytest.raises(ml.InputError) as caught:
        require_choice("kind", long, ["a"])
    assert len(str(caught.value)) < 200
