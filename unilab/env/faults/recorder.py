"""The flight recorder: a ring of what physics was handed, on the device, which stops for an env at its first fault."""

import itertools
import logging
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unilab.backends.base import MAX_STATE, masked_copy_
from unilab.common.memory import require_memory
from unilab.env.faults.dump import Fault, save_dump
from unilab.env.randomization.randomizer import Randomizer
from unilab.env.scene import Scene
from unilab.env.step.context import StepContext
from unilab.env.step.transfers import HostCopy

log = logging.getLogger(__name__)

_ALWAYS = ("qpos", "qvel", "act", "time", "mocap_pos", "mocap_quat")
_IF_USED = ("qfrc_applied", "xfrc_applied")


class Recorder:
    """`record` and `freeze` are mask-only. With `recorder_steps=0` they do nothing, and no dump is written.

    Attributes:
        frozen_at: int64 (num_envs,), the step of each env's first fault, or 0.
        folder: Where dumps go. With None, a new temporary one.
    """

    def __init__(self, context: StepContext, scene: Scene, randomizer: Randomizer) -> None:
        sim, cfg, calls_per_step = context.sim, scene.cfg, scene.decimation if callable(context.task.control) else 1
        self._context, self._sim, self._scene, self._randomizer = context, sim, scene, randomizer
        self._backend_name, self._substeps = cfg.backend, scene.decimation // calls_per_step
        self.folder = Path(cfg.dump_dir).expanduser() if cfg.dump_dir else None
        self.enabled = cfg.recorder_steps > 0
        self._slots = cfg.recorder_steps * calls_per_step + 1  # a frozen env goes on writing to the spare one
        self.frozen_at, self._cursor = (sim.tensor(np.zeros(sim.num_envs), torch.int64) for _ in range(2))
        self._first_row = torch.arange(sim.num_envs, device=sim.device) * self._slots
        # What a reset is about to replace: its values, and a state that the task wrote after physics.
        self._held = {name: sim.param(name).clone() for name in randomizer.redrawn}
        self._last_written = sim.qpos.new_zeros(sim.num_envs, sim.model.nq + sim.model.nv)
        self._columns: dict[str, Tensor] = {}

    @property
    def is_laid_out(self) -> bool:
        return bool(self._columns)

    def follow(self, ctrl: Tensor) -> bool:
        """Lay the ring out for the fields that are in use. Returns whether it had to, and so started afresh."""
        sim, used = self._sim, self._context.views
        if not self.enabled or (self._columns and all((x in used) == (x in self._columns) for x in _IF_USED)):
            return False
        fields = {name: getattr(sim, name) for name in (*_ALWAYS, *(x for x in _IF_USED if x in used))}
        # The counters ride along as raw bits, since a float32 could not count as far.
        fields |= {"step": sim.total_steps.view(1, 1).view(torch.float32).expand(sim.num_envs, -1)}
        fields |= {"episode_step": sim.episode_step[:, None].view(torch.float32), "ctrl": ctrl}
        self._columns = {name: x.reshape(sim.num_envs, -1) for name, x in fields.items() if x.numel()}
        width = sum(x.shape[1] for x in self._columns.values())
        require_memory(sim.num_envs, 4 * self._slots * width, sim.device, "recorder_steps")
        with torch.inference_mode(False):
            self._ring = ctrl.new_zeros(sim.num_envs * self._slots, width)
        self._lay_out_copy()
        self.clear()
        return True

    @torch.inference_mode(False)
    def _lay_out_copy(self) -> None:
        self._params = self._randomizer.varied
        self._copy = HostCopy(len(self._pack(0)), self._sim.device, torch.float32)

    def record(self) -> None:
        """Before each call of physics."""
        rows = torch.cat(list(self._columns.values()), dim=1)
        self._ring.index_copy_(0, self._first_row + self._cursor % self._slots, rows)
        self._cursor += self.frozen_at == 0

    def freeze(self, faulty: Tensor, written: Tensor | None) -> None:
        """Before the step's resets. `written` is qpos and qvel, if the task has changed them since physics."""
        if not self.enabled or (self._context.may_branch and not faulty.any()):
            return
        first = faulty & (self.frozen_at == 0)
        torch.where(first, self._sim.total_steps, self.frozen_at, out=self.frozen_at)
        for name, held in self._held.items():
            masked_copy_(held, self._sim.param(name), first)
        if written is not None:
            masked_copy_(self._last_written, written, first)

    def clear(self, frozen_until: int | None = None) -> None:
        """Start afresh in every env, or in those that froze at or before that step."""
        chosen = (
            self.frozen_at >= 0 if frozen_until is None else (self.frozen_at > 0) & (self.frozen_at <= frozen_until)
        )
        for tensor in (self.frozen_at, self._cursor, self._last_written):
            masked_copy_(tensor, torch.zeros_like(tensor), chosen)

    def fetch(self, env: int) -> HostCopy:
        """Start copying an env's record to the host, without waiting. `write` needs it to have landed."""
        if self._params != self._randomizer.varied:  # `set_param` has added to them
            self._lay_out_copy()
        self._copy.start(self._pack(env))
        return self._copy

    def write(self, env: int, step: int, source: str, term: str | None) -> Path | None:
        """The dump of what was fetched. One that cannot be written must not hide the fault."""
        sizes = [2, self._slots * self._ring.shape[1], self._last_written.shape[1]]
        sizes += [self._sim.param(name).numel() // self._sim.num_envs for name in self._params]
        cursor, ring, written, *params = np.split(self._copy.array.copy(), np.cumsum(sizes)[:-1])
        fault = Fault(env, step, source, term, self._backend_name, self._substeps)
        rows = self._rows(int(cursor.view(np.int64)[0]), ring.reshape(self._slots, -1), written)
        try:
            self.folder = self.folder or Path(tempfile.mkdtemp(prefix="unilab-dumps-"))
            self.folder.mkdir(parents=True, exist_ok=True)
            name = f"step{step}-env{env}" + (f"-rank{os.environ['RANK']}" if "RANK" in os.environ else "")
            paths = (self.folder / f"{name}{f'-{n}' if n > 1 else ''}.npz" for n in itertools.count(1))
            path = next(path for path in paths if not path.exists())
            save_dump(path, self._scene, fault, rows, dict(zip(self._params, params, strict=True)))
        except OSError as error:
            log.warning("Cannot write a dump: %s. Choose another folder with env.dump_dir=DIR.", error)
            return None
        return path

    def _pack(self, env: int) -> Tensor:
        params = {name: self._sim.param(name)[env] for name in self._params}
        params |= {name: held[env].where(self.frozen_at[env] > 0, params[name]) for name, held in self._held.items()}
        ring = self._ring.narrow(0, env * self._slots, self._slots)
        parts = self._cursor.narrow(0, env, 1).view(torch.float32), ring, self._last_written[env], *params.values()
        return torch.cat([part.flatten() for part in parts])

    def _rows(self, cursor: int, ring: np.ndarray, written: np.ndarray) -> dict[str, np.ndarray]:
        """The last episode's, oldest first."""
        ring = ring[np.arange(max(0, cursor - self._slots + 1), cursor) % self._slots]
        ends = np.cumsum([x.shape[1] for x in self._columns.values()])[:-1]
        rows = dict(zip(self._columns, np.split(ring, ends, axis=1), strict=True))
        done, in_episode = (rows.pop(name).copy().view(np.int64).ravel() for name in ("step", "episode_step"))
        began = done - in_episode
        rows = {name: values[began == began[-1:]] for name, values in (rows | {"step": done + 1}).items()}
        if len(ring) and not (np.abs(written) < MAX_STATE).all():
            rows = {name: np.concatenate([values, values[-1:]]) for name, values in rows.items()}
            rows["qpos"][-1], rows["qvel"][-1] = np.split(written, [self._sim.model.nq])
        return rows
