"""`sim.touched` against a plain `mj_step` loop that looks at every contact's force."""

import mujoco
import numpy as np
import pytest

import unilab
from serial_backend import SerialBackend
from support import BOX, Box, build, constant, only, random_actions

BOUNCY = BOX.replace('mass="2"', 'mass="2" priority="1" solref="-20000 -10"').replace('"0 0 0.05">', '"0 0 0.4">', 1)


class Bouncer(Box):
    xml: str = BOUNCY
    decimation = 10

    def observe(self, sim):
        return {"policy": {"touched": sim.touched("force"), "last": sim.sensor("force").any(dim=1)}}


class ControlledBouncer(Bouncer):
    def control(self, sim, target):
        return target


def pushed_geoms(model, data, substeps):
    """Steps `data`, and returns the geoms that were in a contact with a force in any substep."""
    geoms, force = set(), np.zeros(6)
    for _ in range(substeps):
        mujoco.mj_step(model, data)
        for index, contact in enumerate(data.contact):
            mujoco.mj_contactForce(model, data, index, force)
            geoms |= set(contact.geom) if force.any() else set()
    return geoms


def bounces(env, steps=40):
    """For each step of env 0: whether the box touched, what its sensor alone says, and what the plain loop says."""
    model, data, rows = env.sim.model, mujoco.MjData(env.sim.model), []
    for _ in range(steps):
        data.qpos[:], data.qvel[:] = env.sim.qpos[0].cpu(), env.sim.qvel[0].cpu()
        rows.append([*env.step(constant(env)).obs["policy"][0].tolist(), bool(pushed_geoms(model, data, 10))])
    return np.array(rows, bool).T


@pytest.mark.parametrize("task", [Bouncer, ControlledBouncer])
def test_every_bounce_is_seen(engine, task):
    touched, last_substep, expected = bounces(build(task(), **engine))
    assert touched.tolist() == expected.tolist()
    assert last_substep.sum() + 2 <= expected.sum() < len(expected) - 10


def test_a_backend_that_gathers_nothing_itself_sees_them_too():
    unilab.register_backend("plain", SerialBackend)
    touched, last_substep, expected = bounces(build(Bouncer(), num_envs=1, backend="plain"))
    assert touched.tolist() == expected.tolist() != last_substep.tolist()


def test_a_touch_sensor_serves_as_well():
    zone = '<site name="all" type="box" size="0.3 0.3 0.1"/><site name="top"'
    xml = BOUNCY.replace('<site name="top"', zone).replace(
        '<contact name="force"', '<touch name="force" site="all"/><contact'
    )
    touched, _, expected = bounces(build(Bouncer(xml=xml)))
    assert touched.tolist() == expected.tolist() and touched.any()


def test_coming_near_is_no_touch():
    env = build(Bouncer(xml=BOUNCY.replace('mass="2"', 'mass="2" gap="1"')))
    data = mujoco.MjData(env.sim.model)
    mujoco.mj_forward(env.sim.model, data)
    assert data.ncon and not bounces(env, 3)[0].any()


def test_a_new_episode_has_touched_nothing(engine):
    env = build(Bouncer(xml=BOX), **engine)
    env.step(constant(env))
    assert env.reset(mask=only(env, 1))[0]["policy"][:, 0].tolist() == [1, 0, 1, 1]


@pytest.mark.filterwarnings("ignore:Contacts or constraints overflowed")
def test_an_env_that_overflows_still_takes_all_its_substeps():
    env = build(Bouncer(xml=BOX.replace("<option", '<size memory="4K"/><option')), max_divergence_rate=1.0)
    env.step(constant(env))
    assert env.stats()["overflow"] == 4
    assert env.sim.time.tolist() == pytest.approx([0.05] * 4)


def test_a_sensor_that_cannot_tell_and_a_late_first_call_are_refused():
    with pytest.raises(unilab.ConfigError, match=r"touched\('force'\).*reduce=\"netforce\""):
        build(Bouncer(xml=BOX.replace('data="force"', 'data="found"')))
    with pytest.raises(unilab.ConfigError, match=r"after the env was built\. Call it in setup"):
        build(Box()).sim.touched("force")


def test_a_walkers_foot_contacts_cover_the_whole_step():
    env = unilab.make("velocity", {"push_speed": 0, "randomize": []}, num_envs=1, backend="cpu")
    model, data, columns = (
        env.sim.model,
        mujoco.MjData(env.sim.model),
        env.layout.observations["critic"]["foot_contacts"],
    )
    feet, missed_by_the_last_substep = [model.body(name).id for name in env.task.feet], 0
    for action in 2 * random_actions(env, 150):
        data.qpos[:], data.qvel[:] = env.sim.qpos[0], env.sim.qvel[0]
        step = env.step(action)
        data.ctrl[:] = env.task.act(env.sim, action)[0]
        bodies = model.geom_bodyid[list(pushed_geoms(model, data, env.decimation))]
        expected = np.isin(feet, bodies)
        assert step.info["final_obs"]["critic"][0, columns].tolist() == expected.tolist()
        missed_by_the_last_substep += sum(expected[i] and not data.sensor(f"foot{i}_contact").data[0] for i in range(4))
    assert missed_by_the_last_substep > 5
