"""Hydra's flags, and running a job with them.

``hydra.main`` reads ``sys.argv``, exits on an error, and does not start on Python 3.14. So the
command parses the same flags itself, and calls Hydra's application object, which is private.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.main import _get_rerun_conf
from hydra.types import RunMode
from omegaconf import DictConfig

from metalearn.cli.composition import CONFIGS
from metalearn.core.errors import InputError

_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def train_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="metalearn train", add_help=False)
    add, one_of = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("overrides", metavar="KEY=VALUE", nargs="*", help="set a key, or choose from a group")
    add("--help", "-h", action="store_true", help="list the groups and keys")
    add("--hydra-help", action="store_true", help="list these flags")
    add("--version", action="version", version=f"Hydra {hydra.__version__}")
    one_of("--run", "-r", action="store_true", help="run one job, which is the default")
    one_of("--multirun", "-m", action="store_true", help="run a job for each swept value")
    one_of("--cfg", "-c", choices=("job", "hydra", "all"), help="print the configuration")
    one_of("--info", "-i", nargs="?", const="all", choices=_INFO, help="print Hydra's state")
    one_of("--shell-completion", "-sc", action="store_true", help="with install=bash, for example")
    add("--resolve", action="store_true", help="with --cfg or --help, resolve interpolations")
    add("--package", "-p", help="with --cfg, print only this section")
    add("--config-dir", "-cd", help="a folder with your own recipes")
    add("--config-path", "-cp", default=str(CONFIGS), help="a folder in place of the built-in one")
    add("--config-name", "-cn", default="config", help="the top file in that folder")
    add("--experimental-rerun", metavar="PICKLE", help="repeat a job that Hydra pickled")
    return parser


def run_hydra(options: argparse.Namespace, job: Callable[[DictConfig], Any]) -> None:
    """Do what the flags ask for. Errors are raised as they are."""
    if options.resolve and not (options.cfg or options.help):
        raise InputError("--resolve needs --cfg or --help. Add --cfg job.")
    hydra.version.setbase("1.3")
    if options.experimental_rerun:
        job(_get_rerun_conf(options.experimental_rerun, options.overrides))
        return
    app, name, overrides = _application(options), options.config_name, options.overrides
    try:
        if options.help:
            app.app_help(name, train_parser(), options)
        elif options.hydra_help:
            app.hydra_help(name, train_parser(), options)
        elif options.cfg:
            app.show_cfg(name, overrides, options.cfg, options.package, options.resolve)
        elif options.info:
            app.show_info(options.info, name, overrides)
        elif options.shell_completion:
            app.shell_completion(name, overrides)
        elif options.multirun or app.get_mode(name, overrides) == RunMode.MULTIRUN:
            app.multirun(name, job, [*overrides, "hydra.mode=MULTIRUN"])
        else:
            app.run(name, job, [*overrides, "hydra.mode=RUN"])
    finally:
        GlobalHydra.instance().clear()


def _application(options: argparse.Namespace) -> Hydra:
    path = options.config_path
    search = create_config_search_path(path if "://" in path else str(Path(__file__).parent / path))
    if options.config_dir is not None:
        if not (folder := Path(options.config_dir).absolute()).is_dir():
            raise InputError(
                f"--config-dir {folder} is not a folder. Name the one with your recipes."
            )
        search.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
    return Hydra.create_main_hydra2("train", search)
