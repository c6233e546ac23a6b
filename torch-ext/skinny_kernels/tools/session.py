"""What `check` and `tune` both need before and while they run."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ..runtime import devices
from ..runtime.manifest import built_targets

# Wraps a list of steps, as `rich.progress.track` and `tqdm` do.
Progress = Callable[[Sequence[Any]], Iterable[Any]]


def count_on_stderr(steps: Sequence[Any]) -> Iterator[Any]:
    for done, step in enumerate(steps, 1):
        yield step
        print(f"\rskinny-kernels: {done}/{len(steps)}", end="\n" * (done == len(steps)), file=sys.stderr, flush=True)


def require_gpu(device: torch.device | str | int) -> tuple[torch.device, devices.Gpu]:
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device is {device!r}, but it must name a torch device, such as 'cuda:0'") from error
    if device.type == "cuda":
        index = (
            device.index if device.index is not None or not torch.cuda.is_available() else torch.cuda.current_device()
        )
        if (index or 0) >= torch.cuda.device_count():
            raise ValueError(f"device is {device}, but torch {torch.__version__} sees {torch.cuda.device_count()} GPUs")
        device = torch.device("cuda", index)
    if (gpu := devices.gpu_of(device)) is None:
        raise ValueError(
            f"device is {device}, but this build has binaries only for: {', '.join(built_targets()) or 'none'}"
        )
    return device, gpu
