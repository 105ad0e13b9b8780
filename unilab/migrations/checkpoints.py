"""A checkpoint of any released version."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unilab.errors import ConfigError
from unilab.migrations import sac

CHECKPOINT_VERSION = 3

Settings = dict[str, Any]

_MOVED_MODULES = {
    b"unilab.env.config": b"unilab.config.env",
    b"unilab.tasks.legged.robot": b"unilab.tasks.parts",
}


def migrated(checkpoint: dict[str, Any], version: int, folder: Path) -> dict[str, Any]:
    """`folder` is the one that it is in."""
    checkpoint = _from_version_1(checkpoint, folder) if version < 2 else checkpoint
    return _from_version_2(checkpoint) if version < 3 else checkpoint


def _from_version_1(checkpoint: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Its layout, model and code were in the run's folder. PPO's state was rsl_rl's, as SAC's also is in version 2."""
    config, learner, ranks = checkpoint["config"], checkpoint["learner"], checkpoint["ranks"]
    try:
        record = json.loads((folder / "run.json").read_bytes())
        files = {
            x: (folder / x).read_bytes() for x in ("model.mjb.gz", "model.mjz", "task.py") if (folder / x).exists()
        }
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"A checkpoint of version 1 needs the rest of its run, and {folder} is damaged or is not that run: "
            f"{error}. Put the checkpoint back, or restore the run from a copy."
        ) from None
    if config["algo"]["name"] != "sac":
        learner = ppo_state_from_rsl_rl(learner)
        ranks = [rank | {"learner": {role: _memory(x) for role, x in rank["learner"].items()}} for rank in ranks]
    terms, env = record["observations"], config["env"]
    layout = {
        "observations": terms,
        "history": dict.fromkeys(terms, 1) | {"policy": env["obs_history"]},
        "shapes": {group: [sum(widths.values())] for group, widths in terms.items()} | record["shapes"],
        "num_actions": record["num_actions"],
        "action_limit": None,  # it was not stored
        "dt": env["sim_dt"] * env["decimation"],  # run.json has that of the latest resume
    }
    weights = {"reward_weights": config["task"]["reward_weights"]}
    return checkpoint | {
        "layout": layout,
        "run": {key: record[key] for key in ("id", "versions", "needs_build")},
        "files": files,
        "history": [],
        "learner": learner,
        "ranks": [rank | {"env": rank["env"] | weights} for rank in ranks],
    }


def _from_version_2(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """There were no extensions. A setting that was added since gets the value that keeps the old behaviour."""
    config, learner, ranks = checkpoint["config"], dict(checkpoint["learner"]), checkpoint["ranks"]
    algo, former = _algo_of_version_2(config["algo"]), Settings()
    if _is_legged(config):
        former["void_depth"] = 0.0  # its policy saw a gap as level with the lowest ground
        former["wheels"] = []  # they were position servos
        if config["task"].keys() & {"command_seconds", "motion_fps"}:
            former["sensor_bias"] = 0.0
        if "motion_fps" in config["task"]:
            former |= {"odometry": False, "lead": None, "adapt": False, "drills": False, "mirror": False}
        if config["task"].keys() >= {"command_seconds", "gait_seconds"}:
            former |= {"can_stand": False, "speed_tolerance": 0.4, "foot_gap": 0.0}
            former["scan_grid"] = {"ahead": None, "left": None, "sees_movers": False}
        if terrain := config["task"]["terrain"]:
            sizes = {"stair_height": 0.12, "gap_width": 0.2, "box_height": 0.1, "margin": 1}
            config = config | {"task": config["task"] | {"terrain": sizes | terrain}}
    if config["task"].keys() >= {"full_state", "short_episodes_until"}:
        former["max_pitch"] = None
    if teacher := learner.get("teacher"):
        learner["teacher"] = teacher | {"algo": _algo_of_version_2(teacher["algo"])}
        is_sac, weights = teacher["algo"]["name"] == "sac", teacher["weights"]
        weights = (
            sac.actor_weights(weights, teacher["algo"], teacher["layout"])
            if is_sac
            else _with_counts_by_column(weights)
        )
        learner["teacher"]["weights"] = weights
    if algo["name"] in ("sac", "isac"):
        learner = sac.shared_state(learner, algo, checkpoint["layout"])
        ranks = [rank | {"learner": sac.own_state(rank["learner"], algo, checkpoint["layout"])} for rank in ranks]
    else:
        learner = learner_state_of_version_2(learner, algo["learning_rate"], bool(algo.get("desired_kl")))
        ranks = [rank | {"learner": _own_state_of_version_2(rank["learner"])} for rank in ranks]
    files = {name: _with_moved_modules(x) if name.endswith(".py") else x for name, x in checkpoint["files"].items()}
    sections = {key: _with_plain_draws(config[key]) for key in ("task", "env")}
    config = config | {"task": former | sections["task"], "env": sections["env"] | {"camera_near": None}, "algo": algo}
    return checkpoint | {"config": config, "learner": learner, "ranks": ranks, "files": files}


def _with_plain_draws(section: Settings) -> Settings:
    entries = section.get("randomize")
    return section | {"randomize": [x | {"shared": False, "log": False} for x in entries]} if entries else section


def _algo_of_version_2(algo: Settings) -> Settings:
    algo = algo | (sac.SETTINGS if "tau" in algo else {})
    return algo | {"extensions": []} | ({"symmetry": algo.get("symmetry", False)} if "clip" in algo else {})


def learner_state_of_version_2(learner: dict[str, Any], learning_rate: float, adapts: bool) -> dict[str, Any]:
    state = {key: _with_counts_by_column(x) if key != "teacher" else x for key, x in learner.items()}
    optimizer = state["optimizer_state_dict"]
    optimizer["given"] = torch.tensor([learning_rate, adapts], dtype=torch.float64)
    if "latest_actor_state_dict" in state:
        trained = {name: x for name, x in state["actor_state_dict"].items() if f"actor.{name}.step" in optimizer}
        state["Ema.average_state_dict"] = {name.replace(".", "/"): x for name, x in trained.items()}
    return state


def _with_counts_by_column(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A normaliser had one count for all."""
    counts = [name for name in weights if re.fullmatch(r"normalizers\.\d+\.count", name)]
    return weights | {x: weights[x].expand_as(weights[x.replace("count", "mean")]).clone() for x in counts}


def _own_state_of_version_2(own: dict[str, Any]) -> dict[str, Any]:
    buffers = {f"memory/{x}/{i}": part for x in ("actor", "critic", "teacher") for i, part in enumerate(own.get(x, ()))}
    buffers |= {f"teacher/{group}": frames for group, frames in own.get("frames", {}).items()}
    buffers |= {"teacher has begun": ~own["started"]} if "started" in own else {}
    return {"buffers": buffers, "attributes": {}}


def _with_moved_modules(code: bytes) -> bytes:
    for old, new in _MOVED_MODULES.items():
        code = re.sub(rb"\b%b\b" % re.escape(old), new, code)
    return code


def probably_inferred(config: Settings) -> Settings:
    """Version 1 did not record what was inferred. These are what `velocity` may have derived from other settings."""
    keys = ("sim_dt", "decimation", "height", "gait_seconds", "swing_height")
    return dict.fromkeys(key for key in keys if key in config["task"]) if _is_legged(config) else {}


def _is_legged(config: Settings) -> bool:
    return bool(config["task"].keys() >= {"robot", "feet", "pose", "height", "collisions", "keep_solver", "terrain"})


def history_from_events(folder: Path, iteration: int, env_steps: int) -> list[dict[str, float]]:
    """Version 1 kept its figures in TensorBoard's files alone."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of the events that each resume replaced
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    rows: dict[int, dict[str, float]] = {}
    for tag in events.Tags()["scalars"]:
        for point in events.Scalars(tag):
            rows.setdefault(point.step, {"env_steps": point.step})[tag] = point.value
    kept = [row for step, row in sorted(rows.items()) if step <= env_steps]
    return [{"iteration": number} | row for number, row in enumerate(kept, iteration - len(kept) + 1)]


def ppo_state_from_rsl_rl(saved: dict[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    parameters: dict[str, Tensor] = {}  # in the order in which the optimiser numbers them
    for role in ("actor", "critic"):
        weights = state[f"{role}_state_dict"] = _network(saved[f"{role}_state_dict"])
        parameters |= {f"{role}.{name}": x for name, x in weights.items() if not name.startswith("normalizers.")}
    old = saved["optimizer_state_dict"]
    optimizer = {"learning_rate": torch.tensor(old["param_groups"][0]["lr"])}
    for index, (name, x) in enumerate(parameters.items()):
        untrained = {"exp_avg": torch.zeros_like(x), "exp_avg_sq": torch.zeros_like(x), "step": torch.zeros(())}
        optimizer |= {f"{name}.{key}": value for key, value in old["state"].get(index, untrained).items()}
    return state | {"optimizer_state_dict": optimizer}


def _network(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    images: dict[str, int] = {}
    weights = {}
    for key, value in saved.items():
        part, _, name = key.partition(".")
        if part == "obs_normalizer":
            name, value = ("scale", value + sac.MIN_SCALE) if name == "_std" else (name.lstrip("_"), value)
            weights[f"normalizers.0.{name}"] = value.squeeze(0)
        elif part == "distribution":
            weights["log_std"] = value
        elif part == "cnns":
            group, layer, kind = name.rsplit(".", 2)
            weights[f"network.cnns.{images.setdefault(group, len(images))}.{layer}.{kind}"] = value
        else:
            weights["network." + re.sub(r"^rnn\.rnn\.(.*)_l0$", r"rnn.\1", key)] = value
    return weights


def _memory(saved: Tensor | tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
    """It had a leading axis for the layer, and was None before the first step."""
    return () if saved is None else tuple(x[0] for x in ([saved] if isinstance(saved, Tensor) else saved))
