"""A stored run's configuration: whether to trust it, and what a command changes in it."""

import logging
import re
from collections.abc import Mapping, Sequence

from omegaconf import DictConfig

import metalearn as ml
from metalearn.cli.building import callback_sections
from metalearn.cli.composition import GROUPS, plain, typed_for_job, with_values
from metalearn.cli.process import search_current_folder
from metalearn.cli.recipes import chosen_files, composed_from, readers_of
from metalearn.cli.validation import check_config, checked_config
from metalearn.core.errors import InputError
from metalearn.core.trees import dotted
from metalearn.storage.checkpoints import describe_changes
from metalearn.storage.loading import functions_in
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.specs import (
    Stored,
    is_harmless,
    require_trust,
    sections_in,
    targets_in,
    without,
)

log = logging.getLogger(__name__)

#: A change to one of these keys would make it another run, so resuming refuses it.
_FIXED = re.compile(
    r"seed|optimizer\._target_|trainer\.meta_batch|(model|pruning|balancing)\..*"
    r"|algorithm\.(?!lr$).*|data\.(?!(root|download|workers|memory|max_envs)$).*"
)


def own_code_in(config: Stored) -> list[str]:
    """What building a configuration would import, apart from our code and torch's."""
    settings = without(config, "composed_from")
    callbacks = callback_sections(config.get("trainer", {}).get("callbacks"))
    named = targets_in([settings, callbacks])
    named += functions_in(config.get("algorithm", {})).values()
    for section in sections_in(settings):
        # GymnasiumTasks imports its first argument, which may also be given by position.
        is_source = str(section.get("_target_")).endswith("GymnasiumTasks")
        values = [section.get("make_env"), *(section.get("_args_", ()) if is_source else ())]
        named += [value for value in values if isinstance(value, str)]
    ours = [f"{module.__name__}.{name}" for module in (ml.tasks, ml.rl) for name in module.__all__]
    ours += ["metalearn.Muon", "metalearn.WarmupCosine"]
    return [path for path in named if path not in ours and not is_harmless(path)]


def require_trusted(config: Stored, typed: Stored, folder: RunFolder, trust_code: bool) -> None:
    """Code that only the run names needs trust. What the user's own command names does not."""
    if named := own_code_in(config):
        others = [path for path in named if path not in own_code_in(typed)]
        require_trust(others, folder.config, trust_code)
        search_current_folder()


def resumed_config(folder: RunFolder, composed: DictConfig) -> Stored:
    """The stored configuration, with what was typed anew or edited in the user's own recipe.

    The package's recipes may have changed since the run started, so their values do not count.
    """
    stored, typed = folder.read_config(), typed_for_job()
    raw, today = plain(composed), plain(composed, resolve=True)
    then, now = stored.get("composed_from", {}), composed_from(chosen_files())
    edited = _edited_keys(then.get("recipe"), now["recipe"], dotted(stored))
    named = GROUPS if any(key.startswith("defaults") for key in edited) else typed.keys() & GROUPS
    chosen = {group: now["groups"][group] for group in named}
    groups = [g for g in chosen if _is_other_option(g, chosen[g], stored, today)]
    if "experiment" in groups:
        config = checked_config(composed)
    else:
        changes = _changes(stored, raw, edited, typed) | {group: raw[group] for group in groups}
        config = with_values(stored, changes, suggested=raw["suggested"])
        recipe = {"recipe": now["recipe"]} if now["recipe"] else {}
        config["composed_from"] = then | recipe | {"groups": then.get("groups", {}) | chosen}
    config |= {"run_dir": str(folder.path), "resume": True}
    # A schedule that spanned the run stretches with it.
    for key in config["scheduler"].keys() & {"T_max", "total_steps", "total_iters"}:
        spanned = config["scheduler"][key] == stored["trainer"]["steps"]
        if spanned and f"scheduler.{key}" not in typed:
            config["scheduler"][key] = config["trainer"]["steps"]
    config.pop("trust_code", None)
    require_trusted(config, today, folder, today["trust_code"])
    check_config(config)
    return config


def _edited_keys(then: Stored | None, now: Stored, stored: Stored) -> list[str]:
    """Where the user's recipe has changed. A run without a record of it takes all its values."""
    if then is None:
        return [key for key in now if key in stored or key.startswith("suggested.")]
    return [key for key in then | now if now and then.get(key) != now.get(key)]


def _is_other_option(group: str, option: str, stored: Stored, today: Stored) -> bool:
    if group == "execution":  # typed_values has made it the key execution.name
        return False
    if (recorded := stored.get("composed_from", {}).get("groups", {}).get(group)) is not None:
        return option != recorded
    # Without a record, an option is known by the few keys that no release has changed.
    then, now = (config["data" if group == "experiment" else group] for config in (stored, today))
    if group == "pruning":
        return (then["sparsity"] is None) != (now["sparsity"] is None)
    sizes = [key for key in ("ways", "shots") if now.get(key) is not None]
    return any(then.get(key) != now[key] for key in ("_target_", *sizes))


def _changes(stored: Stored, raw: Stored, edited: Sequence[str], typed: Stored) -> Stored:
    """The new values by dotted key. They may be interpolations."""
    flat, had = dotted(raw), dotted(stored)
    changes = {key: flat.get(key) for key in edited if not key.startswith("defaults")} | typed
    # A suggestion reaches a key of the run only if today's class for that section is the run's.
    kept = [name for name in stored if had.get(f"{name}._target_") == flat.get(f"{name}._target_")]
    reached = [key for key in had if key.partition(".")[0] in kept]
    for suggestion in [key for key in changes if key.startswith("suggested.")]:
        del changes[suggestion]
        changes = {key: flat[key] for key in readers_of(suggestion, flat, reached)} | changes
    as_written = stored.get("composed_from", {}).get("upgraded", {}).items()
    return dict(item for item in without(changes, *GROUPS).items() if item not in as_written)


def require_same_run(folder: RunFolder, asked: Mapping[str, object], config: Stored) -> None:
    """Refuse the changes that would make it another run, and report the others.

    Args:
        asked: The dotted configuration before the data filled in its sizes, which gave ``config``.
    """
    then, now = dotted(folder.read_config()), dotted(config)
    keys = [key for key in then | now if not key.startswith(("resume", "run_dir", "composed_from"))]
    changed = [key for key in keys if then.get(key) not in (asked.get(key), now.get(key))]
    refused = list(filter(_FIXED.fullmatch, changed))
    text = describe_changes(then, now, refused[:6] or changed)
    if refused:
        raise InputError(
            f"{folder.path} cannot resume with other settings: {text}. Repeat the run's own, or "
            f"start a new run from its weights with init_from={folder.path}."
        )
    if changed:
        log.info("Changed for the rest of the run: %s.", text)
