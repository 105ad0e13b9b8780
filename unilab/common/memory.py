"""Refuses a size that cannot fit, before anything is allocated."""

import psutil
import torch

from unilab.errors import ConfigError


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def require_memory(
    count: int, bytes_each: float, device: torch.device, or_lower: str = "", setting: str = "num_envs"
) -> None:
    """Refuse `count` envs, or whatever else `setting` counts, if they cannot fit. Call it before allocating them."""
    free = free_memory(device)
    if count * bytes_each > free:
        most = int(free // bytes_each)
        ways = [f"{setting} to {most} or fewer"] * (most > 0 or not or_lower) + [or_lower] * bool(or_lower)
        raise ConfigError(
            f"{setting}={count} needs about {count * bytes_each / 2**30:,.1f} GiB of memory on {device}, and "
            f"{free / 2**30:,.1f} GiB is free. Lower {', or lower '.join(ways)}."
        )
