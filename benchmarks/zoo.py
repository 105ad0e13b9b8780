"""Trains each robot with `task=velocity task.robot=...` alone, scores it, and prints a table.

python benchmarks/zoo.py [ROBOT ...] [--keep DIR]

A robot is a name from the table, or any value of task.robot. With --keep, the runs stay in DIR, where a second call
finds them and continues. Every score is taken at steps of 5 ms or less, with all of the robot's colliders on.
"""

import argparse
import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

import unilab
from unilab.deploy.robustness import fine_physics
from unilab.robots.legged.randomization import PAYLOAD

ZOO = {
    "Go1": "menagerie:unitree_go1",
    "Go2": "menagerie:unitree_go2",
    "ANYmal-C": "menagerie:anybotics_anymal_c",
    "Barkour-vB": "menagerie:google_barkour_vb",
    "Spot": "menagerie:boston_dynamics_spot",
    "G1": "menagerie:unitree_g1",
    "T1": "menagerie:booster_t1",
    "Berkeley-Humanoid": "menagerie:berkeley_humanoid",
    "OP3": "menagerie:robotis_op3",
    "Cassie": "menagerie:agility_cassie",
}
STRESSES = {
    "nominal": {},
    "latency 10 ms": {"latency": 0.01},
    "latency 20 ms": {"latency": 0.02},
    "latency 30 ms": {"latency": 0.03},
    "friction 0.3": {"friction": 0.3},
    "payload 15%": {"payload": 0.15},
    "motors 80%": {"strength": 0.8},
    "pushes": {"push": 0.6},
    "all, mildly": {"latency": 0.01, "friction": 0.5, "payload": 0.05, "strength": 0.9, "push": 0.3},
}
COLUMNS = {
    "robot": "{robot}",
    "env steps": "{env_steps_millions:.1f} M",
    "time": "{minutes:.1f} min",
    "top speed, m/s": "{top_speed:g}",
    "error, m/s": "{error:.3f}",
    "of the commanded speed": "{share:.0%}",
    "episodes that fall": "{falls:.1%}",
    "stressed: error, m/s": "{stressed_error:.3f}",
    "stressed: trials that fall": "{stressed_falls:.1%}",
    "foot lift, cm": "{lift_cm:.1f}",
    "feet down": "{feet_down:.1%}",
    "drift, cm": "{drift_cm:.1f}",
    "drift under 5 cm": "{still:.0%}",
    "sway, cm": "{sway_cm:.1f}",
    "recover and set off": "{recover:.0%}",
    "mild: error, m/s": "{mild_error:.3f}",
    "mild: episodes that fall": "{mild_falls:.1%}",
    "mild: drift under 5 cm": "{mild_still:.0%}",
}


def train(robot: str, folder: Path, backend: str) -> Any:
    if folder.exists():
        return unilab.train(resume=folder, backend=backend)
    return unilab.train("velocity", {"robot": robot}, run_dir=folder, backend=backend)


def walking(run: Path, options: dict[str, Any], backend: str) -> dict[str, float]:
    """As `unilab eval RUN episodes=200 env.seed=1` with those options."""
    metrics = unilab.evaluate(run, 200, options, seed=1, backend=backend)["metrics"]
    return {"error": metrics["tracking_error"], "yaw_error": metrics["yaw_error"], "falls": metrics["terminated"]}


def stressed(run: Path, options: dict[str, Any], backend: str, trials: int = 20) -> dict[str, Any]:
    """Each of `STRESSES` in place of the randomisation, for 12 s, with a new command and a push every 4 s.

    The driven joints keep a twentieth of their damping. A push is a share of the top speed, in any direction.
    """
    options, generator = options | {"push_speed": 0, "command_seconds": 4}, torch.Generator().manual_seed(0)
    figures = {}
    for name, stress in STRESSES.items():
        env, policy = unilab.load(run, options, num_envs=trials, seed=1, backend=backend, randomize=fixed(run, stress))
        task, sim, errors = env.task, env.sim, []
        fell, period = torch.zeros(trials, dtype=torch.bool, device=sim.device), round(4 / env.dt)
        for step in range(3 * period):
            if step % period == period // 2:
                angle = 2 * math.pi * torch.rand(trials, 1, generator=generator)
                kick = torch.nn.functional.pad(torch.cat([angle.cos(), angle.sin()], dim=1), (0, 4)).to(sim.device)
                kick *= stress.get("push", 0) * task.forward_speed[1]
                sim.write("qvel", sim.joint(task.root).qvel + kick, ~fell, joint=task.root)
            fell |= env.step(policy(env.get_observations())).terminated.to(sim.device)
            errors.append((task.command - sim.sensor("velocity"))[~fell, :2].norm(dim=1))
        figures[name] = float(torch.cat(errors).mean()), float(fell.float().mean())
        env.close()
    error, falls = torch.tensor(list(figures.values())).mean(dim=0).tolist()
    return {"stressed_error": error, "stressed_falls": falls, "stresses": figures}


def mild(run: Path, options: dict[str, Any], backend: str) -> dict[str, float]:
    """No latency, payload or bias: friction within 30% of the model's, gains and masses within 10%, soft pushes."""
    entries = config_of(run)["env"]["randomize"]
    kept = [x for x in entries if x["field"] == "body_ipos" or tuple(x["range"]) == (0.9, 1.1)]
    kept += [x | {"op": "scale", "range": (0.7, 1.3)} for x in entries if x["field"] == "geom_friction"]
    options = options | {"randomize": kept, "push_speed": 0.3, "sensor_bias": 0}
    return {f"mild_{key}": x for test in (walking, standing) for key, x in test(run, options, backend).items()}


def fixed(run: Path, stress: dict[str, float]) -> list[unilab.Randomize]:
    """That stress, on the soles, joints and trunk that the run's own randomisation names."""
    usual = {(x["field"], x["op"]): x for x in config_of(run)["env"]["randomize"]}
    strength = stress.get("strength", 1.0)
    values = {
        ("actuator_delay", "set"): stress.get("latency"),
        ("geom_friction", "set"): stress.get("friction"),
        ("body_mass", "add"): stress.get("payload", 0) * usual["body_mass", "add"]["range"][1] / PAYLOAD[1],
        ("dof_damping", "scale"): 0.05,
    }
    drives = "actuator_gainprm", "actuator_biasprm", "actuator_forcerange", "jnt_actfrcrange"
    values |= {(field, "scale"): strength for field in drives}
    return [unilab.Randomize(**usual[key] | {"range": (x, x)}) for key, x in values.items() if x and key in usual]


def config_of(run: Path) -> dict[str, Any]:
    return torch.load(max(run.glob("checkpoint_*.pt")), weights_only=True)["config"]


def standing(run: Path, options: dict[str, Any], backend: str, robots: int = 100) -> dict[str, float]:
    """Each robot walks on a random command, is told to stop, is kicked, and is sent ahead.

    From 2 s after the stop until 12 s, this counts the steps in which all its feet touch. Its drift is how far its
    base has moved by the end of that time, and its sway the furthest that it was in between.
    """
    env, policy = unilab.load(
        run, options | {"push_speed": 0}, num_envs=robots, seed=1, max_episode_seconds=60, backend=backend
    )
    task, sim, generator = env.task, env.sim, torch.Generator().manual_seed(0)
    fell = torch.zeros(robots, dtype=torch.bool, device=sim.device)

    def play(command: torch.Tensor, seconds: float) -> dict[str, torch.Tensor]:
        task.steer(command)
        rows = []
        for _ in range(round(seconds / env.dt)):
            fell.logical_or_(env.step(policy(env.get_observations())).terminated.to(sim.device))
            row = {name: sim.sensor(name).clone() for name in ("position", "velocity", "foot0_position")}
            rows.append(row | {"down": task.contacts.touching.all(dim=1)})
        return {name: torch.stack([row[name] for row in rows]).cpu() for name in rows[0]}

    low, high = task.command_ranges.cpu().T
    mean_speed = torch.lerp(low, high, torch.rand(10**6, 3, generator=generator))[:, :2].norm(dim=1).mean()
    commands, stops_at = torch.lerp(low, high, torch.rand(robots, 3, generator=generator)), torch.arange(robots) % 10
    play(commands, 2.0)
    foot = play(commands, 2.0)["foot0_position"][..., 2]
    turn_steps = math.ceil(task.gait_seconds / 10 / env.dt)
    for turn in range(10):  # so that they stop at every point of a stride
        play(commands * (stops_at > turn)[:, None], turn_steps * env.dt)
    after = play(torch.zeros(3), 12.0)
    since_stop = (10 - stops_at) * turn_steps
    window = round(2.0 / env.dt) - since_stop + torch.arange(round(10.0 / env.dt) + 1)[:, None], torch.arange(robots)
    moved = (after["position"][window] - after["position"][window][0])[..., :2].norm(dim=2)
    is_still = (moved[-1] < 0.05) & ~fell.cpu()

    kick = torch.nn.functional.pad(0.3 * (2 * torch.rand(robots, 2, generator=generator) - 1), (0, 4)).to(sim.device)
    sim.write("qvel", sim.joint(task.root).qvel + kick, torch.ones_like(fell), joint=task.root)
    play(torch.zeros(3), 3.0)
    ahead = 0.5 * float(high[0])
    speed = play(torch.tensor([ahead, 0, 0]), 4.0)["velocity"][100:, :, 0].mean(dim=0)
    env.close()
    return {
        "top_speed": float(high[0]),
        "mean_speed": float(mean_speed),
        "lift_cm": 100 * float((foot.amax(dim=0) - foot.amin(dim=0)).median()),
        "feet_down": float(after["down"][window].float().mean()),
        "drift_cm": 100 * float(moved[-1].median()),
        "sway_cm": 100 * float(moved.amax(dim=0).median()),
        "still": float(is_still.float().mean()),
        "recover": float((~fell.cpu() & (speed > 0.5 * ahead)).float().mean()),
    }


def score(name: str, run: Any, backend: str) -> dict[str, Any]:
    options = fine_physics(config_of(run.dir))
    row = {key: x for test in (walking, stressed, standing, mild) for key, x in test(run.dir, options, backend).items()}
    cost = {"env_steps_millions": run.env_steps / 1e6, "minutes": run.history[-1]["seconds"] / 60}
    return {"robot": name, **cost, **row, "share": row["error"] / row["mean_speed"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("robots", nargs="*", metavar="ROBOT", help=f"by default {', '.join(ZOO)}")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--keep", type=Path, metavar="DIR")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.robots or ZOO:
            run = train(ZOO.get(name, name), Path(args.keep or scratch, re.sub(r"[^\w-]", "_", name)), args.backend)
            rows.append(score(name, run, args.backend))
            print(f"| {' | '.join(cell.format(**rows[-1]) for cell in COLUMNS.values())} |", flush=True)
            if args.json:
                args.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
