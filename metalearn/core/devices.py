"""What differs between the CPU and an accelerator: generators, memory and determinism."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, first_line
from metalearn.core.modes import attributes_set

_CUBLAS_SETTING = "CUBLAS_WORKSPACE_CONFIG"


def device_named(name: str | torch.device, key: str = "device") -> torch.device:
    """``"auto"`` is CUDA if there is one. ``key`` names the setting in an error."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(
            f"{key}={name} cannot be used here ({first_line(error)[:90]}). Choose 'auto', 'cpu' or "
            "'cuda'."
        ) from error
    return torch.device(name)  # "cuda" keeps no number, so that each rank takes its own


def _accelerator() -> Any:
    """Torch's module for the accelerator, if this process has begun to use one."""
    device = torch.accelerator.current_accelerator()
    module = device and torch.get_device_module(device)
    # MPS cannot say whether it is initialised.
    return module if module and (module is torch.mps or module.is_initialized()) else None


def random_state() -> list[Tensor]:
    """The state of the CPU's generator, and then that of each accelerator in use."""
    count = module.device_count() if (module := _accelerator()) else 0
    return [torch.get_rng_state(), *(module.get_rng_state(index) for index in range(count))]


def set_random_state(states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    count = module.device_count() if (module := _accelerator()) else 0
    for index, state in enumerate(states[1 : 1 + count]):
        module.set_rng_state(state, index)


def seed_generators(seed: int) -> None:
    """Unlike ``torch.manual_seed``, it queues nothing for an accelerator that is not in use."""
    torch.default_generator.manual_seed(seed)
    if module := _accelerator():
        getattr(module, "manual_seed_all", module.manual_seed)(seed)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Whatever the block draws, all generators continue as if it had drawn nothing."""
    states = random_state()
    try:
        yield
    finally:
        set_random_state(states)


def free_bytes(device: torch.device) -> int | None:
    """What torch could still allocate there, if the device can say."""
    module = getattr(torch, device.type)
    if not hasattr(module, "mem_get_info"):
        return None
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return module.mem_get_info(device)[0] + cached


@contextmanager
def deterministic_kernels(*, full_precision: bool = False) -> Iterator[None]:
    """Ask for kernels that give the same result each time, and on request for no TF32."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    precise = (cudnn.conv, cudnn.rnn, matmul) if full_precision else ()  # type: ignore[attr-defined]
    settings = (cudnn, "benchmark", False), *((each, "fp32_precision", "ieee") for each in precise)
    with attributes_set(*settings), ExitStack() as restore:
        if _CUBLAS_SETTING not in os.environ:
            os.environ[_CUBLAS_SETTING] = ":4096:8"
            restore.callback(os.environ.pop, _CUBLAS_SETTING)
        mode = torch.get_deterministic_debug_mode()
        restore.callback(torch.set_deterministic_debug_mode, mode)
        torch.set_deterministic_debug_mode(max(mode, 1))  # 1 warns if there is no such kernel
        yield
