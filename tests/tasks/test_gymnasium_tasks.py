"""The oracle is Gymnasium itself. Run with -s for the figures in docs/standard-tasks.md."""

import functools

import gymnasium
import numpy as np
import pytest
import torch

import unilab

ORIGINALS = {
    "half_cheetah": "HalfCheetah-v5",
    "hopper": "Hopper-v5",
    "walker2d": "Walker2d-v5",
    "ant": "Ant-v5",
    "humanoid": "Humanoid-v5",
}


def original(name):
    pytest.importorskip("imageio", reason="Gymnasium's MuJoCo envs import it")
    return gymnasium.make(ORIGINALS[name])


@functools.cache
def transitions(name):
    """1,000 steps of random play, each from a state rounded to float32. Some actions are out of range."""
    env, rng, rows = original(name).unwrapped, np.random.default_rng(0), []
    env.reset(seed=0)
    for _ in range(1000):
        qpos, qvel = env.data.qpos.astype(np.float32), env.data.qvel.astype(np.float32)
        action = (1.2 * rng.uniform(env.action_space.low, env.action_space.high)).astype(np.float32)
        env.data.qacc_warmstart[:] = 0
        env.set_state(qpos, qvel)
        obs, reward, terminated, _, _ = env.step(action)
        rows.append((qpos, qvel, action, obs, reward, terminated))
        if terminated:
            env.reset()
    return [np.array(column) for column in zip(*rows, strict=True)]


def differences(name, count=1000, options=None, **cfg):
    """For the reward and each observation term: ours and Gymnasium's, each (count, n). Terminations must agree."""
    qpos, qvel, action, obs, reward, terminated = (column[:count] for column in transitions(name))
    env = unilab.make(name, options, num_envs=count, **{"backend": "cpu", **cfg})
    everyone = torch.ones(count, dtype=torch.bool, device=env.sim.device)
    env.sim.write("qpos", env.sim.tensor(qpos), everyone)
    env.sim.write("qvel", env.sim.tensor(qvel), everyone)
    result = env.step(torch.tensor(action, device=env.device))
    assert result.terminated.tolist() == terminated.tolist()
    ours = result.info["final_obs"]["policy"].cpu().numpy()
    terms = {name: (ours[:, place], obs[:, place]) for name, place in env.layout.observations["policy"].items()}
    assert ours.shape == obs.shape
    terms["reward"] = result.reward.cpu().numpy(), reward
    for term, pair in terms.items():
        print(f"{name} {options or ''} {env.cfg.backend} {term}: worst {worst(*pair):.1e}, rms {share(*pair):.1e}")
    return terms


def worst(ours, theirs):
    """Absolute up to 1, and relative above."""
    return (np.abs(ours - theirs) / np.maximum(1, np.abs(theirs))).max()


def share(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("name", ["half_cheetah", "hopper", "walker2d"])
def test_the_planar_tasks_match_gymnasium(name):
    assert all(worst(*pair) < 1e-4 for pair in differences(name).values())
    assert transitions(name)[-1].any() == (name != "half_cheetah")


@pytest.mark.parametrize(("name", "options"), [("ant", None), ("humanoid", {"solver": "pgs"})])
def test_the_others_match_but_for_what_gymnasium_reads_inside_the_last_substep(name, options):
    stale = {"cfrc_ext": 0.5 if name == "ant" else 0.05, "cinert": 1e-3, "cvel": 0.02, "reward": 0.02}
    for term, pair in differences(name, options=options).items():
        assert share(*pair) < stale[term] if term in stale else worst(*pair) < 1e-4, term
    assert transitions(name)[-1].any()


def test_newton_moves_the_humanoid_nearly_as_pgs_does():
    terms = differences("humanoid")
    assert share(*terms["qpos"]) < 1e-3 and share(*terms["qvel"]) < 0.02 and share(*terms["reward"]) < 0.02


@pytest.mark.parametrize("name", ["hopper", "ant"])
@pytest.mark.slow
def test_warp_matches_too(name, warp):
    terms = differences(name, count=100, **warp)
    assert share(*terms["qvel"]) < 0.01 and share(*terms["reward"]) < 0.02
    assert name != "ant" or share(*terms["cfrc_ext"]) < 0.5


@pytest.mark.parametrize("name", ORIGINALS)
def test_start_states_and_limits_are_the_originals(name):
    theirs, env = original(name), unilab.make(name, num_envs=2000, backend="cpu")
    expected = np.array([theirs.reset(seed=seed)[0] for seed in range(2000)])
    got, spread = env.get_observations()["policy"].numpy(), expected.std(axis=0) + 1e-6
    for quantile in (0.02, 0.25, 0.5, 0.75, 0.98):  # the outer ones tell a normal from a uniform
        assert (
            np.abs(np.quantile(got, quantile, axis=0) - np.quantile(expected, quantile, axis=0)) < 0.3 * spread
        ).all()
    assert unilab.rsl_rl.VecEnv(env).max_episode_length == theirs.spec.max_episode_steps
    assert env.dt == pytest.approx(theirs.unwrapped.dt)
    assert env.action_limit == pytest.approx(theirs.action_space.high.max())
