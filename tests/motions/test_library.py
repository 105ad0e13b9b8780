"""Many clips at once: finding, reading, storing, mirroring, sampling and scoring them."""

import shutil
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from robot_support import limbs_urdf

import unilab
from legged_support import CALM, QUADRUPED
from motion_support import CLIP, MODEL, clip_options, csv_text, qpos_at, real_clip, rows_of, save_library, tracking
from support import assert_same, cli, constant, host_reads, python, rollout, tiny_run
from unilab.cli.main import main
from unilab.motions import library

SECONDS = {"long": 2.0, "other": 1.5, "short": 1.0}


def test_a_folder_of_mixed_formats_and_rates_gives_each_clip_at_one_rate():
    save_library()
    for name in ("clips/README.txt", "clips/._long.csv", "clips/.cache/x.npy", "clips/long.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("no motion")
    clips = unilab.motions.read("clips", MODEL, fps=60)
    assert [x.name for x in clips] == list(SECONDS)
    for clip, heading in zip(clips, (0.3, -2, 1), strict=True):
        times = np.arange(0, SECONDS[clip.name] + 0.01, 0.02)
        np.testing.assert_allclose(clip.qpos, qpos_at(times, heading), atol=3e-4)
        np.testing.assert_allclose(clip.qvel[1:-1, [0, 5]], np.tile([0.05, 0.2], (len(times) - 2, 1)), atol=1e-3)
        np.testing.assert_allclose(clip.qvel[1:-1, 7], 0.3 * np.sin(3 * times[1:-1]), atol=0.01)


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ("my [clips]/*.csv", ["long"]),
        ("my [clips]/**/*.npz", ["other"]),
        ("my [clips]/m*", ["other"]),
        ("linked", ["other"]),
        ("walk.npy", ["walk"]),
        (["my [clips]/short.csv.npy", "my [clips]"], ["short.csv", "long", "other", "short"]),
        (["my [clips]/long.csv", "copy"], ["my [clips]/long.csv", "copy/long.csv"]),
    ],
)
def test_globs_and_lists(files, names):
    save_library("my [clips]")
    np.save("my [clips]/short.csv.npy", CLIP)
    Path("copy").mkdir()
    Path("linked").mkdir()
    Path("linked/to").symlink_to("../my [clips]/more")
    Path("walk.npy").symlink_to(shutil.copy("my [clips]/short.npy", "blob"))
    shutil.copy("my [clips]/long.csv", "copy")
    assert list(tracking({"motion": files, "motion_fps": 60}).task.reference.seconds) == names


def test_frame_rates_can_be_given_by_name():
    options = save_library() | {"motion_fps": {".*": 60, "sh.*": 30}}
    shutil.copy("clips/short.npy", "clips/more")
    expected = {"long": 2.0, "other": 1.5, "short.npy": 2.0, "more/short.npy": 2.0}
    assert tracking(options).task.reference.seconds == pytest.approx(expected)


@pytest.mark.slow
def test_files_that_are_named_are_read_as_they_are_now_whatever_rate_the_run_had():
    run = tiny_run("tracking", save_library() | {"motion_fps": {"l.*": 60, "s.*": 60}}, iterations=0)
    np.save("clips/slow.npy", qpos_at(np.arange(181) / 60))

    def loaded(run, options=None):
        env = unilab.load(run, options, num_envs=1, backend="cpu")[0]
        return list(env.task.reference.seconds), env.cfg.max_episode_seconds

    assert loaded(run) == (list(SECONDS), 2)
    for path in ("clips", str(Path("clips").resolve())):
        assert loaded(run, {"motion": path}) == ([*SECONDS, "slow"], 3)
    assert loaded(run, {"motion": "clips/slow.npy"}) == (["slow"], 3)
    single = tiny_run("tracking", {"motion": "clips/long.csv", "motion_fps": 60}, iterations=0)
    assert loaded(single, {"motion": "clips/more/other.npz"}) == (["other"], 1.5)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("bad.csv", csv_text(rows_of(CLIP)[:, :-1]), r"bad\.csv, row 1 has 18 columns"),
        ("bad.csv", csv_text(rows_of(CLIP)[:2]), r"bad\.csv, of 0\.0167 s"),
        ("bad.npz", "no archive", r"Cannot read the motion .*bad\.npz"),
    ],
    ids=["columns", "short", "damaged"],
)
def test_one_bad_file_is_named_with_its_cause(name, text, expected):
    options = save_library()
    Path("clips", name).write_text(text)
    with pytest.raises(unilab.ConfigError, match=expected):
        tracking(options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"motion": "clips/*.bvh"}, "matches no"),
        ({"motion": "empty"}, "empty has no"),
        ({"motion": []}, "names nothing"),
        ({"motion": ["clips", "gone.csv"]}, "gone.csv does not exist"),
        ({"motion_fps": None}, "long.csv does not state its frame rate"),
        ({"motion_fps": {"lung": 60}}, "Did you mean 'long'"),
        ({"start_at": 1.2}, "not before the end of short"),
        ({"mirror": True, "joints": ["front_left_roll"]}, "cannot be mirrored"),
    ],
)
def test_bad_settings(options, expected):
    Path("empty").mkdir()
    with pytest.raises(unilab.ConfigError, match=expected):
        tracking(save_library() | options)


def test_reading_stops_at_the_limit(monkeypatch):
    monkeypatch.setattr(library, "MAX_HOURS", 3 / 3600)
    with pytest.raises(unilab.ConfigError, match=r"other\.npz, the motions pass the limit"):
        tracking(save_library())


def test_rotations_are_resampled_and_differenced_as_mujoco_does():
    Path("robot.xml").write_text(QUADRUPED)
    qpos = CLIP.copy()
    for frame, time in zip(qpos, np.arange(121) / 60, strict=True):
        mujoco.mju_quatIntegrate(frame[3:7], np.array([0.1 * np.sin(9 * time), 0.05, 3 * time]), 1)
    np.save("clip.npy", qpos)
    (clip,), speed, expected = unilab.motions.read("clip.npy", "robot.xml", fps=60), np.zeros(18), qpos[8].copy()
    mujoco.mj_differentiatePos(MODEL, speed, 1, qpos[8], qpos[9])
    mujoco.mj_integratePos(MODEL, expected, speed, 0.4)
    np.testing.assert_allclose(clip.qpos[7, 3:], expected[3:], atol=1e-6)
    mujoco.mj_differentiatePos(MODEL, speed, 0.04, clip.qpos[6].astype(float), clip.qpos[8].astype(float))
    np.testing.assert_allclose(clip.qvel[7], speed, atol=1e-5)


def test_a_motion_is_read_for_a_urdf():
    Path("dog.urdf").write_text(limbs_urdf(4))
    np.save("clip.npy", qpos := np.tile([0, 0, 0.32, 1, *[0] * 15], (11, 1)))  # on straight legs of 32 cm
    (clip,) = unilab.motions.read("clip.npy", "dog.urdf", fps=50)
    np.testing.assert_allclose(clip.qpos, qpos, atol=1e-6)


def test_a_base_that_does_not_float_is_refused():
    with pytest.raises(unilab.ConfigError, match="'front_left_shank' has no <freejoint/>"):
        unilab.motions.read("clip.npy", MODEL, base="front_left_shank")


def test_half_of_the_envs_get_mirror_images_and_an_evaluation_gets_none():
    env = tracking(save_library() | {"start_at": 0.9}, 6)

    def feet():
        """From the sensors, which know nothing of the tables."""
        return torch.stack([env.sim.site(f"unilab_foot{i}").xpos for i in range(4)], dim=1).clone()

    image = feet()[1] * torch.tensor([1, -1, 1])
    clip = int(env.task.reference.clip()[1])
    env.task.before_evaluation(env.sim)
    env.reset()
    assert env.task.reference.clip().tolist() == [0, 1, 2, 0, 1, 2]
    assert torch.cdist(image, feet()[clip]).amin(dim=1).max() < 1e-3 and feet()[:3].equal(feet()[3:])
    assert torch.cdist(image * torch.tensor([1, -1, 1]), feet()[clip]).amin(dim=1).max() > 0.01


@pytest.mark.slow
def test_a_mirrored_library_is_a_symmetric_task_unless_a_reward_has_a_side():
    class Lopsided(unilab.tasks.tracking.Tracking):
        def rewards(self, sim):
            return super().rewards(sim) | {"left": sim.joint("front_left_knee").qpos[:, 0]}

    for task, expected in (("tracking", True), (Lopsided, False)):
        env = tracking(save_library(), task=task)
        assert (env.task.mirror_symmetry(env.sim) is not None) == expected


def test_episodes_end_with_their_own_clip_and_starts_gather_in_the_clip_that_fails():
    options = save_library()
    leap = qpos_at(np.arange(61) / 60)
    leap[40:50, 2] += 0.3
    np.save("clips/short.npy", leap)
    env, frames = tracking(options, 200), torch.tensor([100, 75, 50])
    reference = env.task.reference
    assert (reference.clip() == 2).float().mean() == pytest.approx(0.24, abs=0.1)
    for _ in range(40):
        left = frames[reference.clip()] - env.task.frame(env.sim)
        step = env.step(constant(env))
        assert (left > 0).all() and step.truncated.equal((left == 1) & ~step.terminated)
    env.reset()
    assert (reference.clip() == 2).float().mean() > 0.4


def test_half_of_the_envs_drill_a_long_librarys_failures_in_training_alone():
    options = save_library()
    np.save("clips/short.npy", qpos_at(np.zeros(2401)))
    env = tracking(options, 400)
    sim, starts = env.sim, env.task.reference.starts
    env.task.before_training(sim)
    starts.note(torch.full((400,), 177 + 1060), torch.ones(400, dtype=torch.bool))  # 21.2 s into the third clip
    assert starts.is_drill().sum() == 200
    env.reset()
    is_before, drills = env.task.frame(sim) // 25 == 40, starts.is_drill()
    assert is_before[drills].float().mean() > 0.85 and is_before[~drills].float().mean() < 0.4
    for steps, share in ((99, 0), (125, 0.5), (151, 1)):
        sim.episode_step.fill_(steps)
        ends = env.task.truncations(sim)["practice_end"]
        assert float(ends[drills].float().mean()) == pytest.approx(share, abs=0.05) and not ends[~drills].any()
        assert env.task.metrics(sim)["success"][ends].all()
    env.task.before_evaluation(sim)
    assert not starts.is_drill().any()


@pytest.mark.slow
def test_no_host_read_and_replay_equals_eager_steps(warp):
    options = save_library() | {"noise": 1, "start_at": 0.9}
    replayed, eager = (tracking(options, 6, graphs=x, **warp) for x in ("on", "off"))
    with host_reads() as reads:
        steps = rollout(eager, 8)
    assert reads == [] and any(step.truncated.any() for step in steps)
    assert_same(rollout(replayed, 8), steps)


@pytest.mark.slow
def test_drills_begin_in_graphs_that_were_recorded_without_them(warp):
    options = save_library()
    np.save("clips/short.npy", qpos_at(np.zeros(2401)))
    env = tracking(options, 8, graphs="on", **warp)
    rollout(env, 1)
    env.task.before_training(env.sim)
    env.task.reference.starts.note(*(env.sim.tensor([x] * 8, type(x)) for x in (177 + 1060, True)))
    env.reset()
    with host_reads() as reads:
        ends = torch.stack([env.step(constant(env)).truncated for _ in range(150)])
    assert reads == [] and ends[99:, [2, 3, 6, 7]].any(dim=0).sum() >= 3  # a drill may start near a clip's end
    assert env.stats()["termination/practice_end"] > 0


@pytest.mark.slow
def test_eval_scores_each_clip_as_it_would_alone(capsys):
    options = save_library() | CALM | {"action_scale": 0.01}
    leap = qpos_at(np.arange(61) / 60)
    leap[40:50, 2] += 0.3
    np.save("clips/short.npy", leap)
    run = tiny_run("tracking", options, iterations=0)
    result = cli(capsys, "eval", run.dir, "episodes=5", "env.num_envs=4")
    assert [(x["name"], x["episodes"], x["metrics"]["success"]) for x in result["clips"]] == [
        ("long", 2, 1),
        ("other", 2, 1),
        ("short", 2, 0),
    ]
    assert result["episodes"] == 6 and result["metrics"]["success"] == pytest.approx(2 / 3)
    (alone,) = cli(capsys, "eval", run.dir, "episodes=1", "task.motion=clips/long.csv")["clips"]
    assert alone["name"] == "long" and alone["metrics"] == pytest.approx(result["clips"][0]["metrics"], abs=1e-4)
    assert main(["eval", str(run.dir), "episodes=1"]) == 0 and "\n  other  " in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_holds_its_library_once_and_needs_no_file():
    options = save_library()
    for index in range(20):
        np.save(f"clips/more{index}.npy", CLIP)
    run, small = tiny_run("tracking", options), tiny_run("tracking", options | {"motion": "clips/[lo]*.*"})
    (asset,) = (run.dir / "assets").iterdir()
    sizes = [(x.dir / "checkpoint_000002.pt").stat().st_size for x in (run, small)]
    assert asset.stat().st_size == 4 * 19 * (101 * 21 + 76 + 51) and sizes[0] - sizes[1] < asset.stat().st_size / 20
    shutil.move("clips", "moved")
    script = "import unilab; unilab.train(resume=%r, iterations=3, run_dir='branch', task_options={'noise': 0.5})"
    assert (result := python("-c", script % str(run.dir))).returncode == 0, result.stderr
    assert Path("branch/assets", asset.name).read_bytes() == asset.read_bytes()

    shutil.copy("branch/checkpoint_000003.pt", "alone.pt")
    refused = python("-m", "unilab", "eval", "alone.pt", "episodes=1")
    assert refused.returncode and f"assets/{asset.name}" in refused.stderr and "Traceback" not in refused.stderr
    other = python("-m", "unilab", "eval", "alone.pt", "episodes=1", "task.motion=moved/short.npy")
    assert other.returncode == 0, other.stderr


@pytest.mark.slow
def test_a_recording_gives_a_clip_for_each_episode_that_did_not_fail():
    path = unilab.record(tiny_run("velocity", CALM, iterations=0), "walk.npz", 35, num_envs=2, max_episode_seconds=0.3)
    arrays = dict(np.load(path))
    arrays["terminated"][14, 1], arrays["truncated"][14, 1] = True, False
    np.savez(path, **arrays)
    clips = unilab.motions.read(path, MODEL)
    assert [x.name for x in clips] == ["walk/0.0", "walk/0.1", "walk/1.1"]  # and not the five steps after those
    np.testing.assert_allclose(clips[2].qpos[:, 7:], arrays["qpos"][15:30, 1, 7:])


@pytest.mark.slow
def test_real_clips_of_two_formats_make_one_library():
    env = tracking({"motion": str(Path(real_clip("B_HandsUp.csv")).parent), "motion_fps": 60}, task="g1_tracking")
    seconds = env.task.reference.seconds
    assert len(seconds) == 5 and seconds["B_HandsUp.csv"] == pytest.approx(seconds["B_HandsUp.npz"], abs=0.05)
    assert env.task.mirror_symmetry(env.sim) and env.task.ignored_columns(env.sim)["action"] == list(range(15, 29))


def test_fine_tuning_takes_a_file_that_states_another_rate_than_the_runs_setting():
    run, frames = tiny_run("tracking", clip_options(), iterations=0), qpos_at(np.arange(26) / 25)
    np.savez("other.npz", qpos=frames, fps=25)
    tuned = tiny_run(None, {"motion": "other.npz"}, init_from=run.dir, iterations=0)
    assert unilab.load(tuned.dir, backend="cpu")[0].task.reference.seconds == {"other": pytest.approx(1.0)}


def test_a_git_lfs_pointer_is_named_as_one():
    Path("dance.csv").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(unilab.ConfigError, match="git lfs pull"):
        unilab.make("tracking", {"motion": "dance.csv", "motion_fps": 30}, backend="cpu")
