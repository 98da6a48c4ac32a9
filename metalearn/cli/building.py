"""From a checked configuration to the library's objects."""

import copy
import inspect
import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from metalearn.cli.recipes import built_in_values
from metalearn.control.pruning import Pruner, gradual_sparsity
from metalearn.core.devices import device_named, random_state_kept
from metalearn.core.errors import InputError, require_number
from metalearn.core.task import Task
from metalearn.core.trees import Batch
from metalearn.execution.ranks import on_first_rank
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.gradient_based import GradientBased
from metalearn.learner.placement import evaluating, placed_task
from metalearn.models.backbones import INPUT_KINDS, input_kind, preprocessing_of
from metalearn.models.pretrained import backbone_in
from metalearn.nn.head import misjudged_head
from metalearn.storage.checkpoints import load_weights, read_checkpoint, read_last
from metalearn.storage.loading import (
    algorithm_from,
    architecture_in,
    input_format_from,
    inputs_if_any,
)
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.specs import (
    Stored,
    blaming,
    build,
    built,
    is_built_in,
    model_spec,
    parameters_of,
    target_in,
    without,
)
from metalearn.tasks import Generated, TaskSource, Texts
from metalearn.tasks.source import InteractiveSource, facts_of
from metalearn.training.trainer import Trainer

log = logging.getLogger(__name__)

_PRETRAINED = "metalearn.models.Pretrained"


def build_trainer(config: Stored, tasks: TaskSource | None = None) -> Trainer:
    """Also writes into ``config`` what follows from the data, so that the run stores it."""
    folder, trainer = RunFolder(str(config["run_dir"])), config["trainer"]
    run = folder if config["resume"] and on_first_rank(folder.can_resume) else None
    tasks = tasks or (build_tasks(config["data"]) if run else tasks_of_new_run(config))
    algorithm = build_algorithm(config, tasks, run)
    if run and config["model"]["_target_"] == _PRETRAINED:
        # It was built with random weights, but the trainer caches features before it resumes.
        load_weights(algorithm, on_first_rank(lambda: read_last(folder)), model_only=True)
    elif not run and config["init_from"] is not None:
        if not trainer.get("store_frozen", True):
            raise InputError("Frozen weights from init_from need trainer.store_frozen=true.")
        # Before the pruner is made, which takes these as the values to rewind to.
        checkpoint = read_checkpoint(RunFolder(str(config["init_from"])), "best")
        load_weights(algorithm, checkpoint, model_only=True)
    optimizer = build("optimizer", config["optimizer"], _parameter_groups(config, algorithm))
    schedule = config["scheduler"]
    cannot_pool = type(tasks).with_held_out_data is TaskSource.with_held_out_data
    if trainer.get("final_fit") and (cannot_pool or config["pruning"]["sparsity"]):
        log.info("There is no final fit with pruning, or with a source that cannot pool splits.")
        trainer["final_fit"] = False
    own = without(trainer, "device", "dtype", "test_on", "compare_finetune")
    own["compare"] |= (with_finetune := trainer["compare_finetune"])
    if isinstance(tasks, InteractiveSource) and not isinstance(algorithm, GradientBased):
        with_finetune = False  # RL2 has no inner steps with which to fine-tune a rival
    return Trainer(
        algorithm,
        tasks,
        optimizer,
        scheduler=build("scheduler", schedule, optimizer) if schedule["_target_"] else None,
        run_dir=str(config["run_dir"]),
        seed=config["seed"],
        eval_seed=config["data"]["eval_seed"],
        execution=config["execution"]["name"],
        **without(config["execution"], "name"),
        autocast=autocast_of(config),
        config=config,
        **_pruning(config, algorithm, optimizer),
        **_balancing(config["balancing"], algorithm, tasks),
        **built("trainer", own | {"callbacks": callback_sections(trainer.get("callbacks"))}),
        test_on=_build_other_tests(config),
        rivals={"finetune": _build_finetune_rival(config, tasks)} if with_finetune else {},
    )


def tasks_of_new_run(config: Stored) -> TaskSource:
    """The data, with the settings that the model and the algorithm need of it."""
    data, cls = config["data"], target_in("algorithm", config["algorithm"])
    _take_preprocessing(data, config["model"])
    tasks = build_tasks(data)
    if data.get("max_ways") and not (data.get("variable") or data.get("train_ways")):
        # The source would not choose this again once ways is filled in, so it is stored too.
        data["train_ways"], ways = tasks.task("train", 0).ways, tasks.task("test", 0).ways
        if inspect.isclass(cls) and issubclass(cls, GradientBased) and data["train_ways"] != ways:
            log.info("This algorithm may learn a head of one size, so it trains on %d ways.", ways)
            data["train_ways"] = ways
            return build_tasks(data)
    return tasks


def build_algorithm(config: Stored, tasks: TaskSource, run: RunFolder | None = None) -> Algorithm:
    """``run`` is the stored run whose weights will be loaded. It needs no backbone's files."""
    inputs = on_first_rank(lambda: inputs_if_any(run)) if run else {}
    if run and inputs and isinstance(tasks, Texts) and inputs["inputs"]["kind"] == "text":
        then = on_first_rank(run.read_config)["data"]
        if all(config["data"].get(key) == then.get(key) for key in ("tokenizer", "length")):
            tasks.use_preprocessing({"tokenizer": input_format_from(inputs["inputs"], run.path)})
    example = tasks.task("test" if run else "train", 0)  # data to test on may have no other split
    _fill_in_sizes(config, tasks, example)
    section = dict(config["model"])
    if inputs and section["_target_"] == _PRETRAINED:
        section["architecture"] = architecture_in(inputs)
    torch.manual_seed(config["seed"])
    model = build("model", model_spec(section))
    may_misjudge = not (is_built_in(section) or isinstance(tasks, InteractiveSource))
    if may_misjudge and (head := _misjudged_head(model, example.support_x)):
        config["model"]["head_name"] = vars(model)["head_name"] = head
        log.info("The head is %r, which runs last. If it is not, set model.head_name.", head)
    device = device_named(config["trainer"]["device"], "trainer.device")
    return algorithm_from(config, model, example.target).to(device)


def autocast_of(config: Stored) -> torch.dtype | None:
    return torch.bfloat16 if config["trainer"]["dtype"] == "bfloat16" else None


def _misjudged_head(model: object, x: Batch) -> str | None:
    # The call may fail if an objective prepares the input. A real fault shows in the first task.
    if isinstance(model, torch.nn.Module) and not hasattr(model, "head_name"):
        with suppress(Exception), evaluating(model) as copied, random_state_kept():
            return None if any(map(is_lazy, model.parameters())) else misjudged_head(copied, x)
    return None


def callback_sections(listed: object) -> list[object]:
    """``listed`` is a list or a dict, whose entries are import paths or have a ``_target_``."""
    if isinstance(listed, dict) and "_target_" not in listed:
        listed = list(listed.values())
    entries = listed if isinstance(listed, list) else [listed]
    return [{"_target_": e} if isinstance(e, str) else e for e in entries if e is not None]


def _build_other_tests(config: Stored) -> dict[str, TaskSource]:
    """A section without a ``_target_`` lists its differences from the run's own data."""
    sections = config["trainer"].get("test_on") or {}
    if not isinstance(sections, dict) or not all(isinstance(s, dict) for s in sections.values()):
        raise InputError("trainer.test_on needs names, as in trainer.test_on.birds.root=FOLDER.")
    own, sources = {k: v for k, v in config["data"].items() if not k.startswith("train_")}, {}
    for name, section in sections.items():
        section = dict(section) if "_target_" in section else own | section
        is_other_data = section.get("root") != own.get("root")
        sources[name] = build_tasks(for_test_only(section) if is_other_data else section)
    return sources


def for_test_only(section: Stored) -> Stored:
    """A ``data`` section whose classes are all test classes, if its source can do that."""
    if "test_only" not in parameters_of(target_in("data", section)):
        return section
    return {"test_only": True} | {k: v for k, v in section.items() if not k.startswith("train_")}


def build_tasks(section: Stored) -> TaskSource:
    target = target_in("data", section)
    if isinstance(section.get("root"), str):
        section["root"] = str(Path(section["root"]).expanduser().absolute())
    seeds = [key for key in ("split_seed", "eval_seed") if key not in parameters_of(target)]
    if inspect.isclass(target):
        made = build("data", without(section, *seeds))
        tasks = made if isinstance(made, TaskSource) else Generated(made)
        section |= facts_of(tasks).chosen_settings
        return tasks
    arguments = built("data", without(section, "_target_", *seeds))
    own = {key: arguments.pop(f"train_{key}", None) for key in ("ways", "shots", "queries")}
    in_training = arguments | {key: value for key, value in own.items() if value is not None}
    return Generated(partial(target, **arguments), train_function=partial(target, **in_training))


def _fill_in_sizes(config: Stored, tasks: TaskSource, example: Task) -> None:
    """Fill in the sizes that the model and the algorithm take, where they are not set."""
    x, y = example.support_x, example.support_y
    sizes: Stored = {"in_shape": list(x.shape[1:])} if isinstance(x, Tensor) else {}
    if isinstance(y, Tensor) and "outputs" not in config["model"]:
        example.target.require_known_size()
        sizes["outputs"] = example.target.count_outputs(y)
    sizes |= tasks.model_arguments()
    classes = {"classes": len(tasks.class_names)} if hasattr(tasks, "class_names") else {}
    for name, known in (("model", sizes), ("algorithm", classes)):
        takes = parameters_of(target_in(name, config[name]))
        config[name] |= {k: v for k, v in known.items() if k in takes and k not in config[name]}


def _take_preprocessing(data: Stored, model: Stored) -> None:
    """Inputs are prepared as a pretrained model's were, unless the user says otherwise."""
    has = data["_target_"].removeprefix("metalearn.tasks.").lower()
    if model["_target_"] == _PRETRAINED and has in INPUT_KINDS.values():
        with blaming("model", model):
            own = preprocessing_of(str(model["name"]))
        if (takes := input_kind(own)) != has:
            raise InputError(f"{model['name']} takes {takes}. Choose a model.name for {has}.")
        data |= {key: value for key, value in own.items() if data.get(key) is None}


def _build_finetune_rival(config: Stored, tasks: TaskSource) -> Trainer:
    """The same run with ordinary training in place of meta-learning, in a folder inside it."""
    rival, own = copy.deepcopy(config), config["algorithm"]
    rival |= {"run_dir": str(Path(str(config["run_dir"]), "finetune")), "resume": True}
    rival |= {"pruning": {"sparsity": None}, "balancing": {"_target_": None}, "init_from": None}
    rival["trainer"] |= {"compare": False, "compare_finetune": False, "final_fit": False}
    rival["trainer"] |= {"callbacks": None, "test_on": None}
    if isinstance(tasks, InteractiveSource):
        # One policy is trained for all tasks, and adapts only when it is scored.
        eval_steps = own.get("steps", 1) if own.get("eval_steps") is None else own["eval_steps"]
        # These suit only a policy that was meta-learned with them.
        tuned = "entropy_penalty", "extra_step_scale", "extra_step_decay"
        rival["algorithm"] = without(own, *tuned) | {"steps": 0, "eval_steps": eval_steps}
        rival["trainer"]["test_tasks"] = rival["trainer"]["val_tasks"]  # the comparison tests it
    else:
        kept = {k: v for k, v in own.items() if k in ("loss", "objective", "freeze")}
        rival["algorithm"] = built_in_values("algorithm", "finetune") | kept | {"lr": 0.03}
        if not config["optimizer"]["_target_"].startswith("torch.optim.Adam"):
            rival["optimizer"] = {"_target_": "torch.optim.Adam"}
            rival["scheduler"] = {"_target_": None}
    return build_trainer(rival, tasks)


def _parameter_groups(config: Stored, algorithm: Algorithm) -> Iterable[object]:
    if (rate := config.get("backbone_lr")) is not None:
        require_number("backbone_lr", rate, positive=True)
        own = found.body.parameters() if (found := backbone_in(algorithm.model)) else ()
        if tuned := {parameter: None for parameter in own if parameter.requires_grad}:
            others = [parameter for parameter in algorithm.parameters() if parameter not in tuned]
            return [{"params": others}, {"params": list(tuned), "lr": rate}]
    return list(algorithm.parameters())


def _pruning(config: Stored, algorithm: Algorithm, optimizer: torch.optim.Optimizer) -> Stored:
    if config["pruning"]["sparsity"] is None:
        return {}
    section = config["pruning"] = built_in_values("pruning", "magnitude") | config["pruning"]
    steps = config["trainer"]["steps"]
    with blaming("pruning", section):
        if section["start"] is None:
            section["start"] = min(steps // 5, steps if section["end"] is None else section["end"])
        if section["end"] is None:
            section["end"] = max(3 * steps // 5, section["start"])
        schedule = {key: section[key] for key in ("sparsity", "start", "end", "rounds")}
        pruner = Pruner(algorithm, optimizer, **without(section, *schedule))
        return {"prune_at": gradual_sparsity(**schedule), "pruner": pruner}


def _balancing(section: Stored, algorithm: Algorithm, tasks: TaskSource) -> Stored:
    if section["_target_"] is None:
        return {}
    count = len(algorithm.objective(placed_task(algorithm, tasks.task("train", 0))).losses)
    if count < 2:
        raise InputError(
            "There is only one loss to balance. Name an algorithm.objective that returns a dict "
            "of losses, or use balancing=none. Reptile and iMAML always have only one."
        )
    balance = build("balancing", without(section, "shared"), count)
    return {"balance": balance.to(next(algorithm.parameters())), "shared": section.get("shared")}
