import gc
import re
from pathlib import Path

import pytest

from support import ROOT, cli, cli_error, diagnose, menagerie, presets

PLANTED = Path(__file__).with_name("planted.py")
ROBOTS = {"go1": "unitree_go1", "g1": "unitree_g1", "cassie": "agility_cassie", "lift": "franka_emika_panda"}
COLLECTIONS = []


def marks():
    for number, line in enumerate(PLANTED.read_text().splitlines(), 1):
        if match := re.match(r"class (\w+)", line):
            name = match[1]
        if match := re.search(r"  # finds: (.*)", line):
            yield pytest.param(name, number, match[1], id=name)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "line", "kind"), list(marks()))
def test_a_planted_fault_is_found_at_its_line(name, line, kind, capsys):
    if kind == "backends disagree":
        pytest.importorskip("mujoco_warp")
    status, result = diagnose(capsys, "check", f"task={PLANTED}:{name}")
    assert status == 1
    assert [(Path(x["file"]), x["line"], x["kind"]) for x in result["findings"]] == [(PLANTED, line, kind)]


def test_people_get_the_line_and_the_fix(capsys):
    from unilab.cli.main import main

    assert main(["check", f"task={PLANTED}:BooleanIndex"]) == 1
    assert re.search(r"planted.py:\d+: data-dep.*\n +self.goal\[mask\].*\n.*torch.where", capsys.readouterr().out)


@pytest.mark.release
@pytest.mark.parametrize(
    "task", [*presets(), f"{ROOT}/examples/reacher.py:Reacher", f"{ROOT}/examples/motor.py:MotorReacher"]
)
@pytest.mark.parametrize("other", ["cpu", "mjwarp"])
def test_nothing_is_found_in_a_shipped_task(task, other, capsys):
    if robot := ROBOTS.get(task.partition("_")[0]):
        menagerie(robot)
    assert cli(capsys, "check", f"task={task}", f"backend={other}")["findings"] == []


def test_an_import_during_a_step_is_not_taken_for_the_task(capsys):
    Path("on_first_use.py").write_text("total = 0\nfor _ in range(3):\n    total += 1\n")
    source = "from unilab.tasks.cartpole import Cartpole\nclass Lazy(Cartpole):\n    def measure(self, sim):\n"
    Path("lazy.py").write_text(source + "        import on_first_use\n")
    assert cli(capsys, "check", "task=lazy.py:Lazy", "backend=cpu")["findings"] == []


def test_a_garbage_collection_callback_is_not_taken_for_the_task(capsys):
    def count(phase, info):
        COLLECTIONS.append(phase)

    gc.callbacks.append(count)
    try:
        assert cli(capsys, "check", "task=cartpole", "backend=cpu")["findings"] == []
    finally:
        gc.callbacks.remove(count)
    assert COLLECTIONS


def test_a_mistake_in_the_command_is_no_finding(capsys):
    assert "task=NAME" in cli_error(capsys, "check")
    assert "Did you mean 'cartpole'" in cli_error(capsys, "check", "task=cartpoel")
    assert "dog.xml does not exist" in cli_error(capsys, "check", "task=velocity", "task.robot=dog.xml")


def test_a_start_state_that_the_model_does_not_allow_gets_a_note(capsys):
    Path("bad.py").write_text(
        "import support\nclass Bad(support.Box):\n"
        "    xml = support.BOX.replace('damping=', 'range=\"-10 10\" damping=')\n"
        "    def setup(self, sim):\n        self.start = sim.tensor([0, 0, 0.02, 1, 0, 0, 0, 0.5])\n"
        "    def reset(self, sim, mask):\n        sim.write('qpos', self.start, mask)\n"
    )
    notes = " ".join(cli(capsys, "check", "task=bad.py:Bad", "backend=cpu")["notes"])
    assert "floor inside box by 0.030" in notes and "joint swing past its range by 0.325" in notes
