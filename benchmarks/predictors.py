"""What a predictor costs: the CPU ``time`` of a correction, and the ``memory`` of ``predict``.

``time`` reads CLINC150 and GoEmotions, as ``classifiers`` and ``several_labels`` do.
"""

import argparse
import io
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import soundfile
import torch
import torch.nn.functional as F

import metalearn as ml
from benchmarks.classifiers import BACKBONES
from benchmarks.figures import DATA, keep, metalearn
from benchmarks.measuring import fresh_process, peak_megabytes

WRITERS = {
    "csv": partial(pd.DataFrame.to_csv, index=False),
    "parquet": pd.DataFrame.to_parquet,
    "jsonl": partial(pd.DataFrame.to_json, orient="records", lines=True),
}


def timed_jobs() -> Iterator[tuple[str, Callable[[], object]]]:
    intents = pd.read_csv(DATA / "clinc150/intents.csv").query("split == 'train'")
    emotions = pd.read_csv(DATA / "emotions.csv").query("split == 'support'").head(300)
    few, many = (intents.groupby("intent").head(count) for count in (5, 20))
    parts = many.intent + " " + (many.groupby("intent").cumcount() // 5).astype(str)
    supports = {
        "300 texts of 60 classes": (few.text[:300], few.intent[:300]),
        "300 texts with several labels each": (emotions.text, emotions.label.str.split(";")),
        "2,500 texts of 500 classes": (many.text[:2500], parts[:2500]),
    }
    for name, (texts, labels) in supports.items():
        predictor = ml.Predictor.from_backbone(BACKBONES["texts"], (list(texts), list(labels)))
        example = ["What a day that was!"], list(labels)[:1]
        yield f"Add an example to MiniLM's {name}", partial(predictor.with_examples, example)
    support = {label: [_noise(2 * label), _noise(2 * label + 1)] for label in range(10)}
    predictor = ml.Predictor.from_backbone(BACKBONES["sounds"], support)
    job = partial(predictor.predict, _noise(100))
    yield "Classify a second of stereo sound at 44.1 kHz, with Whisper tiny", job


def _noise(seed: int) -> bytes:
    samples = np.random.default_rng(seed).uniform(-0.5, 0.5, (44100, 2))
    soundfile.write(file := io.BytesIO(), samples, 44100, format="WAV")
    return file.getvalue()


def times() -> Iterator[dict[str, str]]:
    for name, job in timed_jobs():
        seconds = timeit.repeat(job, timer=time.process_time, repeat=5, number=1)
        yield {"Job": name, "CPU seconds, median of five": f"{statistics.median(seconds):.2g}"}


def memory() -> Iterator[dict[str, str]]:
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 4)).round(3), columns=[*"abcy"])
    rows["shop"] = [f"shop {number % 30}" for number in range(len(rows))]
    tasks = ml.tasks.Table(rows, task_column="shop", target_column="y")
    anil = ml.ANIL(ml.models.MLP(3, 1), loss=F.mse_loss)
    with TemporaryDirectory() as folder:
        ml.Predictor.from_algorithm(anil, tasks, rows).save(predictor := Path(folder, "table.pt"))
        for ending, write in WRITERS.items():
            row = {"The rise in `predict`'s memory, on five columns": f"`.{ending}`"}
            for count in (100_000, 1_000_000):
                file = Path(folder, f"rows.{ending}")
                write(rows.sample(count, replace=True, random_state=0, ignore_index=True), file)
                with fresh_process() as process:
                    megabytes = process.submit(_peak_of_predict, predictor, file).result()
                row[f"{count:,} rows"] = f"{megabytes:.0f} MB"
            yield row


def _peak_of_predict(predictor: Path, file: Path) -> float:
    ml.Predictor.load(predictor)  # imports what it needs
    out = file.with_name("out.csv")
    return peak_megabytes(partial(metalearn, "predict", predictor, file, "--out", out))


def main() -> None:
    jobs = {"time": times, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=jobs)
    what = parser.parse_args().what
    torch.set_num_threads(1)
    keep(f"predictor_{what}", f"predictors {what}", list(jobs[what]()))


if __name__ == "__main__":
    main()
