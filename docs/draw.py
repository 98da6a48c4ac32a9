"""Draw the manual's pictures that come from neither an example nor the code on their page.

``photos`` and ``text`` read the data that ``benchmarks.classifiers`` describes.
"""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.classifiers import BACKBONES, SHOTS
from benchmarks.figures import DATA, metalearn

_PRODUCTS = 12


def adapting(scratch: Path, out: Path) -> None:
    metalearn("train", f"run_dir={scratch}")
    _save_last_image(scratch, "val/fit", out)


def navigation(scratch: Path, out: Path) -> None:
    recipe = "experiment=navigation", "trainer.compare_finetune=false"
    metalearn("train", *recipe, f"run_dir={scratch}")
    _save_last_image(scratch, "val/paths", out)


def photos(scratch: Path, out: Path) -> None:
    shutil.unpack_archive(DATA / "grocery.zip", scratch)
    files = sorted(scratch.glob("*/*/*.jpg"))
    rows = pd.DataFrame({"path": file, "label": file.parent.name} for file in files)
    rows["split"] = [file.name.partition("_")[0] for file in files]
    chosen = rows.label.drop_duplicates().sample(_PRODUCTS, random_state=0)
    _save_confusion("photographs", rows[rows.label.isin(chosen)], scratch, out)


def text(scratch: Path, out: Path) -> None:
    rows = pd.read_csv(DATA / "clinc150/intents.csv").rename(columns={"intent": "label"})
    _save_confusion("texts", rows[rows.pop("domain") == "banking"], scratch, out)


def _save_last_image(run: Path, tag: str, out: Path) -> None:
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    out.write_bytes(events.Images(tag)[-1].encoded_image_string)


def _save_confusion(kind: str, rows: pd.DataFrame, scratch: Path, out: Path) -> None:
    """Adapt to a few training examples of each class, and score the test split."""
    split = rows.pop("split")
    support, queries, predictor = (scratch / name for name in ("new.csv", "checked.csv", "p.pt"))
    examples = rows[split == "train"].groupby("label").sample(SHOTS, random_state=0)
    examples.to_csv(support, index=False)
    rows[split == "test"].to_csv(queries, index=False)
    metalearn("adapt", BACKBONES[kind], support, "--out", predictor)
    metalearn("score", predictor, queries, "--picture", out)


def main() -> None:
    pictures = {draw.__name__: draw for draw in (adapting, navigation, photos, text)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=pictures)
    for name in parser.parse_args().names:
        with TemporaryDirectory() as scratch:
            drawn = Path(scratch, f"{name}.png")
            pictures[name](Path(scratch), drawn)
            shutil.copyfile(drawn, Path(__file__).parent / "pictures" / drawn.name)


if __name__ == "__main__":
    main()
