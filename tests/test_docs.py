"""The examples in the docs run. Their commands are cut to two outer steps."""

import re
import shlex
import sys
from pathlib import Path

import matplotlib
import pytest
from PIL import ExifTags, Image

import metalearn as ml
from docs.generate import filled_pages
from metalearn.cli import main
from tests.files import downloaded, messages, write_images
from tests.sounds.files import write_sounds, write_whisper

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "data/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(python|yaml|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^metalearn (.*)", re.MULTILINE)
QUICK = ["trainer.test_tasks=2", "trainer.val_tasks=2", "trainer.steps=2"]


def photographs(folder):
    downloaded("timm/resnet18.a1_in1k")
    for part, classes in {"old": range(6), "new": "ab", "checked": "ab", "later": "c"}.items():
        write_images(folder / part, classes, count=2)
    for number, file in enumerate(sorted(folder.glob("checked/*/*.png"))):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        large = Image.open(file).resize((2000, 1500) if number % 2 else (300, 500))
        large.save(file.with_suffix(".jpg"), exif=exif)
        file.unlink()


def texts(folder):
    downloaded("sentence-transformers/all-MiniLM-L6-v2")
    messages(range(6)).to_csv(folder / "old.csv", index=False)


def sounds(folder):
    write_whisper(folder / "openai/whisper-tiny")  # a folder is preferred to the hub's model
    for part, classes in {"old": range(6), "new": (1, 2), "checked": (1, 2)}.items():
        write_sounds(folder / part, classes, count=2)


#: What a tutorial expects the reader to have.
STAND_INS = {
    "photos": photographs,
    "pretrained": photographs,
    "sounds": sounds,
    "text": texts,
    "several-labels": texts,
}


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=name)
def test_examples_run(page, request, tmp_path, monkeypatch):
    blocks = BLOCK.findall(page.read_text("utf-8"))
    if any("experiment=omniglot" in code for _, code in blocks):
        monkeypatch.setenv("METALEARN_DATA", str(request.getfixturevalue("real_omniglot").parent))
    if page.stem in STAND_INS:
        STAND_INS[page.stem](tmp_path)
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    monkeypatch.setattr(sys, "path", [*sys.path])
    namespace = {}
    for language, code in blocks:
        if named := re.search(r"^# (\S+\.(?:py|yaml))$", code, re.MULTILINE):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        for rest in COMMAND.findall(code) if language == "sh" else ():
            words = shlex.split(rest, comments=True)
            assert main(words + QUICK * (words[0] in ("train", "evaluate", "check"))) == 0, rest


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor and linked.parent.name != "api":  # building the site checks those
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_pages_show_the_command_that_a_wheel_has_too():
    pages = [page for page in PAGES if page.stem not in ("README", "results")]
    assert sum(page.read_text("utf-8").count("python train.py") for page in pages) == 1


def test_the_generated_tables_are_up_to_date():
    pages = filled_pages()
    assert {"configuration", "results"} <= {page.stem for page in pages}
    for page, content in pages.items():
        assert page.read_text("utf-8") == content, "Run: python -m docs.generate"


def test_the_api_reference_has_every_public_name():
    reference = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/api/*.md"))
    for module in (ml, ml.nn, ml.inner, ml.models, ml.tasks, ml.rl):
        for public in filter(lambda each: callable(getattr(module, each)), module.__all__):
            assert f"::: {module.__name__}.{public}\n" in reference
