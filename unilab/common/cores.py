"""How many threads this process should use."""

import os


def usable_cores() -> int:
    """This process's share of the cores that it may use, which in a container or under Slurm is not all of them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))  # torchrun's ranks on this machine
