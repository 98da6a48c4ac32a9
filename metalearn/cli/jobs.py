"""The jobs of ``metalearn train``, alone, in a sweep or under ``torchrun``; and ``check``."""

import argparse
import logging
import math
import os
import shlex
import sys
import time
import uuid
from pathlib import Path

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Transformer
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from metalearn.cli.building import build_algorithm, build_trainer, tasks_of_new_run
from metalearn.cli.composition import (
    folder_override,
    for_hydra,
    hydra_errors_explained,
    parse_override,
    typed_for_job,
)
from metalearn.cli.process import messages_to_stderr, search_current_folder
from metalearn.cli.resuming import own_code_in, require_same_run, resumed_config
from metalearn.cli.validation import checked_config, compose_checked
from metalearn.core.devices import device_named
from metalearn.core.errors import InputError, NotFiniteError, Stopped, require_flag
from metalearn.core.trees import dotted
from metalearn.evaluation.gradient_check.checking import check
from metalearn.execution.ranks import from_every_rank, joined, on_first_rank
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.specs import Stored

log = logging.getLogger(__name__)


def check_command(options: argparse.Namespace) -> int:
    config = compose_checked([for_hydra(text) for text in options.overrides], options.config_dir)
    algorithm = build_algorithm(config, tasks := tasks_of_new_run(config))
    asked, tasks = config["execution"]["name"], algorithm.bind_tasks(tasks)
    examples = [tasks.task("train", number, seed=config["seed"]) for number in range(2)]
    executions = [name for name in ("batched", "compiled") if asked in ("auto", name)]
    print(report := check(algorithm, examples, executions=executions))
    return 0 if report.ok else 1


def check_sweep(overrides: list[str], config_dir: str | None) -> None:
    """Try each swept value once, so that a typo does not wait for its job's turn."""
    search_current_folder()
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
        build_trainer(config | {"resume": False})


def run_job(composed: DictConfig) -> float:
    """Return the score for a sweeper. A launcher may call this in a process of its own."""
    job, name = HydraConfig.get(), OmegaConf.select(composed, "trainer.device", default="auto")
    with messages_to_stderr(), joined(on_cuda=device_named(name, "trainer.device").type == "cuda"):
        try:
            folder = _train(composed, job)
        except NotFiniteError as error:
            if "direction" not in job.sweeper:
                raise
            log.warning("This trial gets the worst score. %s", error)
            return _sweep_score(job, None)
        return on_first_rank(lambda: _sweep_score(job, folder.read_json("results.json")))


def _train(composed: DictConfig, job: HydraConf) -> RunFolder:
    is_swept = job.mode == RunMode.MULTIRUN
    with hydra_errors_explained():
        run_dir, resume = composed.run_dir, composed.resume
        for flag in ("resume", "trust_code"):
            require_flag(flag, composed[flag])
    if not is_swept and (restarted := _restarted_run()):
        run_dir, resume = restarted, True
    if run_dir is None:
        if resume and not is_swept:
            raise InputError("resume=true needs the run to resume. Add run_dir=FOLDER.")
        # The random end keeps apart runs that start in the same second.
        name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"
        fresh = Path("runs", job.runtime.choices.get("experiment") or "run", name)
        run_dir = on_first_rank(lambda: job.runtime.output_dir if is_swept else str(fresh))
    folder = RunFolder(str(run_dir))
    on_first_rank(lambda: folder.require_usable(resume=resume))
    # A run that was killed before its first checkpoint starts again with its own configuration.
    if has_config := on_first_rank(lambda: folder.can_resume() or folder.config.exists()):
        config = on_first_rank(lambda: resumed_config(folder, composed))
    if not has_config or own_code_in(config):  # by now it is trusted, so every rank may import it
        search_current_folder()
    if not has_config:
        config = checked_config(composed) | {"run_dir": run_dir, "resume": resume}
    asked, trainer = dotted(config), build_trainer(config)
    if has_config:
        on_first_rank(lambda: require_same_run(folder, asked, config))
    typed = " ".join(f"{key}={value}" for key, value in typed_for_job().items())
    log.info("Run folder: %s%s", folder.path, f" ({typed})" * is_swept)
    if (note := _restart_note()) and os.environ.get("LOCAL_RANK") == "0":
        note.write_text(str(folder.path), encoding="utf-8")
    try:
        trainer.fit(resume=resume)
    except Stopped as stop:
        trust = ["trust_code=true"] if own_code_in(config) else []
        words = [*_train_command(), folder_override(folder.path), "resume=true", *trust]
        log.info("%s Resume with:\n  %s", stop, shlex.join(words))
        raise
    return folder


def _train_command() -> list[str]:
    """The command as this job was started."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        is_script = Path(sys.argv[0]).name == "train.py"
        return ["python", sys.argv[0]] if is_script else ["metalearn", "train"]
    words = ["torchrun", f"--nproc-per-node={os.environ['LOCAL_WORLD_SIZE']}"]
    if (nodes := os.environ["GROUP_WORLD_SIZE"]) != "1":
        words += f"--nnodes={nodes}", "--rdzv-backend=c10d", "--rdzv-endpoint=HOST:PORT"
    return [*words, "-m", "metalearn", "train"]


def _restarted_run() -> str | None:
    """The folder that this job used, before ``torchrun`` restarted its workers."""
    note = _restart_note()
    found = from_every_rank(note.read_text(encoding="utf-8") if note and note.exists() else None)
    return next(filter(None, found), None)


def _restart_note() -> Path | None:
    # torchrun has a new folder for each job, with ATTEMPT/RANK/error.json in it.
    above = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
    return above[2] / "metalearn_run.txt" if len(above) > 3 and above[2].is_dir() else None


def _sweep_score(job: HydraConf, results: Stored | None) -> float:
    """The best validation score, with the sign that suits the sweeper's direction.

    A run that diverged, which has no ``results``, gets the worst.
    """
    maximises = "max" in str(job.sweeper.get("direction"))
    ((name, value),) = results["val"].items() if results else [("loss", None)]
    if results is None or value is None:
        return -math.inf if maximises else math.inf
    if name == "accuracy" and results["monitor_mode"] == "max":
        return value if maximises else 1 - value
    return value if maximises == (results["monitor_mode"] == "max") else -value
