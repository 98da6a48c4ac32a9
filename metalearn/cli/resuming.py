"""The configuration with which a run resumes."""

import logging

from hydra.conf import HydraConf
from omegaconf import DictConfig

from metalearn.cli.composition import GROUPS, Config, stored_config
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
_KEPT = ("size", "crop", "stretch", "interpolation", "tokenizer", "views")


def resumed_config(folder: RunFolder, as_typed: DictConfig, job: HydraConf) -> Config:
    stored, typed = stored_config(folder), typed_keys(job)
    if any(key.startswith("suggested.") or (key in GROUPS and key != "execution") for key in typed):
        composed = checked_config(as_typed, job)
        composed.update(run_dir=str(folder.path), resume=True)
        # The defaults of these follow the run's length, which may have grown.
        for key in composed["pruning"].keys() & {"start", "end"}:
            if composed["pruning"][key] is None:
                composed["pruning"][key] = stored["pruning"].get(key)
        for key in _KEPT if composed["data"]["_target_"] == stored["data"]["_target_"] else ():
            if f"data.{key}" not in typed:
                composed["data"].pop(key, None)
                composed["data"] |= {k: v for k, v in stored["data"].items() if k == key}
        if stored["data"]["_target_"] == composed["data"]["_target_"] == "metalearn.tasks.Table":
            _keep_stored_defaults(composed, stored, typed)
        return composed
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


def _keep_stored_defaults(composed: Config, stored: Config, typed: list[str]) -> None:
    """The table recipe of format 1 had another algorithm, model, sampling and outer loop."""
    if "sampling" in stored["data"]:
        return
    for name in ("data", "model", "algorithm", "optimizer", "trainer"):
        own = {key.split(".")[1] for key in typed if key.startswith(f"{name}.")}
        if name in typed or "_target_" in own:  # only the new keys are not as they were
            own |= composed[name].keys() & stored[name].keys()
        composed[name] = stored[name] | {k: v for k, v in composed[name].items() if k in own}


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
