"""``metalearn train``, which is also ``python train.py``."""

import argparse
import logging
import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Transformer
from hydra.types import RunMode
from omegaconf import DictConfig

from metalearn.cli.building import build_trainer
from metalearn.cli.composition import (
    CONFIGS,
    for_hydra,
    hydra_errors_explained,
    parse_override,
)
from metalearn.cli.resuming import require_same_run, resumed_config
from metalearn.cli.validation import checked, compose_checked
from metalearn.core.errors import InputError
from metalearn.training.run_folder import RunFolder

log = logging.getLogger(__name__)


def train_command(arguments: list[str]) -> int:
    overrides = [text for text in arguments if "=" in text and not text.startswith("-")]
    flags = [text for text in arguments if text not in overrides]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    options, _ = parser.parse_known_args(flags)
    overrides = [for_hydra(text) for text in overrides]
    errors: list[Exception] = []

    def keeping_errors(composed: DictConfig) -> None:
        try:
            _run_job(composed)
        except Exception as error:  # Hydra would put a line of its own before ours
            errors.append(error)

    # Hydra reads the process's arguments, and prints tracebacks unless it is told to raise.
    with hydra_errors_explained(), patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
        if options.multirun:
            overrides = [_sweep_folder(text) for text in overrides]
            _check_sweep(overrides, options.config_dir)
        with patch.object(sys, "argv", ["metalearn train", *overrides, *flags]):
            job = _run_job if options.multirun else keeping_errors
            hydra.main(str(CONFIGS), "config", version_base="1.3")(job)()
    if errors:
        raise errors[0]
    return 0


def _sweep_folder(text: str) -> str:
    """One ``run_dir`` for a whole sweep becomes the folder of its numbered runs."""
    override = parse_override(text)
    is_shared = override.key_or_group == "run_dir" and not override.is_sweep_override()
    return f"hydra.sweep.dir={text.partition('=')[2]}" if is_shared and "${" not in text else text


def _check_sweep(overrides: list[str], config_dir: str | None) -> None:
    """Try each swept value once, so that a typo does not wait for its job's turn."""
    values = []
    for text, override in zip(overrides, map(parse_override, overrides), strict=True):
        if not override.is_sweep_override():
            values.append([text])
        elif override.is_discrete_sweep():
            swept = override.sweep_iterator(Transformer.encode)
            values.append([f"{override.get_key_element()}={value}" for value in swept])
    for place in range(max(map(len, values), default=1)):
        job = [options[min(place, len(options) - 1)] for options in values]
        build_trainer(compose_checked(job, config_dir))


def _run_job(composed: DictConfig) -> None:
    job = HydraConfig.get()
    is_swept = job.mode == RunMode.MULTIRUN
    config = checked(composed, job)
    if config["run_dir"] is None:
        if config["resume"] and not is_swept:
            raise InputError("resume=true needs the run to go on with. Add run_dir=FOLDER.")
        name = job.runtime.choices.get("experiment") or "run"
        config["run_dir"] = job.runtime.output_dir if is_swept else _fresh_folder(name)
    folder = RunFolder(str(config["run_dir"]))
    folder.require_usable(resume=config["resume"])
    is_resumed = folder.last.exists()
    if is_resumed:
        config = resumed_config(folder, config, job)
    trainer = build_trainer(config, is_resumed=is_resumed)
    if is_resumed:
        require_same_run(folder, config)
    typed = " ".join(text.lstrip("+") for text in job.overrides.task)
    log.info("Run folder: %s%s", folder.path, f" ({typed})" * is_swept)
    trainer.fit(resume=config["resume"])


def _fresh_folder(experiment: str) -> str:
    stem = Path("runs", experiment, time.strftime("%Y-%m-%d_%H-%M-%S"))
    # The process id keeps apart runs that start in the same second.
    return f"{stem}_{os.getpid()}"
