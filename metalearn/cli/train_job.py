"""One job of ``metalearn train``: its folder, its configuration and its trainer."""

import itertools
import logging
import os
import sys
import time
from functools import partial
from pathlib import Path

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Transformer
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from metalearn.cli.building import build_trainer
from metalearn.cli.composition import (
    hydra_errors_explained,
    parse_override,
)
from metalearn.cli.launching import note_for_restart, restarted_run, sweep_score
from metalearn.cli.logging_setup import messages_to_stderr
from metalearn.cli.resuming import require_same_run, resumed_config
from metalearn.cli.validation import checked_config, compose_checked
from metalearn.core.devices import device_named
from metalearn.core.errors import InputError, NotFiniteError, Stopped, require_flag
from metalearn.execution.ranks import joined, on_first_rank
from metalearn.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def check_sweep(overrides: list[str], config_dir: str | None) -> None:
    """Try each swept value once, so that a typo does not wait for its job's turn."""
    values, is_submitted = [], any("launcher=submitit" in text for text in overrides)
    for text, override in zip(overrides, map(parse_override, overrides), strict=True):
        if not override.is_sweep_override():
            values.append([text])
        elif override.is_discrete_sweep():
            swept = override.sweep_iterator(Transformer.encode)
            values.append([f"{override.get_key_element()}={value}" for value in swept])
    for place in range(max(map(len, values), default=1)):
        job = [options[min(place, len(options) - 1)] for options in values]
        config = compose_checked(job, config_dir)
        if is_submitted:  # the jobs run elsewhere, and a login node may have no GPU
            config["trainer"]["device"] = "cpu"
        build_trainer(config)


def run_job(composed: DictConfig) -> float:
    """Return the score for a sweeper. A launcher may call this in a process of its own."""
    job = HydraConfig.get()
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    device = device_named(
        OmegaConf.select(composed, "trainer.device", default="auto"), "trainer.device"
    )
    with messages_to_stderr(), joined(on_cuda=device.type == "cuda"):
        try:
            folder = _train(composed, job)
        except NotFiniteError as error:
            if "direction" not in job.sweeper:
                raise
            log.warning("This trial gets the worst score. %s", error)
            return sweep_score(job, None)
        return on_first_rank(lambda: sweep_score(job, folder))


def _train(composed: DictConfig, job: HydraConf) -> RunFolder:
    is_swept = job.mode == RunMode.MULTIRUN
    with hydra_errors_explained():
        run_dir, resume = composed.run_dir, composed.resume
    require_flag("resume", resume)
    if not is_swept and (restarted := restarted_run()):
        run_dir, resume = restarted, True
    if run_dir is None:
        if resume and not is_swept:
            raise InputError("resume=true needs the run to resume. Add run_dir=FOLDER.")
        name = job.runtime.choices.get("experiment") or "run"
        own = job.runtime.output_dir if is_swept else _fresh_folder(name)
        run_dir = on_first_rank(lambda: own)
    folder = RunFolder(str(run_dir))
    on_first_rank(lambda: folder.require_usable(resume=resume))
    is_resumed = on_first_rank(folder.can_resume)
    # A run that was killed before its first checkpoint starts again with its own configuration.
    if has_config := on_first_rank(lambda: is_resumed or folder.config.exists()):
        config = on_first_rank(partial(resumed_config, folder, composed, job))
    else:
        config = checked_config(composed, job) | {"run_dir": run_dir, "resume": resume}
    trainer = build_trainer(config, is_resumed=is_resumed, is_stored=has_config)
    if has_config:
        on_first_rank(lambda: require_same_run(folder, config))
    typed = " ".join(text.lstrip("+") for text in job.overrides.task)
    log.info("Run folder: %s%s", folder.path, f" ({typed})" * is_swept)
    note_for_restart(folder)
    try:
        trainer.fit(resume=resume)
    except Stopped as stop:
        stop.folder = folder.path  # not that of a rival inside it
        raise
    return folder


def _fresh_folder(experiment: str) -> str:
    stem = Path("runs", experiment, time.strftime("%Y-%m-%d_%H-%M-%S"))
    # The process id, and then a number, keep apart runs that start in the same second.
    names = (f"{stem}_{os.getpid()}{f'_{n}' * (n > 1)}" for n in itertools.count(1))
    return next(name for name in names if not Path(name).exists())
