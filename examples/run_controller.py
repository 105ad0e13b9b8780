"""Runs any exported controller, with NumPy, onnxruntime and MuJoCo alone.

unilab train task=go1 run_dir=runs/go1 && unilab export runs/go1 format=controller
python examples/run_controller.py runs/go1/controller.onnx [scene.xml] --set command 0.5 0 0

A policy that was trained on a library of motions takes one with --motion, from `unilab export RUN format=reference`.
One from task=getup needs --get-up. The simulated robot then starts from one of the falls of its training.
For a real robot, replace `SimulatedRobot` with a class that has its `read` and `write`.
"""

import argparse
import json
import sys
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime

RAMP_SECONDS = 2.0  # to the first pose. Hold or hang a biped until then: it needs its policy to stand
MAX_TILT = 1.0  # rad, from how the base starts in training
MAX_AGE = 2  # control periods, of a reading


class SimulatedRobot:
    """The scene's own actuators give way to PD loops. Its base is held, and lowered, until the ramp is over."""

    def __init__(self, scene, meta, is_held=True):
        spec, self.meta, self.is_held = mujoco.MjSpec.from_file(str(scene)), meta, is_held and meta["base"]
        for element in (*spec.keys, *spec.sensors, *spec.actuators):
            spec.delete(element)
        for index, joint in enumerate(spec.joints):
            joint.name = joint.name or f"joint{index}"  # as unilab names them
        for name, limits in zip(meta["joints"], meta["torque_range"], strict=True):
            servo = spec.add_actuator(trntype=mujoco.mjtTrn.mjTRN_JOINT, target=name, gear=[1, 0, 0, 0, 0, 0])
            servo.set_to_position(kp=1)
            servo.ctrllimited, servo.forcelimited, servo.forcerange = False, bool(limits), limits or [0, 0]
        if spec.option.integrator == mujoco.mjtIntegrator.mjINT_EULER:
            spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        self.model = model = spec.compile()
        self.data, joints = mujoco.MjData(model), model.actuator_trnid[:, 0]
        self.angles, self.speeds = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        root = model.body(model.body_rootid[model.jnt_bodyid[joints[0]]]).jntadr[0]
        self.pose, self.twist = (
            self.data.qpos[model.jnt_qposadr[root] :][:7],
            self.data.qvel[model.jnt_dofadr[root] :][:6],
        )
        self.data.qpos[self.angles] = meta["default_pose"]
        if meta["base"]:
            self.pose[2:] = 10, *meta["start"]["quat"]
            mujoco.mj_kinematics(model, self.data)
            solid = np.flatnonzero(model.geom_contype | model.geom_conaffinity)
            own, ground = (solid[(model.body_weldid[model.geom_bodyid[solid]] > 0) == x] for x in (True, False))
            if not len(ground):
                sys.exit(f"{scene} has no floor. Name a scene that has one, or the run's model.mjz.")
            self.pose[2] -= min(mujoco.mj_geomDistance(model, self.data, a, b, 20, None) for a in own for b in ground)
            self.standing = self.pose.copy()
        self.data.qpos[self.angles] += (
            0.2 * is_held * (model.qpos0[self.angles] - meta["default_pose"])
        )  # as it was left

    def read(self):
        """The latest readings, and their age in s. A real robot's waits here for the next control period."""
        readings = {"joint_positions": self.data.qpos[self.angles], "joint_velocities": self.data.qvel[self.speeds]}
        return readings | ({"gyro": self.twist[3:], "quat": self.pose[3:]} if self.meta["base"] else {}), 0.0

    def write(self, targets, kp, kd):
        """Each drive is to apply kp * (target - position) - kd * velocity, and a wheel's kd * (target - velocity)."""
        model, data, gains = self.model, self.data, np.where(is_wheel(self.meta), kd, kp)
        model.actuator_gainprm[:, 0], model.actuator_biasprm[:, 1:3], data.ctrl[:] = gains, -np.c_[kp, kd], targets
        for _ in range(round(self.meta["control_period"] / model.opt.timestep)):
            if self.is_held and data.time < RAMP_SECONDS:
                self.pose[:], self.twist[:] = self.standing + 0.1 * (1 - data.time / RAMP_SECONDS) * np.eye(7)[2], 0
            mujoco.mj_step(model, data)


def is_wheel(meta):
    return np.equal(meta["target_kinds"], "velocity")


def danger(readings, age, meta, may_tilt=False):
    if not age <= MAX_AGE * meta["control_period"]:
        return f"a reading was {age:.3f} s old"
    if not all(np.isfinite(x).all() for x in readings.values()):
        return "a reading was not finite"
    if meta["base"] and not may_tilt and up(readings["quat"]) @ up(meta["start"]["quat"]) < np.cos(MAX_TILT):
        return "the robot tilted"
    return None


def up(quat):
    """The world's vertical, in the base's frame."""
    w, x, y, z = quat
    return np.array([2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)])


def run(robot, controller, meta, given, seconds, motion=(), gets_up=False):
    """Returns why it stopped early, if it did. However it ends, the drives are left damping."""
    kp, kd, pose, period = (np.array(meta[key]) for key in ("kp", "kd", "default_pose", "control_period"))
    state, ramp = (
        np.zeros(controller.get_inputs()[-1].shape, np.float32),
        0 if gets_up else round(RAMP_SECONDS / period),
    )
    try:
        for step in range(ramp + round(seconds / period)):
            readings, age = robot.read()
            if cause := danger(readings, age, meta, gets_up):
                return cause
            if step == 0:
                first = np.array(readings["joint_positions"])
            if step < ramp:
                targets = ~is_wheel(meta) * (first + (pose - first) * (1 - np.cos(np.pi * (step + 1) / ramp)) / 2)
            else:
                row = {"reference": motion[step - ramp]} if len(motion) else {}
                inputs = {name: np.float32(x)[None] for name, x in (given | row | readings).items()}
                (targets,), state = controller.run(["targets", "next_state"], inputs | {"state": state})
            if not np.isfinite(targets).all():
                return "a target was not finite"
            robot.write(targets, kp, kd)
        return None
    finally:
        robot.write(~is_wheel(meta) * pose, 0 * kp, kd)


def first_pose(row, meta):
    """A row starts with the base's quaternion, and the positions of the joints that the policy drives."""
    angles = dict(zip(meta["task_settings"]["joints"], row[4:].tolist(), strict=False))
    return [angles.get(name, x) for name, x in zip(meta["joints"], meta["default_pose"], strict=True)], row[:4]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("controller", type=Path)
    parser.add_argument("scene", type=Path, nargs="?", help="by default the model.mjz beside the controller")
    parser.add_argument("--set", nargs="+", action="append", default=[], metavar=("INPUT", "VALUE"))
    parser.add_argument("--motion", nargs="+", metavar=("FILE.npz", "CLIP"), help="by default its first clip")
    parser.add_argument("--seconds", type=float, help="by default 10, or to the end of --motion")
    parser.add_argument("--get-up", action="store_true", help="start as the robot lies: no ramp, and any tilt")
    args = parser.parse_args()
    scene = args.scene or args.controller.with_name("model.mjz")
    try:
        controller = onnxruntime.InferenceSession(args.controller)
        meta = {key: json.loads(text) for key, text in controller.get_modelmeta().custom_metadata_map.items()}
        if not set(meta.get("target_kinds", [None])) <= {"position", "velocity"}:
            parser.error("this needs position or velocity targets, from `unilab export RUN format=controller`")
        given = dict(meta["start"])  # a command of zero, say
        for name, *values in args.set:
            if len(given.get(name, ())) != len(values) or not values:
                parser.error(f"the inputs and their sizes are { {key: len(x) for key, x in given.items()} }")
            given[name] = np.array(values, float)
        if "reference" in given and not args.motion:
            parser.error("this controller needs --motion, with a file from `unilab export RUN format=reference`")
        if args.motion and "reference" not in given:
            parser.error("this controller takes no --motion. Export it with two or more clips in task.motion")
        if not scene.is_file():
            parser.error(f"{scene} does not exist. Name a scene after the controller, such as the run's model.mjz")
        motion, seconds = (), args.seconds or 10
        if args.motion:
            if not args.motion[0].endswith(".npz") or not (clips := np.load(args.motion[0])).zip.comment:
                parser.error("--motion takes the .npz from `unilab export RUN format=reference task.motion=CLIP`")
            if other := [key for key, x in json.loads(clips.zip.comment).items() if meta["task_settings"][key] != x]:
                parser.error(f"--motion was exported with other {other}. Export it from the controller's own run")
            if (clip := [*args.motion, *clips.files][1]) not in clips.files:
                parser.error(f"{args.motion[0]} has the clips {clips.files}, and no {clip!r}")
            motion = clips[clip]
            seconds = min(args.seconds or np.inf, len(motion) * meta["control_period"])
            meta["default_pose"], meta["start"]["quat"] = first_pose(motion[0], meta)
        robot = SimulatedRobot(scene, meta, not args.get_up)
    except Exception as error:  # onnxruntime's have no common class
        parser.error(f"cannot run {args.controller} in {scene}: {error}")
    cause = run(robot, controller, meta, given, seconds, motion, args.get_up)
    if meta["base"]:
        print(f"The base has moved by {(robot.pose - robot.standing)[:2].round(2).tolist()} m.")
        print(f"Its height went from {robot.standing[2]:.2f} to {robot.pose[2]:.2f} m.")
    sys.exit(f"Went to damping, since {cause}." if cause else print(f"Ran for {seconds:g} s."))


if __name__ == "__main__":
    main()
