"""Few-shot classifiers on pretrained backbones, beside simple classifiers on the same features.

The data is in the folder ``METALEARN_DATA``:

- ``photographs`` reads ``grocery.zip``, with ``grocery/PRODUCT/train_*.jpg`` and ``test_*.jpg``.
  They are from the Grocery Store Dataset (Klasson, Zhang and Kjellström, 2019; MIT licence), shrunk
  to 128 pixels on the short side.
- ``texts`` reads ``clinc150/intents.csv`` (text, intent, split) and ``clinc150/out_of_scope.csv``
  (text, split), from CLINC150 (Larson and others, 2019; CC BY 3.0).
- ``sounds`` reads ``digits.zip``, with ``digits/DIGIT/SPEAKER_TAKE.wav``, from the Free Spoken
  Digit Dataset (Jackson and others; CC BY-SA 4.0).
"""

import argparse
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from sklearn.covariance import ledoit_wolf
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

import metalearn as ml
from benchmarks.figures import DATA, keep, metalearn
from metalearn.evaluation.estimates import student_t

DRAWS, SHOTS = range(3), 5
BACKBONES = {
    "photographs": "timm/resnet18.a1_in1k",
    "texts": "sentence-transformers/all-MiniLM-L6-v2",
    "sounds": "openai/whisper-tiny",
}
BASELINES = {
    "Nearest class mean": make_pipeline(Normalizer(), NearestCentroid()),
    "Logistic regression, C = 100": make_pipeline(
        Normalizer(), LogisticRegression(C=100, max_iter=1000)
    ),
    "Logistic regression, standardised, C = 1": make_pipeline(
        StandardScaler(), LogisticRegression(max_iter=1000)
    ),
}


@dataclass(frozen=True)
class Episode:
    """The frames have the columns ``input`` and ``label``. A query's class may be a novel one.

    Attributes:
        others: Examples of other classes, to train on.
    """

    draw: int
    support: pd.DataFrame
    queries: pd.DataFrame
    others: pd.DataFrame | None = None


def photographs(scratch: Path) -> Iterator[Episode]:
    files = _unpacked("grocery.zip", scratch)
    is_test = files.stem.str.startswith("test_")
    for draw in DRAWS:
        new = np.random.default_rng(draw).choice(files.label.unique(), 20, replace=False)
        is_new = files.label.isin(new)
        others = files[~is_new & ~is_test].groupby("label").head(40)
        known, novel = files[is_new & is_test], files[~is_new & is_test]
        queries = pd.concat([_drawn(known, 20, draw), _drawn(novel, 3, draw)])
        yield Episode(draw, _drawn(files[is_new & ~is_test], SHOTS, draw), queries, others)


def texts(scratch: Path) -> Iterator[Episode]:
    tables = [pd.read_csv(DATA / f"clinc150/{name}.csv") for name in ("intents", "out_of_scope")]
    rows = pd.concat(tables).rename(columns={"text": "input", "intent": "label"})
    training, queries = (rows[rows.split == split] for split in ("train", "test"))
    for draw in DRAWS:
        yield Episode(draw, _drawn(training.dropna(), SHOTS, draw), queries)


def sounds(scratch: Path) -> Iterator[Episode]:
    files = _unpacked("digits.zip", scratch)
    speakers = files.stem.str.rpartition("_")[0]
    for draw in DRAWS:
        for speaker, queries in files.groupby(speakers):
            yield Episode(draw, _drawn(files[speakers != speaker], SHOTS, draw), queries)


def _unpacked(archive: str, folder: Path) -> pd.DataFrame:
    shutil.unpack_archive(DATA / archive, folder)
    files = sorted(folder.glob("*/*/*.*"))
    return pd.DataFrame({"input": f, "label": f.parent.name, "stem": f.stem} for f in files)


def _drawn(rows: pd.DataFrame, most: int, seed: int) -> pd.DataFrame:
    return rows.sample(frac=1, random_state=seed).groupby("label").head(most)


class Features:
    """What ``Predictor.from_backbone`` fits its head on. Each input is embedded once."""

    def __init__(self, backbone: str, *, middle: bool) -> None:
        self.model = ml.models.Pretrained(backbone, 1, tune=0, middle=middle).eval()
        self.known: dict[object, torch.Tensor] = {}

    @torch.no_grad()
    def __call__(self, inputs: pd.Series, predictor: ml.Predictor) -> np.ndarray:
        new = [each for each in inputs if each not in self.known]
        for start in range(0, len(new), 16):
            batch = predictor.input_format.read(part := new[start : start + 16])
            self.known.update(zip(part, self.model.features(batch), strict=True))
        return torch.stack([self.known[each] for each in inputs]).numpy()


def predictors(backbone: str, episode: Episode) -> Iterator[tuple[str, ml.Predictor]]:
    support = list(episode.support.input), list(episode.support.label)
    yield "`adapt BACKBONE`", ml.Predictor.from_backbone(backbone, support)
    if episode.others is None:
        return
    with TemporaryDirectory() as folder:
        table, run = Path(folder, "others.csv"), Path(folder, "run")
        episode.others[["input", "label"]].to_csv(table, header=["path", "label"], index=False)
        recipe = "experiment=photos", "trainer.compare=false", f"model.name={backbone}"
        metalearn("train", *recipe, f"data.root={table}", f"run_dir={run}")
        yield "`adapt RUN`", ml.Predictor.from_run(run, support)


def whitened(arrays: list[np.ndarray], others: np.ndarray, labels: pd.Series) -> list[np.ndarray]:
    """The simple way to learn from other classes: undo the covariance within a class."""
    residuals = others - pd.DataFrame(others).groupby(labels.to_numpy()).transform("mean")
    variances, axes = np.linalg.eigh(ledoit_wolf(residuals)[0])
    return [(x - others.mean(0)) @ axes / np.sqrt(variances) for x in arrays]


def answers(backbone: str, features: Features, episode: Episode) -> Iterator[pd.DataFrame]:
    """For each method, a row for each query. Baselines answer only those of known classes."""
    support, queries = episode.support, episode.queries
    queries = queries.assign(draw=episode.draw, known=queries.label.isin(support.label))
    for method, predictor in predictors(backbone, episode):
        found = predictor.predict(list(queries.input), novelty=True)
        yield queries.assign(
            method=method,
            is_ours=True,
            uses_others=method == "`adapt RUN`",
            answer=found.labels,
            confidence=np.asarray(found.probabilities).max(1),
            novelty=np.asarray(found.novelty),
            unknown=np.asarray(found.unknown),
        )
    known = queries[queries.known].assign(is_ours=False)
    forms = {"": [features(each.input, predictor) for each in (support, known)]}
    if (others := episode.others) is not None:
        forms[", whitened"] = whitened(forms[""], features(others.input, predictor), others.label)
    for form, (x, new) in forms.items():
        for method, baseline in BASELINES.items():
            answer = baseline.fit(x, support.label).predict(new)
            yield known.assign(method=method + form, uses_others=bool(form), answer=answer)


def summary(found: pd.DataFrame) -> Iterator[dict[str, str]]:
    known = found[found.known].assign(right=lambda rows: 100.0 * (rows.answer == rows.label))
    for method, own in known.groupby("method", sort=False):
        row = {
            "Method": str(method),
            "Accuracy, %": f"{own.right.mean():.1f}",
            "By draw": ", ".join(f"{mean:.1f}" for mean in own.groupby("draw").right.mean()),
        }
        if own.is_ours.all():
            rivals = known[~known.is_ours & (known.uses_others <= own.uses_others.all())]
            best = rivals[rivals.method == rivals.groupby("method").right.mean().idxmax()]
            gains = own.right - best.right.to_numpy()
            row["Minus the best baseline"] = _with_interval(gains, own.label)
            row["Calibration error"] = f"{_calibration_error(own):.3f}"
            row |= _novelty(found[found.method == method])
        yield row


def _calibration_error(rows: pd.DataFrame) -> float:
    """The mean gap between confidence and accuracy, in ten bins of confidence."""
    gaps = (rows.confidence - rows.right / 100).groupby(np.ceil(10 * rows.confidence)).sum()
    return gaps.abs().sum() / len(rows)


def _with_interval(values: pd.Series, classes: pd.Series) -> str:
    """Queries of one class are not independent, so the standard error is clustered by class."""
    sums = (values - values.mean()).groupby(classes).sum()
    error = sums.std() * len(sums) ** 0.5 / len(values)
    return f"{values.mean():+.1f} ± {student_t(len(sums) - 1) * error:.1f}"


def _novelty(rows: pd.DataFrame) -> dict[str, str]:
    if rows.known.all():
        return {}
    areas = [roc_auc_score(~own.known, own.novelty) for _, own in rows.groupby("draw")]
    return {
        "Novelty AUROC": f"{np.mean(areas):.2f}",
        "Novel inputs marked": f"{rows.unknown[~rows.known].astype(float).mean():.1%}",
        "False alarms, for a stated 5%": f"{rows.unknown[rows.known].astype(float).mean():.1%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=BACKBONES)
    kind = parser.parse_args().kind
    episodes = {"photographs": photographs, "texts": texts, "sounds": sounds}[kind]
    backbone, parts = BACKBONES[kind], list[pd.DataFrame]()
    features = Features(backbone, middle=kind != "photographs")
    with TemporaryDirectory() as scratch:
        for episode in episodes(Path(scratch)):
            parts += answers(backbone, features, episode)
    keep(kind, f"classifiers {kind}", list(summary(pd.concat(parts, ignore_index=True))))


if __name__ == "__main__":
    main()
