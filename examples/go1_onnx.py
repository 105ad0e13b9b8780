"""Drives a legged robot in plain MuJoCo from an exported `velocity` policy, with neither unilab nor torch.

unilab train task=go1 run_dir=runs/go1 && unilab export runs/go1
python examples/go1_onnx.py runs/go1/policy.onnx [scene.xml]
"""

import json
import sys

import mujoco
import mujoco_menagerie
import numpy as np
import onnxruntime

policy = onnxruntime.InferenceSession(sys.argv[1])
meta = {key: json.loads(text) for key, text in policy.get_modelmeta().custom_metadata_map.items()}
task, period = meta["task_settings"], meta["control_period"]
pose, scale, clip = np.array(meta["default_pose"]), np.array(meta["action_scale"]), meta["action_clip"]

# The stock model, with its own time step, solver and collisions. Only the servos' gains come from the file.
scene = sys.argv[2] if sys.argv[2:] else str(mujoco_menagerie.get("unitree_go1").xml("scene"))
model = mujoco.MjModel.from_xml_path(scene)
data, base = mujoco.MjData(model), model.body(task["base"]).id
servos = [model.actuator(name).id for name in meta["actuator_names"]]
joints = [model.joint(name).id for name in meta["action_names"]]
model.actuator_gainprm[servos, 0] = meta["kp"]
model.actuator_biasprm[servos, 1:3] = -np.c_[meta["kp"], meta["kd"]]

rng, errors, falls = np.random.default_rng(0), [], 0
for _ in range(30):
    mujoco.mj_resetDataKeyframe(model, data, model.key("home").id)
    command = rng.uniform(*np.transpose([task["forward_speed"], task["sideways_speed"], task["yaw_rate"]]))
    action = np.zeros(len(joints))
    for step in range(round(task["command_seconds"] / period)):
        mujoco.mj_kinematics(model, data)
        to_world = data.xmat[base].reshape(3, 3)
        errors.append(np.linalg.norm((data.qvel[:3] @ to_world)[:2] - command[:2]))
        clock = 2 * np.pi * step * period / task["gait_seconds"]
        terms = {
            "gyro": data.qvel[3:6],
            "up": to_world[2],
            "joint_positions": data.qpos[model.jnt_qposadr[joints]] - pose,
            "joint_velocities": data.qvel[model.jnt_dofadr[joints]],
            "last_action": action,
            "command": command,
            "clock": [np.sin(clock), np.cos(clock)],
        }
        obs = np.concatenate([terms[term["name"]] for term in meta["observations"]["obs"]], dtype=np.float32)
        action = policy.run(["actions"], {"obs": obs[None]})[0][0].clip(-clip, clip)
        data.ctrl[servos] = pose + scale * action
        mujoco.mj_step(model, data, round(period / model.opt.timestep))
    falls += to_world[2, 2] < 0.5
print(f"tracking error {np.mean(errors):.3f} m/s; {falls} of 30 episodes fell")
