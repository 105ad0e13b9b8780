"""`unilab.identify`: a robot's model, with its drives fitted to logs of the real one."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypedDict

import mujoco
import numpy as np

from unilab.common.files import output_path, refusing_long_paths, write_file
from unilab.deploy.fitting import Fit
from unilab.deploy.log_replay import KINDS, MAX_DELAY, STICKING, Replay, Stretch, Variant
from unilab.deploy.logs import Log, read_logs
from unilab.deploy.pictures import draw_fit
from unilab.env.scene import silence_mujoco
from unilab.errors import ConfigError
from unilab.robots import actuators, anatomy, arms, editing, records
from unilab.robots.drives import can_be_servo
from unilab.robots.loading import read_robot
from unilab.robots.motors import LINEAR, SHORTEST_STEP
from unilab.robots.names import PerJoint, per_joint

_HELD_OUT, _MAX_HELD_OUT = 0.2, 30.0  # the share in the middle of each log that is not fitted, and its most seconds
_STRETCH_SECONDS = 3.0
_WORK, _MIN_STRETCHES = 3e6, 8  # joints times physics steps, in all the rollouts of one step of the fit
_DETERMINED = 0.2  # the largest standard deviation, as a share of the value
_PLOT_SECONDS = 15.0


class Identified(TypedDict):
    path: str
    plot: str
    error_before: float
    """The RMS error in the positions, in rad, on what was not fitted."""
    error_after: float
    joints: dict[str, dict[str, float]]
    """Each one's values, and its own two errors."""
    delay: float
    sticks: bool
    """Dry friction fits better if it holds a joint still, and does not let it creep as MuJoCo's usually does."""
    undetermined: list[str]
    """As "JOINT.kp", or "delay"."""
    determined_sums: list[str]
    """The joints of which the logs determine kd plus damping, but not each."""


@refusing_long_paths()
def identify(
    robot: str | os.PathLike[str],
    log: str | os.PathLike[str],
    out: str | os.PathLike[str] = "fitted.xml",
    *,
    kp: PerJoint | None = None,
    kd: PerJoint | None = None,
    on_progress: Callable[[int, int], object] | None = None,
) -> Identified:
    """Fit gains, damping, dry friction, armature and a delay to logs, as `unilab identify` does.

    Args:
        robot: An MJCF or URDF file, or `menagerie:NAME`.
        log: A CSV file, or a folder of them, taken with the base fixed and upright, and touching nothing.
        out: The fitted model. A plot goes beside it.
        kp, kd: The gains that the drives were sent, if you know them: one number, or numbers by regular expression.
        on_progress: It gets the steps of the fit that are done, and the most that there can be.
    """
    path, spec = output_path("out", os.fspath(out), ".xml"), read_robot(os.fspath(robot))
    if path.exists() and (source := Path(robot).expanduser()).exists() and path.samefile(source):
        raise ConfigError(f"out={out} would overwrite the robot's own model. Name another file.")
    stock = editing.compile_with_names(spec)
    groups = {
        x: ids for root in anatomy.driven_roots(stock) for x, ids in anatomy.actuators_by_joint(stock, root).items()
    }
    groups = {x: ids for x, ids in groups.items() if all(can_be_servo(stock, one) for one in ids)}
    ranges = {stock.joint(x).name: tuple(stock.jnt_range[x]) if stock.jnt_limited[x] else (-1e6, 1e6) for x in groups}
    logs = read_logs(Path(log).expanduser(), ranges)
    joints = logs[0].joints
    before, servos = _with_servos(spec, stock, {x: groups[stock.joint(x).id] for x in joints})
    model, qpos = _on_a_stand(spec)
    limbs = [
        min(x for x in anatomy.lineage(model, model.joint(name).bodyid[0]) if model.body_jntnum[x]) for name in joints
    ]
    rollouts = len(KINDS) * max(map(limbs.count, limbs)) + 2
    fitted, held_out = _split(logs, int(_WORK * model.opt.timestep / _STRETCH_SECONDS / model.nv / rollouts))
    start = _above_zero(before, model, joints)
    known = np.full(start.values.shape, math.nan)
    for row, (name, given) in enumerate({"kp": kp, "kd": kd}.items()):
        known[row] = list(per_joint(given, dict.fromkeys(joints, math.nan), name).values())
    if (known[0] <= 0).any() or (known < 0).any() or np.isinf(known).any():
        raise ConfigError(f"kp={kp} must be above zero, and kd={kd} at least zero.")
    start = start._replace(values=np.where(np.isnan(known), start.values, known))
    silence_mujoco()
    fit = Fit(Replay(model, qpos, fitted), start, ~np.isnan(known), limbs, on_progress or (lambda *_: None))
    deviations, of_sums, of_delay = fit.uncertainty()
    # MuJoCo delays by one step at least.
    steps = fit.variant.delay / model.opt.timestep
    after = fit.variant._replace(delay=float(f"{model.opt.timestep * (steps if steps > 1 else round(steps)):.4g}"))
    checks = [Replay(model, qpos, [x]) for x in held_out]
    squares = [np.nanmean(np.concatenate([x.errors(y) for x in checks]) ** 2, axis=0) for y in (before, after)]
    _plot(max(checks, key=lambda x: np.nanstd(x.errors(before))), before, after, path.with_suffix(".png"))
    _write(spec, servos, after, path)
    rows = zip(joints, np.r_[after.values, np.sqrt(squares)].T.tolist(), strict=True)
    open_ = deviations > _DETERMINED
    return Identified(
        path=str(path),
        plot=str(path.with_suffix(".png")),
        error_before=math.sqrt(squares[0].mean()),
        error_after=math.sqrt(squares[1].mean()),
        joints={name: dict(zip((*KINDS, "error_before", "error_after"), row, strict=True)) for name, row in rows},
        delay=after.delay,
        sticks=after.sticks,
        undetermined=[f"{joints[j]}.{KINDS[k]}" for j, k in np.argwhere(open_.T)] + ["delay"] * (of_delay > 0.01),
        determined_sums=[x for j, x in enumerate(joints) if open_[1:3, j].any() and of_sums[j] <= _DETERMINED],
    )


def _with_servos(
    spec: mujoco.MjSpec, model: mujoco.MjModel, groups: dict[str, list[int]]
) -> tuple[Variant, dict[str, mujoco.MjsActuator]]:
    """Leave one plain position servo on each of these joints. Returns its values, and the servos."""
    elements, data, columns, servos = list(spec.actuators), mujoco.MjData(model), [], {}
    mujoco.mj_fwdPosition(model, data)
    for name, ids in groups.items():
        main, joint, gains = actuators.main_actuator(model, ids), model.joint(name), arms.gains(model, data, ids)
        if not actuators.is_servo(model, main) and spec.option.integrator == mujoco.mjtIntegrator.mjINT_EULER:
            spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        actuators.convert(elements[main], model, main, *gains)
        for spare in set(ids) - {main}:
            elements[spare].gainprm[:3] = elements[spare].biasprm[:3] = 0
        servos[name] = elements[main]
        columns.append([*gains, joint.damping[0], joint.frictionloss[0], joint.armature[0]])
    return Variant(np.transpose(columns), min(MAX_DELAY, max(x.delay for x in servos.values()))), servos


def _on_a_stand(spec: mujoco.MjSpec) -> tuple[mujoco.MjModel, np.ndarray]:
    """With no free joint, contact or delay. Also its default pose."""
    whole, spec = spec.compile(), spec.copy()
    is_free = np.repeat(whole.jnt_type == mujoco.mjtJoint.mjJNT_FREE, np.diff([*whole.jnt_qposadr, whole.nq]))
    for element in (*spec.keys, *spec.sensors, *(x for x in spec.joints if x.type == mujoco.mjtJoint.mjJNT_FREE)):
        spec.delete(element)
    for actuator in spec.actuators:
        actuator.delay = actuator.nsample = 0
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
    return spec.compile(), (whole.key_qpos[0] if whole.nkey else whole.qpos0)[~is_free]


def _above_zero(variant: Variant, model: mujoco.MjModel, joints: Sequence[str]) -> Variant:
    """The fit works in factors, so what the model lacks starts from a value that is small for its joint."""
    inertia, kp = np.array([1 / model.joint(x).invweight0[0] for x in joints]), variant.values[0]
    damper = 0.1 * np.sqrt(kp * inertia)
    return variant._replace(
        values=np.where(variant.values > 0, variant.values, [kp, damper, damper, 2e-3 * kp, inertia / 4])
    )


def _split(logs: Sequence[Log], most: int) -> tuple[list[Stretch], list[Stretch]]:
    """Short stretches to fit, spread over all in which something moves, and each log's middle to check on."""
    fitted, held_out = [], []
    for log in logs:
        half = min(_HELD_OUT * log.time[-1], _MAX_HELD_OUT) / 2
        first, last = log.time[-1] / 2 - half, log.time[-1] / 2 + half
        for start, end in ((0, first), (last, log.time[-1])):
            edges = log.time.searchsorted(np.linspace(start, end, math.ceil((end - start) / _STRETCH_SECONDS) + 1))
            fitted += [Stretch(log, slice(*x)) for x in itertools.pairwise(edges.tolist()) if x[1] - x[0] > 3]
        if (rows := slice(*log.time.searchsorted([first, last]).tolist())).stop > rows.start:
            held_out.append(Stretch(log, rows))
    if not held_out:
        raise ConfigError(f"{logs[0].path} has a long gap in its middle. Give each recording its own file.")
    if not (fitted := [x for x in fitted if np.ptp(x.log.targets[x.rows], axis=0).any()]):
        raise ConfigError("Hardly any target changes in the logs. Log the robot while it moves.")
    chosen = np.unique(np.linspace(0, len(fitted) - 1, max(most, _MIN_STRETCHES)).round())
    return [fitted[int(x)] for x in chosen], held_out


def _plot(replay: Replay, before: Variant, after: Variant, path: Path) -> None:
    ((log, rows),) = replay.stretches
    shown = log.time[rows] < log.time[rows.start] + _PLOT_SECONDS
    curves = {"target": log.targets[rows], "logged": log.positions[rows]}
    curves |= {"before": replay.positions(before)[0], "after": replay.positions(after)[0]}
    draw_fit(log.time[rows][shown], {name: x[shown] for name, x in curves.items()}, log.joints, path)


def _write(spec: mujoco.MjSpec, servos: dict[str, mujoco.MjsActuator], fitted: Variant, path: Path) -> None:
    for (name, servo), (kp, kd, damping, friction, armature) in zip(servos.items(), fitted.values.T, strict=True):
        joint = spec.joint(name)
        servo.gainprm[0], servo.biasprm[1:3] = kp, (-kp, -kd)
        joint.damping[0], joint.frictionloss, joint.armature = damping, friction, armature
        if fitted.sticks:
            joint.solimp_friction[:2] = STICKING
        servo.delay, servo.interp = fitted.delay, LINEAR if fitted.delay else 0
        servo.nsample = math.ceil(fitted.delay / min(SHORTEST_STEP, spec.option.timestep))
        records.mark_fitted(spec, name)
    try:
        editing.move_beside(spec, path)
        write_file(path, spec.to_xml().encode())
    except ValueError as error:
        raise ConfigError(f"Cannot write {path}: {error}. Choose a place beside the model with out=FILE.") from None
