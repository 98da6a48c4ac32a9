"""What the scripts share that each measure one table of the results page."""

import json
import os
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.reproduce import RECORDS, processor
from metalearn import cli

DATA = Path(os.environ.get("METALEARN_DATA", "data"))


def metalearn(*words: object) -> None:
    """Run a command in this process, and stop if it fails."""
    if status := cli.main(list(map(str, words))):
        raise SystemExit(status)


def keep(name: str, command: str, rows: Sequence[Mapping[str, str]]) -> None:
    """Print the rows, and store them for the place ``<!-- name -->`` on the results page."""
    record = {
        "command": f"python -m benchmarks.{command}",
        "processor": processor(),
        "threads": torch.get_num_threads(),
        "torch": version("torch"),
        "rows": rows,
    }
    print(*rows, sep="\n")
    text = json.dumps(record, indent=1, ensure_ascii=False)
    (RECORDS / "figures" / f"{name}.json").write_text(text + "\n", "utf-8")
