"""`unilab.export`: a run's policy in one of three formats, or motions for its controller. See docs/export.md."""

import io
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
import yaml

from unilab.common.files import in_run, output_path, refusing_long_paths, write_file
from unilab.deploy import onnx_files, unitree
from unilab.deploy.policy_file import write_policy
from unilab.deploy.policy_metadata import cameras_in_use, meanings, shared_settings
from unilab.deploy.rehearsal import calm_controller, rehearse, require_same
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError, suggest
from unilab.learning.networks.models import Actor
from unilab.learning.policy import load_parts
from unilab.learning.runs.checkpoint import RunPath, open_checkpoint
from unilab.learning.runs.trust import trusting

Format = Literal["policy", "controller", "unitree", "reference"]

CONTROLLER_VERSION = 1
_AS_ON_A_ROBOT = {"num_envs": 1, "randomize": [], "action_delay": 0, "max_divergence_rate": 1}
_OF_A_MOTION = ("motion", "mirror", "max_episode_seconds")
_IN_ONNX = "ONNX computes it differently from torch, so write it another way"


@refusing_long_paths()
def export(
    run: RunPath,
    out: str | os.PathLike[str] | None = None,
    *,
    format: Format = "policy",
    task_options: Mapping[str, Any] | None = None,
    task: str | type[Task] | Task | None = None,
    trust_code: bool = False,
) -> Path:
    """Write the policy of a run or a checkpoint, by default into its folder.

    Args:
        out: A file, or for "unitree" a folder.
        format: "policy" is the network alone, and for a task with agents also a file for each, such as
            policy.front.onnx. "controller" goes from a robot's readings to its joint targets. "unitree" is the folder
            that Unitree's runtime reads. "reference" is an NPZ with the rows that a controller takes for each clip.
        task_options, task, trust_code: As for `load`.
    """
    return write_export(run, out, format, task, trust_code, task_options)[0]


def write_export(
    run: RunPath,
    out: str | os.PathLike[str] | None,
    format: str,
    task: str | type[Task] | Task | None,
    trust_code: bool,
    task_options: Mapping[str, Any] | None = None,
) -> tuple[Path, dict[str, Any]]:
    """Returns the path and the metadata."""
    if format not in get_args(Format):
        raise ConfigError(f"There is no format={format}. {suggest(format, get_args(Format))}")
    checkpoint, usual = open_checkpoint(run), in_run(run, format)
    if format == "unitree":
        path = _output_folder(Path(out or usual).expanduser())
    else:
        suffix = ".npz" if format == "reference" else ".onnx"
        path = output_path("out", os.fspath(out or usual.with_suffix(suffix)), suffix)
    with trusting(trust_code):
        settings = {"num_envs": 2} if format == "policy" else _AS_ON_A_ROBOT
        env, actor = load_parts(checkpoint, task_options, task, {"backend": "cpu"} | settings)
    writers = {
        "policy": write_policy,
        "controller": _write_controller,
        "unitree": _write_unitree,
        "reference": _write_reference,
    }
    with env:
        return path, writers[format](path, env, actor, {"iteration": checkpoint.iteration})


def _output_folder(path: Path) -> Path:
    existing = next(x for x in (path, *path.absolute().parents) if x.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise ConfigError(f"out={path} must be a folder, and {existing} is a file or is read-only. Choose another.")
    return path


def _write_controller(path: Path, env: TorchEnv, actor: Actor, metadata: dict[str, Any]) -> dict[str, Any]:
    controller, start = calm_controller(env, actor)
    steps, outputs = rehearse(env, controller), ("targets", "next_state")
    model = onnx_files.traced(controller, controller.inputs, outputs, "controller")
    run = onnx_files.runner(model)
    for number, step in enumerate(steps):
        got = dict(zip(outputs, run(step.inputs), strict=True))
        require_same(got, {name: step.results[name] for name in outputs}, number, _IN_ONNX)
    metadata = metadata | controller.hardware.describe() | cameras_in_use(env)
    metadata |= {
        "format_version": CONTROLLER_VERSION,
        "control_period": env.dt,
        "default_pose": start["joint_positions"][0].double().round(decimals=6).tolist(),
        "start": {name: x[0].double().round(decimals=6).tolist() for name, x in start.items()},
        "task_settings": shared_settings(env.task),
    }
    if further := set(controller.inputs) - {"state", *controller.hardware.read(env.sim.qpos, env.sim.qvel)}:
        metadata["observations"] = meanings(env, further)
    onnx_files.write(path, model, metadata)
    return metadata


def _write_unitree(folder: Path, env: TorchEnv, actor: Actor, metadata: dict[str, Any]) -> dict[str, Any]:
    controller, start = calm_controller(env, actor)
    unitree.require_expressible(controller)
    steps = rehearse(env, controller)
    policy = unitree.UnitreePolicy(env, controller, steps, start["joint_positions"])
    observations = list(policy.observations(steps))
    model = onnx_files.traced(policy, {"obs": observations[0]}, ["actions"], "policy")
    run, term, advice = onnx_files.runner(model), policy.action_term(), f"{unitree.LIMITS}. Use format=controller"
    for number, (obs, step) in enumerate(zip(observations, steps, strict=True)):
        targets = (term["offset"] + term["scale"] * run({"obs": obs})[0]).clamp(*term["clip"].T).float()
        try:
            require_same({"targets": targets}, {"targets": step.results["targets"]}, number, advice)
        except ConfigError:  # which term is it?
            with torch.no_grad():
                require_same(policy.step(obs), {x: step.results[x] for x in controller.terms}, number, advice)
            raise
    for name in ("exported", "params"):
        _output_folder(folder / name).mkdir(parents=True, exist_ok=True)
    onnx_files.write(folder / "exported/policy.onnx", model, metadata)
    text = yaml.safe_dump(settings := policy.settings(), sort_keys=False, default_flow_style=None)
    write_file(folder / "params/deploy.yaml", text.encode())
    return metadata | settings


def _write_reference(path: Path, env: TorchEnv, actor: Actor, metadata: dict[str, Any]) -> dict[str, Any]:
    playlist = env.task.playlist(env.sim)
    if not (playlist and playlist.inputs):
        raise ConfigError(
            f"format=reference is for motions, and {type(env.task).__name__} has none. Use format=controller."
        )
    with zipfile.ZipFile(contents := io.BytesIO(), "w") as archive:  # np.savez has names of its own, such as "file"
        # Rows hold feedforward targets, which suit only the robot and the gains that they were made for.
        settings = {key: x for key, x in shared_settings(env.task).items() if not key.startswith(_OF_A_MOTION)}
        archive.comment = json.dumps(settings).encode()
        for index, name in enumerate(playlist.seconds):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, playlist.inputs(index).numpy())
    write_file(path, contents.getvalue())
    return metadata | {"clips": list(playlist.seconds)}
