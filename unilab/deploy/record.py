"""`unilab.record`: a policy's rollouts, as arrays with names and units. docs/sim-to-real.md gives the format."""

import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.common.files import in_run, output_path, refusing_long_paths, write_file
from unilab.common.memory import require_memory
from unilab.deploy.hardware import Hardware
from unilab.deploy.policy_metadata import input_name, policy_metadata
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.errors import ConfigError
from unilab.learning.policy import Policy, load
from unilab.learning.runs.checkpoint import RunPath
from unilab.robots.drives import drives

RECORDING_VERSION = 1
_UNITS = {"position": ("rad", "m"), "velocity": ("rad/s", "m/s"), "torque": ("N m", "N"), "raw": (None, None)}
_FREE = {"qpos": ("x", "y", "z", "qw", "qx", "qy", "qz"), "qvel": ("vx", "vy", "vz", "wx", "wy", "wz")}
_FREE_UNITS = {"qpos": ("m",) * 3 + ("1",) * 4, "qvel": ("m/s",) * 3 + ("rad/s",) * 3}


@refusing_long_paths()
def record(
    run: RunPath,
    out: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    task_options: Mapping[str, Any] | None = None,
    *,
    task: str | type[Task] | Task | None = None,
    trust_code: bool = False,
    **cfg: Any,
) -> Path:
    """Write rollouts of a run's policy, as `unilab record` does, by default to rollouts.npz in its folder.

    By default it takes 16 envs, for as many `steps` as an episode may last. The other arguments are as for `load`.
    """
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise ConfigError(f"steps={steps!r} must be a whole number above zero.")
    path = output_path("out", os.fspath(out), ".npz") if out else None
    env, policy = load(run, task_options, task=task, trust_code=trust_code, **{"num_envs": 16} | cfg)
    path = path or output_path("out", str(in_run(run, "rollouts.npz")), ".npz")
    with env:
        hardware = Hardware(env.sim.model) if drives(env.sim.model) else None
        arrays = _rollouts(env, policy, hardware, steps or stepper_of(env).segments.max_steps)
        metadata = _metadata(env, hardware) | {"iteration": policy.iteration}
    np.savez(data := io.BytesIO(), allow_pickle=False, metadata=json.dumps(metadata), **arrays)
    write_file(path, data.getvalue())
    return path


@torch.no_grad()
def _rollouts(env: TorchEnv, policy: Policy, hardware: Hardware | None, steps: int) -> dict[str, np.ndarray]:
    sim, arrays = env.sim, dict[str, np.ndarray]()
    torques = sim.qfrc_actuator.cpu  # asking for it has the backend keep it
    env.task.before_evaluation(sim)
    obs, _ = env.reset()
    for step in range(steps):
        row: dict[str, Tensor] = {"time": sim.episode_step * env.dt, "qpos": sim.qpos.clone(), "qvel": sim.qvel.clone()}
        row |= {f"obs/{group}": x for group, x in obs.items()} | {"action": policy(obs)}
        obs, row["reward"], row["terminated"], row["truncated"], info = env.step(row["action"])
        policy.reset(row["terminated"] | row["truncated"])
        row |= {f"metric/{name}": x for name, x in info["metrics"].items()}
        row = {name: x.cpu() for name, x in row.items()}
        if hardware:
            row |= hardware.read(row["qpos"], row["qvel"]) | {"joint_torques": torques()[:, hardware.velocities]}
            row["targets"] = hardware.targets(stepper_of(env).segments.ctrl.cpu())
        if not arrays:
            require_memory(
                env.num_envs, 3 * steps * sum(x[0].nbytes for x in row.values()), torch.device("cpu"), "steps"
            )
            arrays = {name: np.empty((steps, *x.shape), x.numpy().dtype) for name, x in row.items()}
        for name, values in row.items():
            arrays[name][step] = values.numpy()
    return arrays


def _metadata(env: TorchEnv, hardware: Hardware | None) -> dict[str, Any]:
    model, groups = env.sim.model, list(env.layout.shapes)
    described = policy_metadata(env, groups)
    columns: dict[str, list[tuple[str, str | None]]] = {"qpos": [], "qvel": []}
    for joint in map(model.joint, range(model.njnt)):
        kind, name = mujoco.mjtJoint(joint.type[0]), joint.name or f"joint{joint.id}"
        for field, quantity in {"qpos": "position", "qvel": "velocity"}.items():
            parts = [(f"{name}.{x}", unit) for x, unit in zip(_FREE[field], _FREE_UNITS[field], strict=True)]
            scalar = [(name, _UNITS[quantity][kind == kind.mjJNT_SLIDE])]
            columns[field] += {kind.mjJNT_FREE: parts, kind.mjJNT_BALL: parts[3:]}.get(kind, scalar)
    if hardware:
        slides = {model.joint(x).name: int(model.jnt_type[x] == mujoco.mjtJoint.mjJNT_SLIDE) for x in drives(model)}
        for key, quantity in {"positions": "position", "velocities": "velocity", "torques": "torque"}.items():
            columns[f"joint_{key}"] = [(name, _UNITS[quantity][slide]) for name, slide in slides.items()]
        kinds = zip(slides.items(), hardware.describe()["target_kinds"], strict=True)
        columns["targets"] = [(name, _UNITS[kind][slide]) for (name, slide), kind in kinds]
    if hardware and hardware.base:
        columns |= {"gyro": [(x, "rad/s") for x in "xyz"], "quat": [(x, "1") for x in "wxyz"]}
    columns["action"] = [(x, "1") for x in described["action_names"] or map(str, range(env.num_actions))]
    return {
        "format_version": RECORDING_VERSION,
        "control_period": env.dt,
        "names": {key: [name for name, _ in x] for key, x in columns.items()},
        "units": {"time": "s"} | {key: [unit for _, unit in x] for key, x in columns.items()},
        "observations": {group: described["observations"][input_name(group)] for group in groups},
        "history": dict(env.layout.history),
        "task_settings": described["task_settings"],
    }
