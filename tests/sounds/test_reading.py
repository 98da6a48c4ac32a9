import io
import sys

import numpy as np
import pytest
import torch

import metalearn as ml
from metalearn.core.errors import InputError
from metalearn.tasks.input_format import in_batches
from metalearn.tasks.sounds.format import SoundFormat
from tests.sounds.files import RATE, tone, write_sounds

soundfile = pytest.importorskip("soundfile")
pytest.importorskip("soxr")

FORM = SoundFormat(rate=RATE)
#: It starts with noise, so that a variable bit rate starts high.
VARIED = np.append(np.random.default_rng(0).normal(0, 0.2, 24000), tone(440, 2.5, 48000))


def encoded(samples, rate=48000, kind="WAV", **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind, **options)
    return file.getvalue()


def without_xing_header(mp3):
    return mp3[mp3.index(b"\xff\xfb", 100) :]


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "gains"),
    [
        ("WAV", "PCM_U8", 8000, [1]),
        ("WAV", "ULAW", 8000, [1]),
        ("WAV", "FLOAT", 11025, [2, 0]),
        ("WAVEX", "PCM_24", 96000, [0, 0, 0, 2, 2, 2]),
        ("FLAC", "PCM_16", 16000, [1]),
        ("MP3", "MPEG_LAYER_III", 44100, [0.5, 1.5]),
        ("OGG", "VORBIS", 22050, [1, 1]),
        ("OGG", "OPUS", 48000, [1]),
    ],
)
def test_any_format_rate_and_channels_give_the_same_waveform(kind, subtype, rate, gains):
    content = encoded(np.outer(tone(440, 0.5, rate), gains), rate, kind, subtype=subtype)
    (found,) = FORM.read(content).numpy()
    expected = 0.3 * np.sin(2 * np.pi * 440 * (np.arange(len(found)) / RATE + 1 / rate))
    assert abs(len(found) - RATE // 2) <= 2
    assert np.abs(found - expected)[400:-400].max() < 0.03


def test_a_pitch_above_the_models_range_is_removed_and_not_folded_down():
    assert FORM.read(encoded(tone(12000, 0.2, 48000)))[0, 400:-400].abs().max() < 1e-3


def cut_short(content):
    return content[: len(content) * 3 // 4]


def with_hole(content):
    return cut_short(content)[:-2000] + bytes(2000) + content[len(cut_short(content)) :]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"", "empty"),
        (lambda: b"<html>Not found</html>", "not WAV"),
        (lambda: encoded(np.zeros(0)), "no samples"),
        (lambda: encoded(np.array([0.1, np.nan]), subtype="FLOAT"), "not finite"),
        (lambda: encoded(VARIED, rate=1), "4 hours"),
        (lambda: cut_short(encoded(VARIED)), "missing"),
        (lambda: cut_short(encoded(VARIED, kind="FLAC")), "damaged"),
        (lambda: cut_short(encoded(VARIED, kind="MP3")), "missing"),
        (lambda: cut_short(encoded(VARIED, kind="OGG")), "missing"),
        (lambda: with_hole(encoded(VARIED, kind="OGG", subtype="OPUS")), "missing"),
        # The library would stop at the length that it guesses, or at the end of the first part.
        (lambda: without_xing_header(encoded(VARIED, kind="MP3")), "goes on"),
        (lambda: encoded(VARIED, kind="MP3") * 2, "goes on"),
        (lambda: encoded(VARIED, kind="OGG") + encoded(VARIED, kind="OGG"), "goes on"),
    ],
)
def test_an_empty_or_damaged_file_is_named(make, reason, tmp_path):
    (file := tmp_path / "bad.wav").write_bytes(make())
    with pytest.raises(InputError, match=f"bad.wav is not a readable sound .*{reason}"):
        FORM.read([tone(440), file])


def test_files_whose_writers_did_not_know_their_length_are_read_whole():
    piped = bytearray(encoded(VARIED))
    piped[4:8] = piped[40:44] = b"\xff" * 4
    constant = encoded(VARIED, kind="MP3", bitrate_mode="CONSTANT", compression_level=0.5)
    tagged = b"ID3\3\0\0\0\0\x7f\x7f" + bytes(16383) + without_xing_header(constant)
    for content in (bytes(piped), tagged):
        assert 3 <= FORM.read(content).shape[1] / RATE < 3.1


def test_paths_bytes_streams_and_waveforms_are_read_alike(tmp_path):
    clip = tone(440).astype("f4")
    (file := tmp_path / "é.wav").write_bytes(content := encoded(clip, RATE, subtype="FLOAT"))
    for given in (file, str(file), tmp_path, content, io.BytesIO(content), clip, clip[None]):
        assert FORM.read(given).equal(torch.tensor(clip[None]))
    assert FORM.read([encoded(np.zeros(100)), clip])[0].eq(0).all()  # silence is no damage
    for wrong, message in [
        (np.stack([clip, clip], 1), "their mean"),
        ((clip * 32767).astype("i2"), "Sound 1 is neither"),
        ([clip, clip * np.nan], "Sound 2 is neither"),
        (tmp_path / "gone.wav", "gone.wav .*No such file.*Check the path"),
        ([], "no sounds"),
    ]:
        with pytest.raises(InputError, match=message):
            FORM.read(wrong)


def test_short_clips_are_not_padded_to_a_long_one():
    clips = [np.ones(count, "f4") for count in (800, 80_000, 900, 2**24, 700)]
    assert [tuple(b.shape) for b in FORM.read_batches(clips)] == [(3, 80_000), (1, 2**24), (1, 700)]
    batches = [(r.tolist(), x.shape[1]) for r, x in in_batches(FORM, FORM.read(clips[:3]), 8)]
    assert batches == [([0, 2], 900), ([1], 80_000)]


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(InputError, match=r"pip install soxr.*'audio'"):
        FORM.read(b"RIFF")


def test_a_folder_and_a_table_give_the_same_tasks_without_bad_files_or_copies(tmp_path):
    root = write_sounds(tmp_path / "audio", range(6))
    (root / "tone0/empty.mp3").touch()
    (root / "tone0/notes.txt").touch()
    soundfile.write(root / "tone1/copy.flac", *soundfile.read(root / "tone0/0.wav", dtype="int16"))
    files = sorted(f for f in root.glob("*/*") if f.suffix != ".txt")
    rows = (f"{file.relative_to(root)},{file.parent.name}\n" for file in files)
    (tmp_path / "list.csv").write_text("filename,label\n" + "".join(rows))
    folder, table = ml.tasks.Sounds(root), ml.tasks.Sounds(tmp_path / "list.csv")
    left_out = " ".join(folder.facts().findings.omissions())
    assert all(part in left_out for part in ("empty.mp3 (it is empty)", "notes.txt", "copy.flac ="))
    assert folder.describe() == table.describe()
    assert folder.task("test", 0).query_x.equal(table.task("test", 0).query_x)
    write_sounds(root, [3], seed=1)
    assert ml.tasks.Sounds(root).describe() != folder.describe()


def test_a_source_takes_the_models_rate_and_refuses_another(tmp_path):
    tasks = ml.tasks.Sounds(root := write_sounds(tmp_path, range(6), count=2))
    tasks.use_preprocessing({"rate": 8000})
    assert tasks.task("train", 0).support_x.shape == (2, 8000)
    with pytest.raises(InputError, match="takes 16000 samples"):
        ml.tasks.Sounds(root, rate=8000).use_preprocessing({"rate": 16000})
