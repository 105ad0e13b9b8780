"""Finds, in the dry run, where a task reads a pose or a sensor that a reset or its own write has outdated."""

from collections.abc import Callable, Mapping
from typing import Any

import mujoco
import numpy as np
from torch import Tensor, strided
from torch.overrides import TorchFunctionMode

from unilab.backends.base import DYNAMIC_FIELDS, KINEMATIC_FIELDS
from unilab.common.torch_internals import DisableTorchFunction, tree_leaves

ENGINES_RESET = "the engine's reset"

_VELOCITY_FIELDS = ("cvel", "actuator_velocity", "ten_velocity", "qfrc_bias", "qfrc_passive")
_ONLY_THE_SHAPE = ("__get__", "__len__", "size", "dim", "numel", "untyped_storage")


class StaleReads(TorchFunctionMode):
    """It sees views that the task took in `setup` too, since it goes by their memory.

    Attributes:
        outdated_by: The fields that were written since the last refresh, each with the method that did it.
        used: All views that were read or sliced.
        found: The methods after whose writes something was read, with what that was.
    """

    def __init__(self, model: mujoco.MjModel, views: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._views, self._stages = views, np.repeat(model.sensor_needstage, model.sensor_dim)
        self.outdated_by: dict[str, str] = {}
        self.found: dict[str, str] = {}
        self.used: set[str] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name not in _ONLY_THE_SHAPE and not (name.endswith("_like") or name.startswith("new_")):
            with DisableTorchFunction():
                aliases = {_address(x) for x in tree_leaves(result) if isinstance(x, Tensor)}
                for tensor in tree_leaves((args, kwargs)):
                    if isinstance(tensor, Tensor) and tensor.numel():
                        self._note(tensor, is_read=_address(tensor) not in aliases)
        return result

    def _note(self, tensor: Tensor, is_read: bool) -> None:
        """Taking a slice of it reads nothing yet."""
        for name, view in self._views.items():
            if view.numel() and _address(view) == _address(tensor):
                self.used.add(name)
                inputs = self._inputs(name, view, tensor) if is_read and self.outdated_by else set()
                for field in self.outdated_by.keys() & inputs:
                    self.found.setdefault(self.outdated_by[field], name)

    def _inputs(self, name: str, view: Tensor, part: Tensor) -> set[str]:
        """The state fields from which a refresh derives that `part` of a view."""
        needs_velocity = name in _VELOCITY_FIELDS
        if name == "sensordata":
            columns = np.array([part.storage_offset() - view.storage_offset()])
            for size, stride in zip(part.shape, part.stride(), strict=True):
                columns = np.unique((columns[:, None] + stride * np.arange(size)) % len(self._stages))
            stages = self._stages[columns % len(self._stages)]
            if (stages == mujoco.mjtStage.mjSTAGE_ACC).all():  # forces belong to the last substep
                return set()
            needs_velocity = bool((stages == mujoco.mjtStage.mjSTAGE_VEL).any())
        elif name not in (*KINEMATIC_FIELDS, *DYNAMIC_FIELDS) and not name.startswith(("camera", "rays")):
            return set()
        return {ENGINES_RESET, "qpos", "mocap_pos", "mocap_quat", *(["qvel"] if needs_velocity else [])}


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == strided else 0
