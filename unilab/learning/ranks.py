"""The processes of one run under torchrun. Without torchrun there is one, and nothing here costs anything."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Self, TypeVar

import torch
import torch.distributed as dist

from unilab.errors import ConfigError, TrainingError

T = TypeVar("T")


class Ranks:
    """Tensors on a GPU travel over NCCL. All else takes gloo, which notices at once when a peer has died."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    @classmethod
    def join(cls, device: str | None) -> Self:
        """Meet the other ranks, as torchrun's environment variables describe them."""
        if (size := int(os.environ.get("WORLD_SIZE", 1))) == 1:
            return cls()
        if not dist.is_initialized():  # a sweep's later runs find it done
            if sys.platform == "linux" and os.environ.get("LOCAL_WORLD_SIZE") == str(size):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            try:
                dist.init_process_group("cpu:gloo,cuda:nccl" if _is_gpu(device) else "gloo")
            except (ValueError, RuntimeError) as error:
                raise ConfigError(
                    f"WORLD_SIZE={size}, but the ranks cannot meet: {_first_line(error)} Start them with torchrun, "
                    "or unset WORLD_SIZE."
                ) from None
            atexit.register(dist.destroy_process_group)
        return cls(dist.get_rank(), size)

    def own_device(self, device: str | None) -> str | None:
        """`device`, or among several ranks, this one's GPU."""
        if self.size == 1 or not _is_gpu(device):
            return device
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if index >= count:
            raise ConfigError(f"Local rank {index} has no GPU, as this machine has {count}. Lower --nproc-per-node.")
        torch.cuda.set_device(index)
        return f"cuda:{index}"

    def share(self, item: T) -> list[T]:
        """Every rank's `item`, on every rank."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item)
        return items

    def average(self, tensor: torch.Tensor) -> None:
        """In place. On a GPU the host does not wait for it."""
        if self.size > 1:
            dist.all_reduce(tensor)
            tensor /= self.size

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite them with rank 0's."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor, src=0)

    def gather(self, item: T) -> list[T]:
        """Every rank's `item`, on rank 0 alone."""
        items = [item] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(item, items or None)
        return items

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Around work that each rank does alone: if it fails on one, all raise, and none is left waiting."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # a lost peer must not hide this error
                self.share(f"{type(error).__name__}: {error}")
            raise
        for rank, cause in enumerate(self.share(None)):
            if cause is not None:
                raise TrainingError(f"Rank {rank} failed, so rank {self.rank} stops too. {cause}")

    @contextlib.contextmanager
    def naming_a_lost_peer(self) -> Iterator[None]:
        """Around the whole run, for a rank that is killed with no chance to say so."""
        try:
            yield
        except RuntimeError as error:
            if self.size == 1 or not (isinstance(error, dist.DistError) or "/gloo/" in str(error)):
                raise
            raise TrainingError(
                f"Rank {self.rank} lost contact with another, which was killed or cut off ({_first_line(error)}). "
                "Start them again with resume=RUN."
            ) from None


def _is_gpu(device: str | None) -> bool:
    return (device or "").startswith("cuda")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
