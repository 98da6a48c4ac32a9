"""Refusing a misspelt key or an impossible value, wherever it was written."""

import inspect
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.conf import HydraConf
from omegaconf import DictConfig

from metalearn.cli.composition import (
    CONFIGS,
    GROUPS,
    HEADER_MISSING,
    Config,
    hydra_errors_explained,
    parse_override,
    resolved,
)
from metalearn.cli.recipes import (
    built_in_values,
    chosen_files,
    drop_leftovers,
    root_config,
    warn_of_unread_suggestions,
)
from metalearn.core.errors import (
    InputError,
    require_choice,
    require_count,
    require_flag,
    suggestion,
)
from metalearn.core.trees import dotted
from metalearn.execution.backends import BACKENDS
from metalearn.learner.normalization import NORMS
from metalearn.storage.targets import blaming, is_built_in, locate, parameters_of, takes_any_name
from metalearn.training.settings import check_settings

DTYPES = ("float32", "float64", "bfloat16")
_TARGETED = ("data", "model", "algorithm", "optimizer", "scheduler", "balancing")
#: Keys that the command reads itself, whatever the section's target takes.
_OWN_KEYS = {
    "data": ("split_seed", "eval_seed"),
    "model": ("norm", "head_name"),
    "algorithm": ("loss", "objective"),
    "balancing": ("shared",),
}
_PROTOCOL = ("ways", "shots", "queries")


def compose_checked(overrides: list[str], config_dir: str | None) -> Config:
    """The configuration that ``train`` would run with these arguments."""
    search = [f"hydra.searchpath=['file://{Path(config_dir).absolute()}']"] if config_dir else []
    with hydra_errors_explained(), hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        composed = hydra.compose("config", overrides + search, return_hydra_config=True)
        return checked_config(composed, composed.hydra)


def checked_config(composed: DictConfig, job: HydraConf) -> Config:
    config = resolved(composed)
    # The groups' keys now hold these values, and a stored run must not seem to read them.
    suggested, known = config.pop("suggested", {}), root_config()["suggested"]
    for key in dotted({"suggested": suggested}):
        if key.removeprefix("suggested.") not in known:
            _refuse(key, [f"suggested.{name}" for name in known], known)
    files, typed = chosen_files(job), typed_keys(job)
    for name in _TARGETED:
        if not isinstance(section := config.get(name), dict):
            continue
        is_replaced = drop_leftovers(
            name, section, files, typed, partial(_valid_keys, name, section)
        )
        # The MLP's default would be wrong for a user's model that has batch norm.
        is_own_model = is_replaced and name == "model" and not is_built_in(section)
        if is_own_model and section.get("norm") == "none" and "model.norm" not in typed:
            section["norm"] = suggested["batch_norm"]
    check_config(config)
    warn_of_unread_suggestions(composed, config, files, typed)
    return config


def typed_keys(job: HydraConf) -> list[str]:
    return [parse_override(text).key_or_group for text in job.overrides.task]


def check_config(config: Config) -> None:
    root = root_config()
    sections = (*_TARGETED, "execution", "pruning", "trainer")
    for name in sections:
        if not isinstance(config.get(name), dict):
            raise InputError(
                f"{name} must be a section of keys, not {config.get(name)!r}. Set {name}.KEY, or "
                f"in a recipe's defaults write 'override /{name}: NAME'."
            )
    valid = {name: _valid_keys(name, config[name]) for name in _TARGETED}
    valid |= {
        "trainer": list(root["trainer"]),
        "execution": list(built_in_values("execution", "auto")),
    }
    valid["pruning"] = list(built_in_values("pruning", "magnitude"))
    top_level = [key for key in root if key not in ("defaults", "hydra", "suggested")] + list(
        sections
    )
    everything = [*top_level, *GROUPS, *(f"{name}.{k}" for name in valid for k in valid[name])]
    for key, value in config.items():
        if key == "experiment" and isinstance(value, dict):
            raise InputError(HEADER_MISSING)
        if key not in top_level:
            _refuse(next(iter(dotted({key: value})), key), everything)
        for inner in value if key in valid and not _takes_anything(key, value) else ():
            if inner not in valid[key]:
                _refuse(f"{key}.{inner}", everything, valid[key])
    _check_values(config)


def _refuse(key: str, everything: list[str], siblings: Collection[str] = ()) -> None:
    section, _, leaf = key.rpartition(".")
    hint = suggestion(leaf, siblings) if section else ""
    elsewhere = [name for name in everything if name.rpartition(".")[2] == leaf]
    if hint.startswith("Did you mean"):
        hint = hint.replace("'", f"'{section}.", 1)
    elif elsewhere:
        nearest = max(elsewhere, key=lambda name: SequenceMatcher(a=key, b=name).ratio())
        hint = f"Did you mean {nearest!r}?"
    elif not siblings:
        hint = suggestion(key, set(everything))
    raise InputError(f"There is no key {key!r}. {hint}")


def _takes_anything(name: str, section: Mapping[str, Any]) -> bool:
    if name not in ("data", "model") or is_built_in(section):
        return False
    return takes_any_name(locate(f"{name}._target_", section["_target_"]))


def _valid_keys(name: str, section: Mapping[str, Any]) -> list[str]:
    if name in ("scheduler", "balancing") and section.get("_target_") is None:
        for key in section.keys() - {"_target_"}:
            raise InputError(f"{name}.{key} is set, but no {name} is chosen. Add {name}=NAME.")
        return ["_target_"]
    target = locate(f"{name}._target_", section.get("_target_"))
    keys = list(parameters_of(target))
    is_task_function = name == "data" and not inspect.isclass(target)
    if is_task_function or name in ("algorithm", "optimizer", "scheduler", "balancing"):
        keys = keys[1:]  # the generator, the model, the parameters, the optimizer or a count
    if is_task_function:
        keys += [f"train_{key}" for key in _PROTOCOL if key in keys]
    if name == "algorithm":
        keys = [key for key in keys if key != "norm"]
    return list(dict.fromkeys(["_target_", *keys, *_OWN_KEYS.get(name, ())]))


def _check_values(config: Config) -> None:
    require_count("seed", config["seed"], minimum=0)
    if config["pruning"]["sparsity"] is None and len(config["pruning"]) > 1:
        raise InputError("pruning has settings but no sparsity. Add pruning=magnitude.")
    require_flag("resume", config["resume"])
    for key in _OWN_KEYS["data"]:
        require_count(f"data.{key}", config["data"][key], minimum=0)
    require_choice("model.norm", config["model"].get("norm", "transductive"), NORMS)
    require_choice("execution.name", config["execution"]["name"], ("auto", *BACKENDS))
    require_choice("trainer.dtype", config["trainer"]["dtype"], DTYPES)
    for name in ("trainer", "execution"):
        with blaming(name, config[name]):
            check_settings(config[name])
