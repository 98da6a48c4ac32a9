"""Refusing a misspelt key or an impossible value, wherever it was written."""

import inspect
from collections.abc import Collection, Iterable
from difflib import get_close_matches

from omegaconf import DictConfig

from metalearn.cli.composition import GROUPS, HEADER_MISSING, compose, plain, typed_for_job
from metalearn.cli.recipes import (
    built_in_values,
    chosen_files,
    composed_from,
    inherited_keys,
    readers_of,
    root_config,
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
from metalearn.storage.specs import (
    Stored,
    blaming,
    is_built_in,
    parameters_of,
    takes_any_name,
    target_in,
    without,
)
from metalearn.training.settings import check_settings

_TARGETED = ("data", "model", "algorithm", "optimizer", "scheduler", "balancing")
_SECTIONS = (*_TARGETED, "execution", "pruning", "trainer")
#: A section is turned off, and takes no other key, while this key is null.
_SWITCHES = {"scheduler": "_target_", "balancing": "_target_", "pruning": "sparsity"}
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
    known = dotted({"suggested": root_config()["suggested"]})
    _require_keys(dotted({"suggested": suggested}), known)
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
        readers_of(key, raw, dotted(config))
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
    if "experiment" in config:
        raise InputError(HEADER_MISSING)
    valid = [*root_config().keys() - {"defaults", "hydra", "suggested"}, *GROUPS]
    given = list(dotted(without(config, *_SECTIONS, "composed_from")))
    for name in _SECTIONS:
        if not isinstance(section := config.get(name), dict):
            raise InputError(
                f"{name} must be a section of keys, not {quoted(section)}. Set {name}.KEY, or in a "
                f"recipe's defaults write 'override /{name}: NAME'."
            )
        valid += [f"{name}.{key}" for key in _valid_keys(name, section)]
        is_own = name in ("data", "model") and not is_built_in(section)
        if not (is_own and takes_any_name(target_in(name, section))):
            given += [f"{name}.{key}" for key in section]
    _require_keys(given, valid)
    _check_values(config)


def _require_keys(given: Iterable[str], valid: Collection[str]) -> None:
    """The hint is the same key in another section, or else a similar key in this one."""
    for key in (key for key in given if key not in valid):
        section, _, leaf = key.rpartition(".")
        siblings = [n.removeprefix(f"{section}.") for n in valid if n.startswith(f"{section}.")]
        similar = [f"{section}.{name}" for name in get_close_matches(leaf, siblings)]
        elsewhere = [name for name in valid if name.rpartition(".")[2] == leaf]
        hint = suggestion(leaf, siblings) if siblings else suggestion(key, valid)
        if nearest := get_close_matches(key, elsewhere, cutoff=0) or similar:
            hint = f"Did you mean {nearest[0]!r}?"
        raise InputError(f"There is no key {quoted(key)}. {hint}")


def _valid_keys(name: str, section: Stored) -> list[str]:
    if name in _SWITCHES and section.get(_SWITCHES[name]) is None:
        for key in without(section, _SWITCHES[name]):
            raise InputError(f"{name}.{key} is set, but no {name} is chosen. Add {name}=NAME.")
        return [_SWITCHES[name]]
    if name not in _TARGETED:
        fullest = built_in_values(name, "magnitude" if name == "pruning" else "auto")
        return list(root_config().get(name, fullest))
    keys = parameters_of(target := target_in(name, section))
    is_task_function = name == "data" and not inspect.isclass(target)
    if is_task_function or name not in ("data", "model"):
        keys = keys[1:]  # the generator, the model, the parameters, the optimizer or a count
    if is_task_function:
        keys += [f"train_{key}" for key in ("ways", "shots", "queries") if key in keys]
    if name == "algorithm":
        keys = [key for key in keys if key != "norm"]
    return list(dict.fromkeys(["_target_", *keys, *_OWN_KEYS.get(name, ())]))


def _check_values(config: Stored) -> None:
    flat = dotted(config)
    for key in ("seed", "data.split_seed", "data.eval_seed"):
        require_count(key, flat[key], minimum=0)
    is_unsuited = is_built_in(config["algorithm"]) and "MAMLTRPO" not in flat["algorithm._target_"]
    if flat["optimizer._target_"] == "metalearn.rl.TrustRegion" and is_unsuited:
        raise InputError("optimizer=trust_region is only for algorithm=maml_trpo. Remove it.")
    require_choice("model.norm", flat.get("model.norm", "support"), NORMS)
    require_choice("execution.name", flat["execution.name"], ("auto", *EXECUTIONS))
    require_choice("trainer.dtype", flat["trainer.dtype"], ("float32", "float64", "bfloat16"))
    require_flag("trainer.compare_finetune", flat["trainer.compare_finetune"])
    for name in ("trainer", "execution"):
        with blaming(name, config[name]):
            check_settings(config[name])
