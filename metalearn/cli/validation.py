"""Refusing a misspelt key or an impossible value, wherever it was written."""

import inspect
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher

from omegaconf import DictConfig

from metalearn.cli.composition import GROUPS, HEADER_MISSING, compose, plain, typed_for_job
from metalearn.cli.recipes import (
    built_in_values,
    chosen_files,
    composed_from,
    followers_of,
    inherited_keys,
    root_config,
    warn_of_unread,
)
from metalearn.core.errors import (
    InputError,
    quoted,
    require_choice,
    require_count,
    require_flag,
    suggestion,
)
from metalearn.core.trees import dotted
from metalearn.execution.costs import EXECUTIONS
from metalearn.learner.normalization import NORMS
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.specs import Stored, blaming, is_built_in, parameters_of, target_in, without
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


def compose_checked(overrides: list[str], config_dir: str | None) -> Stored:
    """The configuration that ``train`` would run with these arguments."""
    return checked_config(compose(overrides, config_dir))


def checked_config(composed: DictConfig) -> Stored:
    """The configuration of a new run."""
    config, raw = plain(composed, resolve=True, is_whole=True), dotted(plain(composed))
    # The groups' keys now hold the suggested values, and a run must not vouch for its own code.
    suggested, _ = config.pop("suggested"), config.pop("trust_code")
    known = root_config()["suggested"]
    for key in dotted(suggested).keys() - known.keys():
        _refuse(f"suggested.{key}", [f"suggested.{name}" for name in known], known)
    files, typed = chosen_files(), typed_for_job()
    own = [*(record := composed_from(files))["recipe"], *typed]
    for name in (name for name in _TARGETED if isinstance(config.get(name), dict)):
        inherited = inherited_keys(name, config[name].get("_target_"), files)
        unfit = inherited.difference(_valid_keys(name, config[name]))
        config[name] = without(config[name], *(k for k in unfit if f"{name}.{k}" not in typed))
    check_config(config)
    # The MLP's default would be wrong for a user's model that has batch norm.
    model = config["model"]
    if not is_built_in(model) and model.get("norm") == "none" and "model.norm" not in own:
        model["norm"], raw["model.norm"] = suggested["batch_norm"], "${suggested.batch_norm}"
    _overrule_suggestions(config, own)
    for key in dict.fromkeys(key for key in own if key.startswith("suggested.")):
        if dotted(config).keys().isdisjoint(followers_of(key, raw)):
            warn_of_unread(key)
    return config | {"composed_from": record}


def _overrule_suggestions(config: Stored, own: Collection[str]) -> None:
    """Drop what a built-in recipe suggests where it does not suit the user's ``own`` keys."""
    algorithm, model = config["algorithm"], config["model"]
    # Rates that were learnt for some number of steps often diverge over more.
    if algorithm.get("learn_rates") and not any(key.endswith(".eval_steps") for key in own):
        algorithm["eval_steps"] = None
    has_one_loss = algorithm["_target_"] in ("metalearn.IMAML", "metalearn.Reptile")
    if has_one_loss and not any(key.startswith("balancing") for key in own):
        config["balancing"] = {"_target_": None}
    # The weights of init_from fit only a model with the same connections.
    if config["init_from"] is not None and model.get("skip") and "model.skip" not in own:
        earlier = RunFolder(str(config["init_from"])).read_settings().get("model", {})
        model["skip"] = earlier.get("skip", not earlier)


def check_config(config: Stored) -> None:
    root = root_config()
    sections = (*_TARGETED, "execution", "pruning", "trainer")
    for name in sections:
        if not isinstance(config.get(name), dict):
            raise InputError(
                f"{name} must be a section of keys, not {quoted(config.get(name))}. Set "
                f"{name}.KEY, or in a recipe's defaults write 'override /{name}: NAME'."
            )
    valid = {name: _valid_keys(name, config[name]) for name in _TARGETED}
    valid["trainer"] = list(root["trainer"])
    for name, fullest in (("execution", "auto"), ("pruning", "magnitude")):
        valid[name] = list(built_in_values(name, fullest))
    top_level = [*root.keys() - {"defaults", "hydra", "suggested"}, *sections, "composed_from"]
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
    raise InputError(f"There is no key {quoted(key)}. {hint}")


def _takes_anything(name: str, section: Mapping[str, object]) -> bool:
    if name not in ("data", "model") or is_built_in(section):
        return False
    parameters = inspect.signature(target_in(name, section)).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _valid_keys(name: str, section: Mapping[str, object]) -> list[str]:
    if name in ("scheduler", "balancing") and section.get("_target_") is None:
        for key in section.keys() - {"_target_"}:
            raise InputError(f"{name}.{key} is set, but no {name} is chosen. Add {name}=NAME.")
        return ["_target_"]
    keys = parameters_of(target := target_in(name, section))
    is_task_function = name == "data" and not inspect.isclass(target)
    if is_task_function or name in ("algorithm", "optimizer", "scheduler", "balancing"):
        keys = keys[1:]  # the generator, the model, the parameters, the optimizer or a count
    if is_task_function:
        keys += [f"train_{key}" for key in ("ways", "shots", "queries") if key in keys]
    if name == "algorithm":
        keys = [key for key in keys if key != "norm"]
    return list(dict.fromkeys(["_target_", *keys, *_OWN_KEYS.get(name, ())]))


def _check_values(config: Stored) -> None:
    require_count("seed", config["seed"], minimum=0)
    if config["pruning"]["sparsity"] is None and len(config["pruning"]) > 1:
        raise InputError("pruning has settings but no sparsity. Add pruning=magnitude.")
    for key in _OWN_KEYS["data"]:
        require_count(f"data.{key}", config["data"][key], minimum=0)
    if config["optimizer"]["_target_"] == "metalearn.rl.TrustRegion":
        algorithm = config["algorithm"]
        if is_built_in(algorithm) and algorithm["_target_"] != "metalearn.rl.MAMLTRPO":
            raise InputError("optimizer=trust_region is only for algorithm=maml_trpo. Remove it.")
    require_choice("model.norm", config["model"].get("norm", "support"), NORMS)
    require_choice("execution.name", config["execution"]["name"], ("auto", *EXECUTIONS))
    require_choice("trainer.dtype", config["trainer"]["dtype"], DTYPES)
    require_flag("trainer.compare_finetune", config["trainer"]["compare_finetune"])
    for name in ("trainer", "execution"):
        with blaming(name, config[name]):
            check_settings(config[name])
