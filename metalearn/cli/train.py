"""``metalearn train``, which is also ``python train.py``.

The job is imported only when it runs, so that ``--help`` and ``--cfg`` do not wait for torch.
"""

from argparse import Namespace

from metalearn.cli.composition import compose, for_hydra, hydra_app, parse_override


def train_command(options: Namespace) -> None:
    overrides = options.overrides = list(map(for_hydra, options.overrides))
    if options.help or options.cfg:
        with hydra_app(options.config_dir) as app:
            if options.help:
                app.app_help("config", options.parser, options)
            else:
                app.show_cfg("config", overrides, options.cfg, None, options.resolve)
        return
    from metalearn.cli.jobs import check_sweep, run_job

    if options.multirun:
        overrides = list(map(_sweep_folder, overrides))
        check_sweep(overrides, options.config_dir)
        with hydra_app(options.config_dir) as app:
            app.multirun("config", run_job, [*overrides, "hydra.mode=MULTIRUN"])
    else:
        run_job(compose(overrides, options.config_dir))


def _sweep_folder(text: str) -> str:
    """One ``run_dir`` for a whole sweep becomes the folder of its numbered runs."""
    override = parse_override(text)
    is_shared = override.key_or_group == "run_dir" and not override.is_sweep_override()
    return f"hydra.sweep.dir={text.partition('=')[2]}" if is_shared and "${" not in text else text
