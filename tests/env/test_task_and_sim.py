import dataclasses
import math

import pytest
import torch

import unilab
from support import BOX, Box, Busy, assert_same, build, constant, only, rollout
from unilab.tasks.cartpole import Cartpole


def task_with(**methods):
    return type("Custom", (Box,), methods)()


@pytest.mark.parametrize("field", ["qpos", "xpos", "action"])
def test_changing_a_view_in_place_is_an_error(engine, field):
    with pytest.raises(unilab.ConfigError, match=rf"sim\.{field} was changed in place in the task's reset"):
        build(task_with(reset=lambda self, sim, mask: getattr(sim, field)[:, 0].zero_()), **engine)
    env = build(Box(), **engine)
    with torch.inference_mode(), pytest.raises(unilab.ConfigError, match="between steps"):
        getattr(env.sim, field).add_(0)
        env.step(constant(env))


def test_a_derived_field_is_fresh_when_first_read_between_steps(engine):
    env = build(Box(), **engine)
    env.sim.write("qvel", 1.0, only(env, 0, 1, 2, 3))
    rollout(env, 3)
    for _ in range(2):
        torch.testing.assert_close(env.sim.body("box").xpos, env.sim.qpos[:, :3])
        torch.testing.assert_close(env.sim.actuator_length, env.sim.joint("swing").qpos)
        rollout(env, 1)


def test_forces_belong_to_their_own_env_in_a_model_with_no_sensors(engine):
    env = build(Cartpole(), num_envs=8, **engine)
    action = torch.linspace(-1, 1, 8, device=env.device)[:, None]
    env.step(action)
    env.sim.write("qvel", 0.0, only(env, 2))
    env.reset(mask=only(env, 5))
    action[5] = 0
    torch.testing.assert_close(env.sim.body("cart").xpos[:, 0], env.sim.qpos[:, 0])
    torch.testing.assert_close(env.sim.actuator("push").force, action)


def test_a_write_in_advance_is_seen_by_the_same_steps_sensors(engine):
    def advance(self, sim, terminated, truncated):
        sim.write("qpos", sim.qpos + (torch.arange(8, device=sim.device) == 0), ~terminated)

    env = build(task_with(advance=advance, observe=lambda self, sim: {"policy": {"top": sim.sensor("top")}}), **engine)
    assert [step.obs["policy"][0, 0].item() for step in rollout(env, 3)] == pytest.approx([1, 2, 3], abs=0.01)


def test_draws_have_the_stated_distributions():
    def observe(self, sim):
        shape = (sim.num_envs, 500)
        return {
            "policy": {"x": sim.uniform(2, 4, shape)},
            "normal": {"x": sim.normal(1, 3, shape)},
            "int": {"x": sim.randint(-1, 3, shape)},
        }

    first, second = (step.obs for step in rollout(build(task_with(observe=observe), num_envs=100), 2))
    # With 50,000 draws, each tolerance is about four standard errors.
    assert 2 <= first["policy"].min() < first["policy"].max() <= 4
    assert first["policy"].mean() == pytest.approx(3, abs=0.011)
    assert (first["normal"].mean(), first["normal"].std()) == pytest.approx((1, 3), abs=0.055)
    assert (first["int"].long() + 1).flatten().bincount().tolist() == pytest.approx([12_500] * 4, abs=400)
    pairs = torch.stack([first["policy"].flatten(), first["normal"].flatten(), second["policy"].flatten()])
    assert (pairs.corrcoef() - torch.eye(3)).abs().max() < 0.02


def test_buffers_are_zeroed_on_reset_unless_persistent():
    env = build(Busy())
    ended = sum((step.terminated | step.truncated).long() for step in rollout(env, 40))
    env.reset()
    assert not env.task.impulse.any()
    assert torch.equal(env.task.episodes, ended) and ended.all()


def test_reward_weights_scale_terms_and_a_curriculum_can_change_them():
    task = task_with(
        rewards=lambda self, sim: {"a": torch.ones_like(sim.time), "b": torch.ones_like(sim.time)},
        advance=lambda self, sim, *_: sim.reward_weight("b").mul_(2),
        reward_weights={"b": 10},
    )
    assert [step.reward[0].item() for step in rollout(build(task), 3)] == [11, 21, 41]


def test_two_envs_of_one_task_do_not_share_its_buffers():
    task = Busy()
    first, second = build(task), build(task, num_envs=3)
    rollout(second, 5)
    assert_same(rollout(first, 20), rollout(build(Busy()), 20))


def test_a_misspelt_method_is_pointed_out():
    with pytest.warns(RuntimeWarning, match="'termination', which unilab does not use. Did you mean 'terminations'"):
        task_with(termination=lambda self, sim: {})


def test_settings_work_with_or_without_the_decorator():
    class Bare(Box):
        decimation = 7
        gains: list[float] = [1.0]

    @dataclasses.dataclass
    class Decorated(Bare):
        size: float
        weights: dict = dataclasses.field(default_factory=dict)

    class OwnInit(Decorated):
        def __init__(self):
            self.size = 3

    Bare().gains.append(2.0)
    assert Bare().gains == [1.0]
    assert [build(task).decimation for task in (Bare(), Decorated(2.0, decimation=3), OwnInit())] == [7, 3, 7]
    assert build(Bare(), decimation=1).dt == 0.005


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        (
            {"rewards": lambda self, sim: {"wide": sim.qpos}},
            r"'wide' of rewards\(\) must be .* \(4,\), not .* \(4, 8\)",
        ),
        ({"rewards": lambda self, sim: sim.time}, "must return a dict of named terms"),
        ({"rewards": unilab.Task.rewards}, "has no rewards"),
        ({"observe": lambda self, sim: {"actor": {"qpos": sim.qpos}}}, 'must be "policy"'),
        ({"observe": lambda self, sim: {"policy": sim.qpos}}, "groups of named terms"),
        ({"act": lambda self, sim, action: sim.qpos}, r"act\(\) must return a control of shape \(4, 1\)"),
        ({"setup": lambda self, sim: sim.sensor("hieght")}, "no sensor 'hieght'. Did you mean 'height'"),
        ({"reset": lambda self, sim, mask: sim.write("xpos", 0.0, mask)}, "cannot set 'xpos'"),
        ({"reset": lambda self, sim, mask: sim.write("qpos", sim.qvel, mask)}, r"needs shape \(4, 8\), not \(4, 7\)"),
        ({"reset": lambda self, sim, mask: sim.write("qpos", 0.0, mask.long())}, "must be a bool tensor"),
        ({"reward_weights": {"hight": 2}}, "task.reward_weights.hight'. Did you mean 'height'"),
        ({"decimation": 0}, "task.decimation=0"),
        ({"xml": BOX.replace("</body>", "", 1)}, "Cannot load the model of Custom: XML"),
        ({"xml": BOX.replace('joint="swing"', 'joint="nope"')}, "Cannot compile the model .*nope"),
    ],
)
def test_a_mistake_in_a_task_is_named_when_the_env_is_built(methods, message):
    with pytest.raises(unilab.ConfigError, match=message):
        build(task_with(**methods))


@pytest.mark.parametrize("action", [torch.zeros(4), torch.zeros(1, 1), torch.zeros(4, 2), [[0.0]] * 4])
def test_a_wrong_action_is_refused_and_changes_nothing(action):
    env = build(Busy())
    with pytest.raises(unilab.ConfigError, match=r"\(num_envs, num_actions\) = \(4, 1\), not a"):
        env.step(action)
    assert_same(rollout(env, 2), rollout(build(Busy()), 2))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"num_env": 3}, "Did you mean 'num_envs'"),
        ({"num_envs": 0}, "greater than or equal to 1"),
        ({"mjwarp_validate_tensor_finite": 1}, "valid boolean"),
        ({"mjwarp_validate_tensor_finite": "true"}, "valid boolean"),
        ({"action_delay": (3, 1)}, "low to high"),
        ({"sim_dt": math.nan}, "sim_dt"),
        ({"randomize": [{"field": "body_mass", "range": (1, 2), "name": "x"}]}, "Did you mean 'names'"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(ValueError, match=message):
        unilab.EnvCfg(**setting)
    with pytest.raises(unilab.ConfigError, match=message):
        unilab.make("cartpole", **setting)
