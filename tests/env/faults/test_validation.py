import math
import pickle
import warnings

import pytest
import torch

import unilab
from support import BOX, Box, Busy, assert_same, at, build, constant, only, random_actions, rollout
from unilab.env.faults.dump import Dump
from unilab.env.step.transfers import HostCopy
from unilab.tasks.cartpole import Cartpole

quiet = pytest.mark.filterwarnings("ignore:The physics diverged")


class Faulty(Cartpole):
    """Goes wrong in env 3 at `step`, and again in env 1 two steps later."""

    source: str
    step: int = 40

    def spoil(self, sim, source, value, ahead=0):
        due = at(sim, self.step - ahead, 3) | at(sim, self.step + 2 - ahead, 1)
        return torch.where(due & (source == self.source), math.inf if source == "observation" else math.nan, value)

    def act(self, sim, action):
        return self.spoil(sim, "ctrl", action[:, 0], ahead=1)[:, None]

    def rewards(self, sim):
        return super().rewards(sim) | {"bad": self.spoil(sim, "reward", sim.time)}

    def observe(self, sim):
        # A fresh episode is left alone, so that the fault is not seen again after the reset.
        bad = torch.where(sim.episode_step > 0, self.spoil(sim, "observation", sim.time), 0.0)
        return {"policy": {"qpos": sim.qpos, "bad": bad, "qvel": sim.qvel}}


def all_finite(steps):
    return all(x.isfinite().all() for x in torch.utils._pytree.tree_leaves(steps))


def fault(error):
    return error.step, error.source, error.term, error.env_ids


@pytest.mark.parametrize("source", ["action", "ctrl", "reward", "observation"])
def test_a_deferred_fault_names_its_first_cause(engine, source):
    env, steps = build(Faulty(source=source), **engine), []
    actions = random_actions(env, 100)
    if source == "action":
        actions[39, 3], actions[41, 1] = math.inf, math.nan
    with pytest.raises(unilab.NonFiniteError, match=f"{source}.* at step 40 in env 3") as caught:
        for action in actions:
            steps.append(env.step(action))
            if action.is_cuda:
                torch.cuda.synchronize()  # lets the copy land
    assert fault(caught.value) == (40, source, "bad" if source in ("reward", "observation") else None, [3])
    assert len(steps) == 64
    assert all_finite(steps)
    assert steps[39].terminated.tolist() == [False, False, False, True]
    assert fault(pickle.loads(pickle.dumps(caught.value))) == fault(caught.value)
    assert all_finite(rollout(env, 70))
    env.close()  # raising cleared the latch


@pytest.mark.parametrize("source", ["reward", "observation"])
def test_an_eager_fault_raises_in_its_own_step(engine, source):
    env = build(Faulty(source=source, step=3), defer_finite_validation=False, **engine)
    rollout(env, 2)
    with pytest.raises(unilab.NonFiniteError) as caught:
        rollout(env, 1)
    assert fault(caught.value) == (3, source, "bad", [3])


def bad_action(env):
    return constant(env).masked_fill(only(env, 2)[:, None], math.nan)


def test_a_later_fault_in_the_same_env_does_not_replace_the_first(engine):
    env = build(Cartpole(), **engine)
    for _ in range(3):
        env.step(bad_action(env))
    with pytest.raises(unilab.NonFiniteError) as caught:
        env.check()
    assert fault(caught.value) == (1, "action", None, [2])


@pytest.mark.filterwarnings("ignore:Contacts or constraints overflowed")
def test_an_overflow_does_not_outlive_its_episode(engine):
    env = build(Cartpole(max_episode_seconds=0.08), **engine)
    env.backend.overflow[1] = True
    rollout(env, 7)
    assert env.stats()["overflow"] == 1


def test_an_eager_bad_action_raises_before_physics_and_leaves_no_trace(engine):
    env, twin = (build(Busy(), defer_finite_validation=False, action_delay=1, **engine) for _ in range(2))
    rollout(env, 2), rollout(twin, 2)
    with pytest.raises(unilab.NonFiniteError) as caught:
        env.step(bad_action(env))
    assert fault(caught.value) == (3, "action", None, [2])
    assert_same(rollout(env, 20), rollout(twin, 20))


@pytest.mark.parametrize("deferred", [True, False])
def test_the_backends_own_check_raises_inside_step_tensor(warp, deferred):
    env = build(Cartpole(), mjwarp_validate_tensor_finite=True, defer_finite_validation=deferred, **warp)
    rollout(env, 2)
    with pytest.raises(unilab.NonFiniteError) as caught:
        env.step(bad_action(env))
    assert fault(caught.value) == (3, "ctrl", None, [2])
    assert caught.traceback[-1].name == "step_tensor"
    assert not any(step.terminated.any() for step in rollout(env, 40))
    env.close()


def test_a_control_that_fails_in_a_later_substep_undoes_the_whole_step(engine):
    class Late(Cartpole):
        def control(self, sim, target):
            return torch.where(sim.time[:, None] > 0.055, math.nan, target)

    env = build(Late(), defer_finite_validation=False, **engine)
    rollout(env, 1)
    before = env.sim.qpos.clone()
    with pytest.raises(unilab.NonFiniteError, match="ctrl at step 2"):
        rollout(env, 1)
    assert torch.equal(env.sim.qpos, before)


def test_a_huge_control_is_a_divergence(engine):
    class Unlimited(Box):
        def act(self, sim, action):
            return action

    env = build(Unlimited(xml=BOX.replace(' ctrlrange="-1 1"', "")), **engine)
    assert torch.equal(env.step(1e12 * only(env, 1)[:, None]).info["diverged"], only(env, 1))
    with pytest.raises(unilab.ConfigError, match=r"\(4, 1\), not \(1, 1\)"):
        env.backend.step_tensor(constant(env)[:1])


def test_a_copy_that_lands_late_is_neither_awaited_nor_read_early(warp_cpu, monkeypatch):
    in_flight = []

    def start(self, source):
        in_flight.append([source.clone(), 10])
        self.array[:] = -1  # what a half-written buffer might hold

    def landed(self):
        in_flight[-1][1] -= 1
        if in_flight[-1][1] == 0:
            self.array[:] = in_flight[-1][0].numpy()
        return in_flight[-1][1] == 0

    monkeypatch.setattr(HostCopy, "start", start)
    monkeypatch.setattr(HostCopy, "landed", landed)
    env = build(Faulty(source="reward", step=2), finite_validation_interval=4, **warp_cpu)
    rollout(env, 13)
    assert len(in_flight) == 1
    with pytest.raises(unilab.NonFiniteError) as caught:
        rollout(env, 1)
    assert fault(caught.value) == (2, "reward", "bad", [3])


def test_a_fault_is_raised_once_though_a_copy_of_it_is_on_its_way():
    env = build(Faulty(source="reward", step=1), finite_validation_interval=4)
    rollout(env, 4)
    assert env.stats()["termination/time_limit"] == 0  # and stats() raises nothing
    with pytest.raises(unilab.NonFiniteError):
        env.check()
    assert all_finite(rollout(env, 10))


def test_closing_raises_what_is_latched_but_hides_no_other_error():
    with pytest.raises(unilab.NonFiniteError), build(Cartpole()) as env:
        env.step(bad_action(env))
    with pytest.raises(KeyError), build(Cartpole()) as env:
        env.step(bad_action(env))
        raise KeyError
    with pytest.raises(unilab.ConfigError, match="closed"):
        env.step(constant(env))


def blow_up(env, speed, *ids):
    env.sim.write("qvel", speed, only(env, *ids), joint=env.sim.model.joint(1).name)


@pytest.mark.parametrize("speed", [math.nan, 1e8, 1e12])
def test_one_bad_env_stays_one_bad_env(engine, speed):
    env, clean = (build(Busy(max_episode_seconds=0.5), num_envs=8, divergence_reward=-3, **engine) for _ in range(2))
    rollout(env, 9), rollout(clean, 9)
    blow_up(env, speed, 3)
    with pytest.warns(RuntimeWarning, match="diverged, last at step 10 in env 3"):
        steps, expected = rollout(env, 101), rollout(clean, 101)
        env.check()
    assert torch.equal(steps[0].info["diverged"], only(env, 3))
    assert steps[0].terminated[3] and not steps[0].truncated[3] and steps[0].reward[3] == -3
    assert env.stats()["diverged"] == 1
    assert all(x.float().abs().max() < 1e4 for x in torch.utils._pytree.tree_leaves([steps, env.task.impulse]))
    others = torch.utils._pytree.tree_map(lambda x: x[~only(env, 3)], [steps[:20], expected[:20]])
    assert_same(*others)


@quiet
def test_a_nan_that_the_task_writes_is_a_divergence_too(engine):
    class Spoiler(Cartpole):
        def advance(self, sim, terminated, truncated):
            sim.write("qvel", math.nan, at(sim, 10, 3))

    with build(Spoiler(), **engine) as env:
        steps = rollout(env, 12)
    assert [step.info["diverged"].sum().item() for step in steps[8:]] == [0, 1, 0, 0]
    assert all_finite(steps)


def test_on_divergence_raise_names_the_step_and_env(engine):
    env = build(Cartpole(), on_divergence="raise", **engine)
    rollout(env, 4)
    blow_up(env, 1e8, 1, 2)
    rollout(env, 3)
    with pytest.raises(unilab.DivergenceError, match="at step 5 in envs 1, 2"):
        env.check()


@quiet
@pytest.mark.parametrize(
    ("num_envs", "diverging", "raises"), [(12, 9, False), (12, 10, True), (200, 20, False), (200, 21, True)]
)
def test_resets_give_way_to_an_error_at_ten_and_the_rate(num_envs, diverging, raises):
    env = build(Cartpole(), num_envs=num_envs, max_divergence_rate=0.092)
    blow_up(env, math.nan, *range(diverging))
    rollout(env, 1)
    if raises:
        with pytest.raises(unilab.DivergenceError, match=f"in {diverging} of the last {num_envs + diverging} episodes"):
            env.check()
    env.check()


@quiet
def test_a_long_healthy_past_does_not_hide_a_bad_present():
    env = build(Cartpole(), num_envs=50, max_episode_seconds=0.04, finite_validation_interval=1)
    rollout(env, 100)  # 5,000 sound episodes
    blow_up(env, math.nan, *range(40))
    with pytest.raises(unilab.DivergenceError):
        rollout(env, 2)


def boxes(size=""):
    bodies = "".join(
        f'<body pos="{i} 2 0.1"><freejoint/><geom type="box" size="0.1 0.1 0.1"/></body>' for i in range(9)
    )
    return Box(xml=BOX.replace("</worldbody>", f"{bodies}</worldbody>{size}"))


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "needed"), [("mjwarp_nconmax", r"\d+"), ("mjwarp_njmax", "160")])
def test_a_full_buffer_is_reported_with_the_setting_to_raise(warp, setting, needed):
    env = build(boxes(), num_envs=2, **{setting: 4}, **warp)
    rollout(env, 5)
    with pytest.warns(RuntimeWarning, match=f"Raise {setting} from 4 to at least {needed}"):
        env.check()
    assert env.stats()["overflow"] == 2
    with pytest.raises(unilab.CapacityError, match=setting), warnings.catch_warnings(action="ignore"):
        for _ in range(4):
            env.reset()
            rollout(env, 5)
            env.check()


def test_a_dump_holds_what_set_param_gave_and_the_constants_that_follow(engine):
    env = build(Box(), 2, dump_dir="dumps", **engine)
    env.set_param("body_mass", [[0, 6, 1], [0, 2, 0.2]])
    with pytest.raises(unilab.NonFiniteError) as caught:
        env.step(constant(env, math.nan))
        env.check()
    model = Dump.open(caught.value.dump).model
    assert (model.body_mass.tolist(), model.body_subtreemass.tolist()) == ([0, 6, 1], [7, 7, 1])


def test_a_full_arena_is_reported():
    env = build(boxes('<size memory="40K"/>'), num_envs=2)
    rollout(env, 5)
    with pytest.warns(RuntimeWarning, match="<size memory="):
        env.check()
    assert env.stats()["overflow"] == 2


@pytest.mark.slow
def test_the_default_room_is_ample(engine):
    with build(boxes(), num_envs=2, **engine) as env:
        rollout(env, 20)
    assert env.stats()["overflow"] == 0
    assert env.sim.xpos[:, 3:, 2].min() > 0.095
