"""Writing and reading checkpoints."""

import logging
import os
import platform
import shutil
from collections.abc import Collection
from functools import cache

import torch
from torch import Tensor

from metalearn.core.errors import DamagedFile, InputError, NotFiniteError, listing, quoted
from metalearn.core.files import atomic_write, checksum, read_tensors, write_tensors
from metalearn.core.parameters import masks_of, set_mask
from metalearn.core.trees import as_bytes
from metalearn.core.wording import setting
from metalearn.execution.ranks import rank_count
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import in_precision
from metalearn.models.pretrained import Pretrained
from metalearn.nn.wrappers import WithContext
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.specs import Stored, without
from metalearn.storage.upgrading import FORMAT, upgraded

log = logging.getLogger(__name__)


def frozen_digests(model: torch.nn.Module) -> dict[str, str]:
    """A checksum of each frozen parameter, under every name that a state dict has for it."""
    named, digest = model.named_parameters(remove_duplicate=False), cache(_digest)
    return {name: digest(parameter) for name, parameter in named if not parameter.requires_grad}


def _digest(tensor: Tensor) -> str:
    """The checksum of the values in float32, since a run may be opened in another precision."""
    return checksum(as_bytes(in_precision(tensor, torch.float32)).numpy().data)


def checkpoint_of(algorithm: Algorithm, step: int, as_built: Stored) -> Stored:
    """A frozen weight whose checksum is still that in ``as_built`` is stored as the checksum."""
    now = frozen_digests(algorithm.model) if as_built else {}
    left_out = dict(now.items() & as_built.items())
    state = algorithm.state_dict()
    kept = without(dict(algorithm.named_parameters()), *(f"model.{name}" for name in left_out))
    if broken := [name for name, parameter in kept.items() if not parameter.isfinite().all()]:
        raise NotFiniteError(
            f"After outer step {step}, {listing(broken, 3)} are not finite, so no checkpoint was "
            f"written. Lower the optimizer's rate, and resume with {setting('resume', True)}."
        )
    return {
        "format": FORMAT,
        "step": step,
        "weights": without(algorithm.model.state_dict(), *left_out),
        "left_out": dict(sorted(left_out.items())),
        "algorithm": {name: state[name] for name in state if not name.startswith("model.")},
        "masks": masks_of(algorithm.model),
    }


def write_last(folder: RunFolder, checkpoint: Stored) -> None:
    """Keep the old ``last.pt`` as ``previous.pt``, without a moment in which it is missing."""
    if folder.last.exists():
        with atomic_write(folder.previous) as scratch:
            try:
                os.link(folder.last, scratch)
            except OSError:  # a file system without links
                shutil.copyfile(folder.last, scratch)
    write_tensors(folder.last, checkpoint)


def read_checkpoint(folder: RunFolder, name: str) -> Stored:
    """For ``"best"``, the newest is read if there is none, and ``last.pt`` if it is as good."""
    if name == "best" and not folder.best.exists() and folder.can_resume():
        name = "last" if folder.last.exists() else "previous"
        log.warning("Warning: no validation gave a best.pt, so %s.pt is used.", name)
    path, advice = folder.last.with_stem(name), "Put a copy of another checkpoint in its place."
    if name == "final":
        advice = f"Resume the run with {setting('trainer.final_fit', True)} to write it."
    if not path.exists():
        advice = advice if folder.can_resume() else "Name the run_dir of a trained run."
        raise DamagedFile(f"{path} is missing. {advice}")
    try:
        return upgraded("checkpoint", read_tensors(path, advice), path)
    except DamagedFile:
        last = read_checkpoint(folder, "last") if name == "best" and folder.last.exists() else None
        if last is None or last["step"] != last["trainer"]["best_step"]:
            raise
        log.warning("Warning: %s is damaged, but last.pt holds the same step.", path)
        return last


def read_last(folder: RunFolder) -> Stored:
    """The newest checkpoint that is not damaged, from which a run resumes."""
    try:
        return read_checkpoint(folder, "last")
    except DamagedFile:
        if not folder.previous.exists():
            raise
    step = (checkpoint := read_checkpoint(folder, "previous"))["step"]
    log.warning("Warning: %s is damaged. Resuming from previous.pt, at step %d.", folder.last, step)
    if folder.last.exists():  # the next save would make it previous.pt
        folder.last.replace(folder.last.with_suffix(".damaged"))
    return checkpoint


def environment_of(algorithm: Algorithm) -> Stored:
    """The hardware and software that decide how numbers are rounded."""
    device = next(algorithm.parameters()).device
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    hardware = processor if device.type == "cpu" else device.type
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else hardware,
        "threads": torch.get_num_threads(),
        "ranks": rank_count(),
        "torch": str(torch.__version__),
    }


def describe_changes(then: Stored, now: Stored, keys: Collection[str] | None = None) -> str:
    keys = [key for key in then | now if then.get(key) != now.get(key)] if keys is None else keys
    return "; ".join(f"{k} was {quoted(then.get(k))} and is now {quoted(now.get(k))}" for k in keys)


def load_weights(algorithm: Algorithm, checkpoint: Stored, *, model_only: bool) -> None:
    """``model_only`` leaves out the masks and the algorithm's other state, for a new start."""
    weights = checkpoint["weights"] | _left_out_weights(algorithm.model, checkpoint)
    own, prefix, rest = algorithm.state_dict(), "model.", checkpoint["algorithm"]
    if model_only:
        is_bare = not any(name.startswith("network.") for name in weights)
        prefix += "network." if is_bare and isinstance(algorithm.model, WithContext) else ""
        rest = {name: value for name, value in own.items() if not name.startswith(prefix)}
    stored = {prefix + name: value for name, value in weights.items()} | rest

    # A module's extra state need not be a tensor.
    then, now = ({n: tuple(getattr(v, "shape", ())) for n, v in s.items()} for s in (stored, own))
    for name in (name for name in now | then if then.get(name) != now.get(name)):
        fix = f"Keep that run's algorithm; {setting('algorithm.eval_steps')} sets a test's steps"
        if name.startswith("model."):
            fix = "Use the model and the number of ways of that run"
        raise InputError(
            f"The checkpoint does not fit: {name} is {then.get(name, 'absent')} there and "
            f"{now.get(name, 'absent')} here. {fix}."
        )
    algorithm.load_state_dict(stored)
    for name, mask in () if model_only else checkpoint["masks"].items():
        set_mask(algorithm.model, name, mask)


def _left_out_weights(model: torch.nn.Module, checkpoint: Stored) -> dict[str, Tensor]:
    """The model's own values of the frozen weights, if they are those that the run had."""
    own, left_out = model.state_dict(), checkpoint.get("left_out", {})

    def differing() -> list[str]:
        return [n for n, digest in left_out.items() if n not in own or _digest(own[n]) != digest]

    for backbone in (part for part in model.modules() if isinstance(part, Pretrained)):
        if differing():  # it was built from its architecture, with random weights
            backbone.load_backbone()
    if other := differing():
        raise InputError(
            f"This run did not store its frozen weights, and the model has other values than the "
            f"run's for {listing(other, 3)}. Build the model from the same pretrained weights or "
            "the same seed; in Python, pass it to ml.load as model=."
        )
    return {name: own[name] for name in left_out}
