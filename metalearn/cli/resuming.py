"""A stored run's configuration, and the one with which it resumes."""

import logging
from collections.abc import Sequence

from hydra.conf import HydraConf
from omegaconf import DictConfig, OmegaConf

from metalearn.cli.composition import GROUPS, Config, for_hydra, parse_override, resolved
from metalearn.cli.validation import check_config, checked_config, typed_keys
from metalearn.core.errors import InputError
from metalearn.core.trees import dotted
from metalearn.storage.checkpoints import describe_changes
from metalearn.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_FIXED: tuple[str, ...] = ("seed", "data.", "model.", "algorithm.", "pruning.", "balancing.")
_FIXED += ("optimizer._target_", "trainer.meta_batch")
_FREE = ("data.root", "data.download", "data.workers", "data.memory", "algorithm.lr")
#: Keys of data that follow from the backbone, or that recipes have gained since format 1.
_KEPT: tuple[str, ...] = ("size", "crop", "stretch", "interpolation", "tokenizer", "views")
_KEPT += ("within_alphabet", "train_group_size")


def stored_config(folder: RunFolder, overrides: Sequence[str] = ()) -> Config:
    """A run's own configuration, with ``KEY=VALUE`` overrides applied."""
    if (folder.path / "description.json").exists():
        raise InputError(
            f"{folder.path} was made by Trainer in Python, so a command cannot build its tasks. "
            "Run that script again, or use ml.evaluate(ml.load(run), tasks)."
        )
    config = OmegaConf.create(folder.read_config())
    for override in map(parse_override, map(for_hydra, overrides)):
        key = "execution.name" if override.key_or_group == "execution" else override.key_or_group
        if key in GROUPS or override.is_sweep_override() or override.is_delete():
            raise InputError(
                f"A stored run takes only single values, such as data.shots=5, and not {key}."
            )
        OmegaConf.update(config, key, override.value())
    return resolved(config)


def resumed_config(folder: RunFolder, as_typed: DictConfig, job: HydraConf) -> Config:
    """The stored configuration, with what the command changes."""
    stored, typed = stored_config(folder), typed_keys(job)
    if any(key.startswith("suggested.") or (key in GROUPS and key != "execution") for key in typed):
        config = _with_stored_defaults(checked_config(as_typed, job), stored, typed)
    else:
        config = stored_config(folder, job.overrides.task)
    config |= {"run_dir": str(folder.path), "resume": True}
    for key in config["scheduler"].keys() & {"T_max", "total_steps", "total_iters"}:
        if (
            config["scheduler"][key] == stored["trainer"]["steps"]
            and f"scheduler.{key}" not in typed
        ):
            config["scheduler"][key] = config["trainer"]["steps"]
    check_config(config)
    return config


def _with_stored_defaults(composed: Config, stored: Config, typed: list[str]) -> Config:
    """Where today's recipe has other defaults than the run started with, the run's own count."""
    # The defaults of these follow the run's length, which may have grown.
    for key in composed["pruning"].keys() & {"start", "end"}:
        if composed["pruning"][key] is None:
            composed["pruning"][key] = stored["pruning"].get(key)
    if composed["data"]["_target_"] != stored["data"]["_target_"]:
        return composed
    if _predates_its_recipe(composed["data"], stored["data"]):
        for name in ("data", "model", "algorithm", "optimizer", "scheduler", "trainer"):
            own = {key.split(".")[1] for key in typed if key.startswith(f"{name}.")}
            if name in typed:  # another choice than the run's is then refused
                own.add("_target_")
            composed[name] = stored[name] | {k: v for k, v in composed[name].items() if k in own}
        if not {"execution", "execution.name"} & set(typed):
            composed["execution"]["name"] = stored["execution"]["name"]
    for key in _KEPT:
        if f"data.{key}" not in typed:
            composed["data"].pop(key, None)
            composed["data"] |= {k: v for k, v in stored["data"].items() if k == key}
    return composed


def _predates_its_recipe(composed: Config, stored: Config) -> bool:
    """``table`` and ``omniglot_quick`` have changed since format 1. Each sets a new key of data."""
    if stored["_target_"] == "metalearn.tasks.Table":
        return "sampling" not in stored
    return composed.get("train_group_size", 1) > 1 and "train_group_size" not in stored


def require_same_run(folder: RunFolder, config: Config) -> None:
    """Refuse the changes that would make it another run, and report the others."""
    then, now = dotted(stored_config(folder)), dotted(config)
    changed = [
        k for k in then | now if then.get(k) != now.get(k) and k not in ("resume", "run_dir")
    ]

    def described(keys: list[str]) -> str:
        return describe_changes(
            {key: then.get(key) for key in keys}, {key: now.get(key) for key in keys}
        )

    if refused := [key for key in changed if key.startswith(_FIXED) and key not in _FREE]:
        raise InputError(
            f"{folder.path} cannot resume with other settings: {described(refused[:6])}. Repeat "
            f"the run's own, or start a new run from its weights with init_from={folder.path}."
        )
    if changed:
        log.warning("Changed for the rest of the run: %s.", described(changed))
