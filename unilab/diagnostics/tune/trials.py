"""Judges a variant of a model against the original: does it stay stable, how far does it drift, how fast is it?"""

import time
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch, SimulationError

from unilab.backends.base import MAX_STATE
from unilab.backends.registry import create_backend
from unilab.diagnostics.model_task import at_rest, control_reach, gentle_reach
from unilab.errors import CapacityError

MAX_DRIFT = {"metres": 0.02, "radians": 0.05}
DRIFT_SECONDS = 0.5
_STRESS_SECONDS = 3.0
_ROLLOUTS = 8


@dataclass
class _Motion:
    """Each (periods, rollouts, ...)."""

    qpos: np.ndarray
    xpos: np.ndarray
    peak_speed: float
    """Infinite if it blew up."""


class Baseline:
    """All variants get the same controls, each held for `period`. Drift and stability are taken in double precision."""

    def __init__(self, original: mujoco.MjModel, backend: str, device: torch.device) -> None:
        self.original, self._backend, self._device = original, backend, device
        self.period = original.opt.timestep * max(1, round(0.02 / original.opt.timestep))
        self._rest = at_rest(original)
        self._gentle = [self._controls(DRIFT_SECONDS, gentle_reach(original), seed) for seed in (0, 1)]
        self._violent = self._controls(_STRESS_SECONDS, control_reach(original), seed=2)
        self._references = [self._roll(original, controls) for controls in self._gentle]
        self._stressed = self._roll(original, self._violent)
        self.original_is_stable = all(x.peak_speed < MAX_STATE for x in (*self._references, self._stressed))

    def drift(self, model: mujoco.MjModel, fresh_controls: bool = False) -> dict[str, float]:
        """The furthest that any body moves, and any joint turns, from where the original has it."""
        motion, reference = self._roll(model, self._gentle[fresh_controls]), self._references[fresh_controls]
        if motion.peak_speed == np.inf:
            return dict.fromkeys(MAX_DRIFT, np.inf)
        kinds, turns = mujoco.mjtJoint, [0.0]
        for kind, start in zip(model.jnt_type, model.jnt_qposadr, strict=True):
            if kind == kinds.mjJNT_HINGE:
                turns.append(np.abs(motion.qpos - reference.qpos)[..., start].max())
            elif kind != kinds.mjJNT_SLIDE:
                quat = slice(first := start + 3 * (kind == kinds.mjJNT_FREE), first + 4)
                overlap = np.abs((motion.qpos[..., quat] * reference.qpos[..., quat]).sum(axis=2)).min()
                turns.append(2 * np.arccos(min(1.0, overlap)))
        return {
            "metres": float(np.linalg.norm(motion.xpos - reference.xpos, axis=3).max()),
            "radians": float(max(turns)),
        }

    def is_stable(self, model: mujoco.MjModel) -> bool:
        """Under random controls over their whole range, it neither blows up nor moves far faster than the original."""
        return self._roll(model, self._violent).peak_speed < min(MAX_STATE, 1 + 3 * self._stressed.peak_speed)

    def touched(self) -> tuple[set[tuple[int, int]], dict[str, int]]:
        """The pairs of geoms that met in any of the original's rollouts, and the most that it needed of each buffer."""
        model, pairs, peaks = self.original, set(), {"contacts": 0, "rows": 0, "bytes": 0}
        data = mujoco.MjData(model)
        for motion in (*self._references, self._stressed):
            for data.qpos[:] in motion.qpos.reshape(-1, model.nq):
                mujoco.mj_forward(model, data)
                pairs |= set(map(tuple, np.sort(data.contact.geom).tolist()))
                used = {"contacts": data.ncon, "rows": data.nefc, "bytes": data.maxuse_arena}
                peaks = {name: max(peak, used[name]) for name, peak in peaks.items()}
        return pairs, peaks

    def real_time_factor(self, model: mujoco.MjModel, seconds: float, **options: Any) -> float:
        """Simulated seconds per second over all envs, in the best of the rounds that fit in `seconds`.

        Zero if it diverges or overflows there.
        """
        count = 4096 if self._device.type == "cuda" else 2 * _ROLLOUTS
        backend = create_backend(self._backend, model, count, self._device, **options)
        waves = np.tile(self._gentle[0], (1, count // _ROLLOUTS, 1))
        controls = torch.tensor(waves, dtype=torch.float32, device=backend.device)
        everyone = torch.ones_like(backend.diverged)
        rounds: list[float] = []
        while len(rounds) < 2 or sum(rounds) < seconds:
            backend.reset(everyone)
            for name in ("qpos", "qvel", "act"):
                start = torch.tensor(getattr(self._rest, name), dtype=torch.float32, device=backend.device)
                backend.write(name, start.expand(count, -1), everyone)
            began = time.perf_counter()
            try:
                for ctrl in controls:
                    backend.step_tensor(ctrl, self._substeps(model))
            except CapacityError:
                return 0.0
            if (backend.diverged | backend.overflow).any():  # which also waits for the device
                return 0.0
            rounds.append(time.perf_counter() - began)
        return float(count * len(controls) * self.period / min(rounds))

    def _substeps(self, model: mujoco.MjModel) -> int:
        return round(self.period / model.opt.timestep)

    def _controls(self, seconds: float, reach: np.ndarray, seed: int) -> np.ndarray:
        """A sine wave of up to 3 Hz for each control. The first rollout holds still."""
        rng, shape = np.random.default_rng(seed), (_ROLLOUTS, self.original.nu)
        times = self.period * np.arange(max(1, round(seconds / self.period)))[:, None, None]
        waves = np.sin(2 * np.pi * rng.uniform(-3, 3, shape) * times) * (np.arange(_ROLLOUTS) > 0)[:, None]
        return self._rest.ctrl + reach * waves

    def _roll(self, model: mujoco.MjModel, controls: np.ndarray) -> _Motion:
        batch, frames, peak = Batch(model, _ROLLOUTS, persistent=True), [], 0.0
        qpos, xpos = batch.bind("qpos"), batch.bind("xpos")
        batch.reset(keyframe=0 if model.nkey else -1)
        for batch.ctrl in controls:
            try:
                batch.step(nstep=self._substeps(model), stage=mujoco.mjtStage.mjSTAGE_POS)
                peak = np.inf if batch.warning[:, :, 1].any() else max(peak, np.abs(batch.qvel).max(initial=0))
            except SimulationError:
                peak = np.inf
            frames.append((qpos.copy(), xpos.copy()))
            if peak == np.inf:
                break
        return _Motion(np.array([x for x, _ in frames]), np.array([x for _, x in frames]), float(peak))
