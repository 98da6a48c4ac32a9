"""Run some of the programs in ``examples/``, and keep the scores that they return.

The folder ``METALEARN_DATA`` needs ``omniglot/``, ``clinc150/intents.csv``, and ``fashion-mnist/``
with that data set's four .gz files.
"""

import argparse
from importlib import import_module

import numpy as np

from benchmarks.figures import DATA, keep

_FASHION = ["--data", str(DATA / "fashion-mnist")]
#: For each example: the arguments that name its data, and the other arguments of each run.
EXAMPLES = {
    "attribution": (_FASHION, ["--seed 0", "--seed 1", "--seed 0 --rule adamw"]),
    "continual": (["--data", str(DATA / "omniglot")], ["--seed 0"]),
    "distillation": (_FASHION, ["--seed 0"]),
    "hyper_cleaning": (_FASHION, ["--val 5000", "--val 250"]),
    "lora": ([str(DATA / "clinc150/intents.csv")], ["--seed 0"]),
    "neural_field": (_FASHION, ["--seed 0"]),
    "recall": ([], ["--seed 0", "--seed 1", "--seed 2"]),
}


def measure(name: str) -> list[dict[str, str]]:
    """A row for each score, and a column for each run. A score may be several numbers."""
    data, runs = EXAMPLES[name]
    rows: dict[str, dict[str, str]] = {}
    for run in runs:
        for title, score in import_module(f"examples.{name}").main([*data, *run.split()]).items():
            numbers = np.ravel(list(score.values()) if isinstance(score, dict) else score)
            row = rows.setdefault(title, {f"`examples.{name}`": title})
            row[f"`{run}`"] = ", ".join(f"{number:#.3g}" for number in numbers)
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=EXAMPLES)
    for name in parser.parse_args().names:
        keep(f"example_{name}", f"examples {name}", measure(name))


if __name__ == "__main__":
    main()
