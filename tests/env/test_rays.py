"""Rays against `mj_ray`, and a depth camera against the images that it should be late with."""

import copy
import json

import mujoco
import numpy as np
import onnxruntime
import pytest
import torch

import unilab
from legged_support import QUADRUPED, in_world, make
from support import assert_same, build, constant, host_reads, only, rollout, tiny_run
from unilab.env.cameras import describe_camera
from unilab.tasks.parts import DepthCamera, Rays

HEIGHTS = " ".join(map(str, np.random.default_rng(0).random(25).round(2)))
SCENE = f"""<mujoco><option timestep="0.01" gravity="0 0 0"><flag contact="disable"/></option>
<asset><mesh name="rock" vertex="0 0 0  .9 0 0  0 .6 0  .1 .2 1.2"/><material name="air" rgba="1 1 1 0"/>
<hfield name="hill" nrow="5" ncol="5" size=".8 .6 .7 .1" elevation="{HEIGHTS}"/></asset>
<worldbody><geom type="plane" size="0 0 1"/><geom type="hfield" hfield="hill" pos="0 -1.5 0" euler="0 0 20"/>
<geom name="post" type="cylinder" size=".3 1" pos="-1.5 0 .5"/><geom size=".9" pos="0 0 .5" material="air"/>
<body name="robot" pos="0 0 .6"><freejoint/><geom type="box" size=".2 .1 .05"/>
  <site name="eye" pos=".1 0 .02" euler="0 15 10"/><camera name="eye" pos=".3 0 0" xyaxes="0 -1 0 .6 0 .8" fovy="60"/>
  <body pos=".3 0 0"><joint name="arm" axis="0 1 0"/><geom type="capsule" size=".05 .3" pos="-.6 0 0"/></body></body>
<body pos="1 .3 .2" euler="10 20 30"><freejoint/><geom type="mesh" mesh="rock" pos="0 .1 0"/></body>
<body mocap="true" pos="0 1.5 .6"><geom type="box" size=".5 .1 .4" group="4"/></body>
</worldbody><actuator><motor joint="arm"/></actuator></mujoco>"""
PATTERNS = {"lidar": Rays.lidar(40, 4, (-40, 10)), "grid": Rays.grid(3.7, 3.9, 9, 8), "fan": Rays.fan(31, 200, -8)}


class Scanning(unilab.Task):
    pattern: str = "lidar"
    options: dict = {}
    decimation, max_episode_seconds = 2, 0.06

    def build(self):
        return mujoco.MjSpec.from_string(SCENE)

    def setup(self, sim):
        self.rays = Rays(sim, "eye", PATTERNS[self.pattern], **{"max_range": 4.0} | self.options)

    def rewards(self, sim):
        return {"near": self.rays.distances.amin(dim=1)}

    def observe(self, sim):
        return {"policy": {"rays": self.rays.read()}, "critic": {"qpos": sim.qpos}}

    def reset(self, sim, mask):
        sim.write("qpos", sim.qpos + sim.uniform(-0.15, 0.15, sim.qpos.shape), mask)
        sim.write("qvel", sim.uniform(-2.0, 2.0, sim.qvel.shape), mask)
        sim.write("mocap_pos", sim.mocap_pos + sim.uniform(-0.3, 0.3, sim.mocap_pos.shape), mask)


def by_mj_ray(env, index, qpos, level):
    model = copy.copy(env.sim.model)
    for field in ("geom_size", "geom_rbound") if env.cfg.randomize else ():
        getattr(model, field)[:] = env.sim.param(field)[index].cpu()
    model.geom_rgba[model.body_rootid[model.geom_bodyid] == model.body("robot").id, 3] = 0
    data = mujoco.MjData(model)
    data.qpos[:], data.mocap_pos[:] = qpos.cpu(), env.sim.mocap_pos[index].cpu()
    mujoco.mj_kinematics(model, data)
    frame = data.site("eye").xmat.reshape(3, 3)
    if level:
        x, y = frame[:2, 0] / np.linalg.norm(frame[:2, 0])
        frame = np.array([[x, -y, 0], [y, x, 0], [0, 0, 1]])
    starts, ways = (x @ frame.T for x in PATTERNS[env.task.pattern])
    starts, hit = starts + data.site("eye").xpos, np.zeros(1, np.int32)
    found = [(mujoco.mj_ray(model, data, *x, None, True, -1, hit), hit[0]) for x in zip(starts, ways, strict=True)]
    distances, geoms = np.transpose(found)
    distances = np.where(distances < 0, 4, distances.clip(max=4))
    return distances, starts + distances[:, None] * ways, set(geoms)


@pytest.mark.parametrize(("pattern", "level"), [("lidar", False), ("grid", True), ("fan", False)])
def test_rays_read_what_mj_ray_does_through_steps_and_resets_and_skip_their_own_robot(pattern, level, engine):
    randomize = [unilab.Randomize(field="geom_size", names="post", range=(0.6, 1.4), when="startup")]
    env, seen = build(Scanning(pattern=pattern, options={"level": level}), 3, randomize=randomize, **engine), set()
    for _ in range(5):
        obs = env.step(constant(env)).obs
        for index in range(3):
            distances, points, geoms = by_mj_ray(env, index, obs["critic"][index], level)
            np.testing.assert_allclose(obs["policy"][index].cpu(), distances, atol=2e-3)  # float32, at a grazing angle
            np.testing.assert_allclose(env.task.rays.points[index].cpu(), points, atol=2e-3)
            seen |= geoms
    assert seen >= {0, 1, 6, 7} and (2 in seen or pattern != "lidar")  # each kind of geom


def test_rays_see_a_size_that_is_set_after_the_env_is_built():
    class Facing(Scanning):
        def setup(self, sim):
            super().setup(sim)
            self.to_post = sim.rays("world", [0, 0, 1], [-1, 0, 0], geoms=[sim.model.geom("post").id])

    env = build(Facing(), 2)
    sizes = torch.tensor(env.sim.model.geom_size).repeat(2, 1, 1)
    sizes[1, env.sim.model.geom("post").id, 0] = 1.2
    env.set_param("geom_size", sizes)
    env.step(constant(env))
    assert env.task.to_post[:, 0].tolist() == pytest.approx([1.5 - 0.3, 1.5 - 1.2])


@pytest.mark.parametrize("geoms", [["post"], [True, False], [99], [-1]])
def test_targets_that_are_no_geoms_ids_are_refused(geoms):
    class Aiming(Scanning):
        def setup(self, sim):
            super().setup(sim)
            sim.rays("world", [0, 0, 1], [-1, 0, 0], geoms=geoms)

    with pytest.raises(unilab.ConfigError, match="Give ids from 0 to"):
        build(Aiming(), 1)


def test_rays_make_no_host_read_and_replay_from_a_tape(warp):
    task = Scanning(options={"noise": 0.01, "dropout": 0.1})
    replayed, eager = (build(task, 3, graphs=graphs, **warp) for graphs in ("on", "off"))
    with host_reads() as reads:
        steps = rollout(eager, 5)
    assert reads == []
    assert_same(rollout(replayed, 5), steps)


def test_noise_and_dropouts_have_their_stated_sizes():
    env = build(Scanning(pattern="grid", options={"noise": 0.05, "dropout": 0.2}), 200)
    read, true = env.step(constant(env)).obs["policy"], env.task.rays.distances
    hits = (true > 0.1) & (true < 3.9)
    is_lost, error = read[hits] == 4, (read - true)[hits]
    assert is_lost.float().mean() == pytest.approx(0.2, abs=0.02) and (read[true == 4] == 4).all()
    assert error[~is_lost].abs().max() <= 0.05001 and abs(error[~is_lost].mean()) < 0.002
    assert error[~is_lost].std() == pytest.approx(0.05 / 3**0.5, rel=0.05)


def test_the_patterns_point_where_they_say():
    np.testing.assert_allclose(Rays.fan(3, 180).directions, [[0, -1, 0], [1, 0, 0], [0, 1, 0]], atol=1e-9)
    np.testing.assert_allclose(
        Rays.lidar(4, 2, (0, 90)).directions[[1, 2, 4]], [[0, 1, 0], [-1, 0, 0], [0, 0, 1]], 0, 1e-9
    )
    np.testing.assert_allclose(Rays.grid(2, 1, 2, 2).origins[:, :2], [[-1, -0.5], [-1, 0.5], [1, -0.5], [1, 0.5]])
    assert len(np.unique(Rays.fan(8, 360).directions.round(6), axis=0)) == 8


@pytest.mark.parametrize(
    ("make_it", "message"),
    [
        (lambda sim: Rays(sim, "eey", Rays.fan(3)), "no site or body 'eey'. Did you mean 'eye'"),
        (lambda sim: Rays(sim, "eye", Rays.fan(0)), "count=0"),
        (lambda sim: Rays(sim, "eye", Rays.fan(3), dropout=5), "dropout=5"),
        (lambda sim: Rays(sim, "eye", ([0, 0, 0], [0, 0, 0])), "length zero"),
        (lambda sim: DepthCamera(sim, "eye", 4, 4, latency=-1), "latency=-1"),
    ],
)
def test_a_bad_sensor_is_refused(make_it, message):
    class Bad(Scanning):
        def setup(self, sim):
            make_it(sim)

    with pytest.raises(unilab.ConfigError, match=message):
        build(Bad())


@pytest.mark.parametrize("looks", [[""], ['rgba="1 1 1 0"', 'contype="0" conaffinity="0"']])
def test_the_height_scan_has_the_grid_that_is_set_and_sees_a_box_that_moves(looks):
    geoms = "".join(f'<geom type="box" size=".1 .1 .05" {x}/>' for x in looks)
    box = f'<body name="box" pos="3 0 0.05"><freejoint name="box"/>{geoms}</body>'
    grid = {"ahead": [0.6, 1.0, 2], "left": [0, 0, 1]}
    env = make(in_world(QUADRUPED, box), height_scan=True, scan_grid=grid, num_envs=2)
    ahead = env.sim.sensor("position")[:, :2] + torch.nn.functional.normalize(env.sim.sensor("forward")[:, :2])
    pose = torch.cat([ahead, env.sim.joint("box").qpos[:, 2:]], dim=1)
    env.sim.write("qpos", pose, only(env, 1), joint="box")
    scan = env.step(constant(env)).obs["critic"][:, env.layout.observations["critic"]["height_scan"]]
    assert (scan[:, 0] - scan[:, 1]).tolist() == pytest.approx([0, 0.1], abs=0.002)


class Watching(Scanning):
    max_episode_seconds = 0.16

    def setup(self, sim):
        self.camera = DepthCamera(sim, "eye", 8, 6, **self.options)

    def rewards(self, sim):
        return {"none": 0 * sim.time}

    def observe(self, sim):
        return {"policy": {"arm": sim.joint("arm").qpos}, "camera": {"depth": self.camera.read()}}


def test_a_depth_image_is_as_late_as_its_latency_and_never_from_the_last_episode(warp_cpu):
    late, prompt = (build(Watching(options={"latency": x}), 20) for x in (0.04, 0.0))
    got, true = ([step.obs["camera"] for step in rollout(env, 12)] for env in (late, prompt))
    assert not true[3].equal(true[4]) and true[0].max() <= 3
    assert_same(got, [true[x] for x in (0, 0, 0, 1, 2, 3, 4, 7, 8, 8, 8, 9)])  # the 8th step starts an episode


@pytest.mark.slow
def test_a_cameras_pose_and_field_of_view_are_exported(warp_cpu):
    run = tiny_run(Watching, {"options": {"latency": (0.0, 0.06), "noise": 0.01}}, iterations=0)
    for format in ("policy", "controller"):
        session = onnxruntime.InferenceSession(unilab.export(run.dir, format=format))
        (camera,) = json.loads(session.get_modelmeta().custom_metadata_map["cameras"])
        assert (camera["frame"]["body"], camera["frame"]["pos"], camera["fovy"]) == ("robot", [0.3, 0, 0], 60)
        assert camera["fovx"] == pytest.approx(75.18, abs=0.01)
        assert [1, 6, 8] in [x.shape[1:] for x in session.get_inputs()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "lens", ['fovy="50"', 'resolution="8 8" sensorsize=".004 .004" focal=".002 .003" principal=".001 .0004"']
)
def test_a_depth_image_and_the_exported_lens_give_back_the_floor(lens, warp_cpu):
    class Looking(unilab.Task):
        def build(self):
            camera = f'<camera name="eye" pos="0 0 1" euler="20 10 0" {lens}/>'
            arm = '<body pos="0 0 9"><joint name="x"/><geom size=".1"/></body>'
            world = f'<worldbody><geom type="plane" size="0 0 1"/>{camera}{arm}</worldbody>'
            return mujoco.MjSpec.from_string(f'<mujoco>{world}<actuator><motor joint="x"/></actuator></mujoco>')

        def setup(self, sim):
            self.camera = DepthCamera(sim, "eye", width=8, height=6, max_range=50.0)

        def observe(self, sim):
            return {"policy": {"depth": self.camera.read().flatten(1)}}

        def rewards(self, sim):
            return {"none": 0 * sim.qpos[:, 0]}

    env = unilab.TorchEnv(Looking(), unilab.EnvCfg(num_envs=1, backend="cpu"))
    depth, eye = env.reset()[0]["policy"].reshape(6, 8).numpy(), describe_camera(env.sim.model, "eye", 8, 6)
    rows, columns = np.mgrid[:6, :8] + 0.5
    ways = np.stack([(columns - eye["cx"]) / eye["fx"], (eye["cy"] - rows) / eye["fy"], -np.ones((6, 8))], axis=2)
    mujoco.mju_quat2Mat(axes := np.zeros(9), np.array(eye["frame"]["quat"]))
    assert 1 + depth * (ways @ axes[6:]) == pytest.approx(0, abs=1e-4)
