"""``metalearn train``, which is also ``python train.py``.

The job is imported only when it runs, so that ``--help`` and ``--cfg`` do not wait for torch.
"""

import argparse

from omegaconf import DictConfig

from metalearn.cli.composition import for_hydra, hydra_errors_explained, parse_override
from metalearn.cli.hydra_app import run_hydra


def train_command(options: argparse.Namespace) -> int:
    options.overrides = [for_hydra(text) for text in options.overrides]
    return _sweep(options) if options.multirun else _run_once(options)


def _run_once(options: argparse.Namespace) -> int:
    errors: list[Exception] = []

    def job(composed: DictConfig) -> None:
        from metalearn.cli.train_job import run_job

        try:
            run_job(composed)
        except Exception as error:  # a user's own use of OmegaConf must not be explained as ours
            errors.append(error)

    with hydra_errors_explained():
        run_hydra(options, job)
    if errors:
        raise errors[0]
    return 0


def _sweep(options: argparse.Namespace) -> int:
    from metalearn.cli.train_job import check_sweep, run_job

    with hydra_errors_explained():
        options.overrides = [_sweep_folder(text) for text in options.overrides]
        check_sweep(options.overrides, options.config_dir)
        run_hydra(options, run_job)
    return 0


def _sweep_folder(text: str) -> str:
    """One ``run_dir`` for a whole sweep becomes the folder of its numbered runs."""
    override = parse_override(text)
    is_shared = override.key_or_group == "run_dir" and not override.is_sweep_override()
    return f"hydra.sweep.dir={text.partition('=')[2]}" if is_shared and "${" not in text else text
