"""Record what the installed version computes and stores: ``python -m tests.release.record``.

Run it on a release, from the repository's root. It writes the meta-gradients beside
this file, and example runs and predictors to ``tests/stored/formatN/``.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from PIL import Image

from tests.files import messages, sales, write_images, write_text_backbone
from tests.release import observations
from tests.release.observations import run

HERE = Path(__file__).parent
SHORT = """trainer.steps=2 trainer.meta_batch=2 trainer.val_tasks=2 trainer.test_tasks=3
    trainer.compare=false execution=loop"""
IMAGES = "experiment=images data.root=images data.size=16 data.ways=3"
TABLE = "experiment=table data.task_column=shop data.target_column=amount model.hidden=[3]"
#: The command that starts each run, and the support set to adapt it to.
EXAMPLES = {
    "images_protomaml": (f"{IMAGES} model.channels=2", "support"),
    "images_finetune": (f"{IMAGES} model.channels=2 algorithm=finetune", "support"),
    "table_cavia": (
        f"{TABLE} data.root=sales.csv data.order_column=week algorithm=cavia "
        "algorithm.context_size=2",
        "shop.csv",
    ),
    "table_mamlpp": (
        f"{TABLE} data.root=sales.csv algorithm=mamlpp algorithm.steps=2 model.norm=running "
        "pruning=magnitude pruning.start=1 pruning.end=1",
        "shop.csv",
    ),
    "table_alpaca": (
        f"{TABLE} data.root=sales.csv data.order_column=week data.lags=1",
        "sales.csv",
    ),
    "table_classes_r2d2": (f"{TABLE} data.root=classes.csv algorithm=r2d2", "shop_classes.csv"),
}


def write_data():
    """The files that the examples were trained on, in the current folder."""
    write_images(Path("images"), range(9))
    for file in list(Path("images").rglob("*.png")):
        # A run stores a digest of its files, and a PNG's bytes depend on the compressor.
        Image.open(file).save(file.with_suffix(".bmp"))
        file.unlink()
    write_images(Path("support"), ["ant", "bee", "cat"], count=2)
    frame = sales()
    classes = frame.assign(amount=frame.week.map(lambda week: ["low", "high"][week % 2]))
    for table, name, shop in ((frame, "sales", "shop"), (classes, "classes", "shop_classes")):
        table.to_csv(f"{name}.csv", index=False)
        table[:6].to_csv(f"{shop}.csv", index=False)


def record_meta_gradients():
    lines = [
        f'"{name} {variant}": {json.dumps(observations.meta_gradient(name, variant))}'
        for name in observations.ALGORITHMS
        for variant in observations.VARIANTS
    ]
    (HERE / "meta_gradients.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_example(name):
    overrides, support = EXAMPLES[name]
    command = " ".join(f"train {overrides} {SHORT} run_dir=run".split())
    with patch("socket.gethostname", return_value="host"):  # event files are named after it
        run(command)
    run(f"adapt run {support} --out predictor.pt")
    version = torch.load("predictor.pt")["format"]
    stored = HERE.parent / f"stored/format{version}" / name
    unneeded = shutil.ignore_patterns("tensorboard", "previous.pt", ".lock")
    shutil.copytree("run", stored / "run", ignore=unneeded)
    config = stored / "run/config.yaml"
    config.write_text(config.read_text().replace(f"{Path.cwd()}{os.sep}", ""))
    shutil.copy("predictor.pt", stored)
    (stored / "predictions.csv").write_text(run(f"predict predictor.pt {support}"))
    (stored / "command.json").write_text(json.dumps({"train": command, "support": support}) + "\n")
    shutil.rmtree("run")


def record_text_predictor():
    """One from a backbone, which has no run."""
    write_text_backbone("own")
    messages(range(3)).to_csv("texts.csv", index=False)
    run("adapt own texts.csv --out predictor.pt")
    stored = HERE.parent / f"stored/format{torch.load('predictor.pt')['format']}"
    shutil.copy("predictor.pt", stored / "text_predictor.pt")
    (stored / "text_predictions.csv").write_text(run("predict predictor.pt texts.csv --novelty"))


if __name__ == "__main__":
    if not sys.argv[1:]:  # with names, only those examples are recorded
        record_meta_gradients()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_data()
        for example in sys.argv[1:] or [*EXAMPLES, "text"]:
            record_text_predictor() if example == "text" else record_example(example)
