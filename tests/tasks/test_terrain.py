"""Each kind of generated ground, measured with `mj_ray`."""

from pathlib import Path

import mujoco
import numpy as np
import pytest
import yaml

import unilab
from legged_support import CALM, assert_stands
from support import cli, cli_error, tiny_run
from unilab.tasks.velocity import Velocity

KINDS = ["stairs_up", "stairs_down", "gaps", "stones", "boxes"]


class Wavy(Velocity):
    def terrain_waves(self, tile):
        tile.add_heights(lambda x, y: 0.1 * tile.difficulty * np.sin(np.pi * x / 2) + 0.02 * np.cos(np.pi * y))
        tile.add_box(top=0.3, x=1, y=1, length=0.2, width=0.4)

    def terrain_nothing(self, tile):
        pass

    def terrain_deaf(self):
        pass

    def terrain_nowhere(self, tile):
        tile.add_box()
        tile.start_within = -1

    def terrain_isle(self, tile):
        tile.add_box(length=1, width=1)

    def terrain_table(self, tile):
        tile.add_heights(np.zeros((16, 16)))


def make(kind, task="velocity", num_envs=2, **terrain):
    return unilab.make(
        task, CALM | {"terrain": {"kinds": [kind], "levels": 1} | terrain}, num_envs=num_envs, backend="cpu"
    )


def heights(env, x, y=0.0):
    model, data = env.sim.model, mujoco.MjData(env.sim.model)
    data.qpos[:3] = 100
    mujoco.mj_kinematics(model, data)
    starts = np.stack(np.broadcast_arrays(x, y, 5.0), axis=-1)
    return np.array([5 - mujoco.mj_ray(model, data, x, [0, 0, -1.0], None, True, -1, None) for x in starts])


@pytest.mark.parametrize(("kind", "steps"), [("stairs_up", range(6)), ("stairs_down", range(5, -1, -1))])
def test_stairs_have_five_risers_of_their_height_and_treads_of_30_cm(kind, steps):
    env, middles = make(kind, stair_height=0.15), 0.35 + 0.3 * np.arange(6)
    for x, y in [(middles - 0.14, 0), (-middles - 0.14, 0), (0, middles + 0.14)]:
        assert heights(env, x, y) == pytest.approx(0.15 * np.array(steps), abs=1e-6)
    assert env.task.collisions == "all"  # or shins would pass through the risers


@pytest.mark.parametrize(("kind", "each", "count"), [("gaps", 0.3, 2), ("stones", 0.15, 8)])
def test_gaps_have_their_width(kind, each, count):
    is_gap = heights(make(kind, gap_width=0.3), np.arange(-2, 2, 0.005) + 1e-4, 2.0) < -0.4
    assert 0.005 * is_gap.sum() == pytest.approx(each * count, abs=0.02) and (np.diff(1 * is_gap) > 0).sum() == count


def test_boxes_are_scattered_up_to_their_height():
    tops = heights(make("boxes", box_height=0.2), *np.random.default_rng(0).uniform(-2, 2, (2, 500)))
    assert 0.15 < tops.max() <= 0.2 and 0.1 < (tops > 1e-6).mean() < 0.5 and len(np.unique(tops.round(5))) > 8


@pytest.mark.parametrize("kind", [*KINDS, "waves"])
def test_each_kind_repeats_and_the_map_has_it_and_a_robot_starts_standing_on_it(kind):
    env, (x, y) = make(kind, Wavy, num_envs=8), np.random.default_rng(0).uniform([[-3], [-3]], [[-1], [3]], (2, 300))
    true = heights(env, x, y)
    assert heights(env, x + 4, y) == pytest.approx(true, abs=1e-5)
    assert (np.abs(env.task.ground(env.sim.tensor(np.c_[x, y])).numpy() - true) < 0.01).mean() > 0.9  # but at edges
    if kind != "waves":
        assert_stands(env, 25)


def test_a_kind_of_ones_own_is_one_method_and_is_stored_with_the_run(capsys):
    run = tiny_run(Wavy, {"terrain": {"kinds": ["waves"], "levels": 2}}, iterations=0)
    for options, size in [(None, 0.05), ({"terrain": {"levels": 1}}, 0.1)]:
        env, _ = unilab.load(run.dir, options, num_envs=1, backend="cpu")
        x = np.arange(-2, 2, 0.25) + 1e-6
        assert heights(env, x, 1e-6) == pytest.approx(size * np.sin(np.pi * x / 2) + 0.02, abs=1e-4)
        assert heights(env, [1.05, 1.15], 1.15)[0] == pytest.approx(0.3)
    assert cli(capsys, "eval", run.dir, "episodes=1", "env.max_episode_seconds=0.1")["episodes"] == 1


def test_an_unknown_or_an_empty_kind_is_refused(capsys):
    error = cli_error(capsys, "train", "task=velocity", "task.terrain.kinds=[stair_up]")
    assert "Did you mean 'stairs_up'" in error and "terrain_stair_up(self, tile)" in error
    with pytest.raises(unilab.ConfigError, match=r"terrain_nothing\(\) made no ground"):
        make("nothing", Wavy)
    with pytest.raises(unilab.ConfigError, match=r"Write it as terrain_deaf\(self, tile\)"):
        make("deaf", Wavy)
    with pytest.raises(unilab.ConfigError, match="start_within to -1"):
        make("nowhere", Wavy)
    with pytest.raises(unilab.ConfigError, match=r"no ground at \[-2.0, -2.0\] m.*Lower tile.start_within"):
        make("isle", Wavy)
    with pytest.raises(unilab.ConfigError, match="Give a function of x and y"):
        make("table", Wavy)


def test_a_grid_without_a_scan_is_pointed_out(caplog):
    unilab.make("velocity", CALM | {"scan_grid": {"ahead": (0, 1, 3)}}, num_envs=1, backend="cpu")
    assert "task.height_scan=true" in caplog.text


@pytest.mark.parametrize("kind", ["stairs_up", "boxes", "waves"])
def test_a_pattern_goes_on_to_the_end_of_a_wider_margin(kind):
    env, (x, y) = make(kind, Wavy, margin=5), np.random.default_rng(0).uniform(-7, 7, (2, 300))
    assert heights(env, x, y) == pytest.approx(heights(env, (x + 2) % 4 - 2, (y + 2) % 4 - 2), abs=1e-5)


def test_a_student_gets_its_teachers_scan_grid_and_no_other(capsys):
    grid = {"ahead": [0, 0.5, 3], "left": [-0.1, 0.1, 2], "sees_movers": True}
    teacher = tiny_run("velocity", {"height_scan": True, "scan_grid": grid}, iterations=0, run_dir="teacher").dir
    words = ["train", "task=velocity", "task.height_scan=critic", "algo=distill", f"algo.teacher={teacher}"]
    words += ["iterations=0", "env.num_envs=2", "env.backend=cpu"]
    cli(capsys, *words, "run_dir=student")
    assert yaml.safe_load(Path("student/config.yaml").read_text())["task"]["scan_grid"] == grid
    assert "scan_grid" in cli_error(capsys, *words, "task.scan_grid.ahead=[1,2,3]")
