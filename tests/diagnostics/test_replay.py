import json
import re
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch

import unilab
from support import BOX, Box, Busy, at, build, cli_error, constant, diagnose, require_gl, rollout, video_frames
from unilab.env.faults.dump import Dump


class Pushed(Box):
    """In step 12, env 2's arm is pushed so hard that it passes 1e6 rad/s."""

    def advance(self, sim, terminated, truncated):
        sim.write("qfrc_applied", 1e7, at(sim, 11, 2), joint="swing")


class BadReward(Busy):
    def terminations(self, sim):
        return {}

    def advance(self, sim, terminated, truncated):
        pass

    def rewards(self, sim):
        return {"odd": torch.where(at(sim, 7, 1), torch.nan, sim.time)}


def fault(task, error=unilab.DivergenceError, **cfg):
    with pytest.raises(error) as caught:
        rollout(build(task, **{"on_divergence": "raise", "dump_dir": "dumps", **cfg}), 70)
    assert str(caught.value.dump) in str(caught.value)
    return caught.value.dump


def test_a_divergence_20_steps_before_the_read_is_reproduced(engine, capsys):
    graphs = {"graphs": "on"} if engine["backend"] == "mjwarp" else {}
    status, result = diagnose(capsys, "replay", fault(Pushed(), **engine, **graphs))
    assert (status, result["env"], result["step"], result["c_engine_fails"]) == (1, 2, 12, True)
    assert (result["first_wrong"]["step"], result["first_wrong"]["joint"]) == (12, "swing")
    assert result["recorded_steps"] == [1, 12]


def test_an_unstable_servo_is_traced_to_where_plain_mujoco_runs_away(capsys):
    xml = BOX.replace('integrator="implicitfast"', "").replace('kp="3"', 'kp="2600"')
    env = build(Box(xml=xml), on_divergence="raise", recorder_steps=40, dump_dir="dumps")
    with pytest.raises(unilab.DivergenceError) as caught:
        for _ in range(70):
            env.step(constant(env, 0.01))
    model = mujoco.MjModel.from_xml_string(xml)
    data, substeps = mujoco.MjData(model), 0
    data.ctrl = 0.01
    while np.abs(data.qvel).max() <= 100:
        mujoco.mj_step(model, data)
        substeps += 1
    first = diagnose(capsys, "replay", caught.value.dump)[1]["first_wrong"]
    assert (2 * (first["step"] - 1) + first["substep"], first["joint"]) == (substeps, "swing")


def test_a_dump_holds_its_envs_states_controls_and_randomised_values(engine):
    env = build(BadReward(), dump_dir="dumps", **engine)
    mass, states, controls = env.sim.param("body_mass")[1].cpu().numpy().copy(), [], []
    for step in range(40):
        states.append(env.sim.qpos[1].cpu().numpy().copy())
        controls.append(0.01 * step)
        try:
            env.step(constant(env, controls[-1]))
        except unilab.NonFiniteError as error:
            dump = Dump.open(error.dump)
    np.testing.assert_array_equal(dump.rows["qpos"], states[:7])
    np.testing.assert_allclose(dump.rows["ctrl"][:, 0], controls[:7], atol=1e-7)
    np.testing.assert_allclose(dump.model.body_mass, mass, 1e-6)
    assert not np.allclose(env.sim.param("body_mass")[1].cpu(), mass)  # its reset has drawn others since


def test_a_bad_term_is_not_blamed_on_the_physics(capsys):
    result = diagnose(capsys, "replay", fault(BadReward(), unilab.NonFiniteError))[1]
    assert (result["env"], result["c_engine_fails"]) == (1, False)
    assert (result["first_wrong"]["step"], result["first_wrong"]["term"]) == (7, "odd")


def test_a_warning_names_its_dump_too(engine):
    with pytest.warns(RuntimeWarning, match="unilab replay") as caught, build(Pushed(), dump_dir="d", **engine) as env:
        rollout(env, 40)
    path = re.search(r"unilab replay (\S+)", str(caught.pop(RuntimeWarning).message))[1]
    assert Dump.open(Path(path)).fault.env == 2


def test_with_no_recorder_or_no_folder_the_fault_is_still_raised():
    Path("file").touch()
    for cfg in ({"recorder_steps": 0}, {"dump_dir": "file/dumps"}):
        with pytest.raises(unilab.DivergenceError, match="step 12 in env 2") as caught:
            rollout(build(Pushed(), on_divergence="raise", **cfg), 40)
        assert caught.value.dump is None


@pytest.mark.slow
def test_a_replay_makes_a_video(capsys):
    require_gl()
    diagnose(capsys, "replay", fault(Pushed()), "video=fault.mp4")
    frames = video_frames("fault.mp4")
    assert len(frames) > 20
    assert frames[0].std() > 0


def test_a_bad_dump_gets_one_clear_message(capsys):
    good = fault(Pushed())
    whole, arrays = good.read_bytes(), dict(np.load(good))
    middle = len(whole) // 2
    for contents in (b"", whole[:middle], b"<mujoco/>", whole[:middle] + bytes(50) + whole[middle + 50 :]):
        Path("bad.npz").write_bytes(contents)
        assert "bad.npz is cut off, damaged or not a dump" in cli_error(capsys, "replay", "bad.npz")
    header = json.loads(arrays["header.json"].tobytes())
    for change, cause in (({"version": 2}, "Upgrade unilab"), ({"fault": {}}, "damaged"), ({"sim_dt": "a"}, "damaged")):
        np.savez("bad.npz", **arrays | {"header.json": np.frombuffer(json.dumps(header | change).encode(), np.uint8)})
        assert cause in cli_error(capsys, "replay", "bad.npz")
    np.savez("bad.npz", **{name: x for name, x in arrays.items() if name != "rows/qpos"})
    assert "lacks rows/qpos" in cli_error(capsys, "replay", "bad.npz")
    np.savez("bad.npz", **arrays | {"rows/qpos": np.array([print], object)})
    assert "damaged" in cli_error(capsys, "replay", "bad.npz")
    assert "none.npz does not exist" in cli_error(capsys, "replay", "none.npz")
