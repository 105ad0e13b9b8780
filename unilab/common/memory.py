"""Refuses a size that cannot fit, before anything is allocated."""

import contextlib
from pathlib import Path

import psutil
import torch

from unilab.errors import ConfigError


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container may have a limit, and else the file says "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_bytes()) - psutil.Process().memory_info().rss)
    return max(free, 0)


def require_memory(
    count: int, bytes_each: float, device: torch.device, or_lower: str = "", setting: str = "num_envs"
) -> None:
    """Refuse `count` envs, or whatever else `setting` counts, if they cannot fit. Call it before allocating them."""
    free = free_memory(device)
    if count * bytes_each > free:
        most = int(free // bytes_each)
        ways = filter(None, [f"{setting} to {most} or fewer" if most or not or_lower else "", or_lower])
        raise ConfigError(
            f"{setting}={count} needs about {count * bytes_each / 2**30:,.1f} GiB of memory on {device}, and "
            f"{free / 2**30:,.1f} GiB is free. Lower {', or lower '.join(ways)}."
        )
