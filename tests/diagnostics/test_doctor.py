"""Each broken installation is a folder of stand-ins, ahead of the real packages on the path."""

import json
from pathlib import Path

import pytest

from support import python
from unilab.diagnostics import doctor


@pytest.fixture
def examine(tmp_path, monkeypatch):
    """With the probes' answers given, for what needs hardware. Returns the faults."""
    answers = {
        "torch_build": {"version": "2.16.0", "cuda": "13.2", "rocm": None, "gpus": []},
        "mujoco_build": {"version": "4.2.0"},
        "warp_build": {"version": "1.20.1", "cuda": "13.4"},
        "auto": {"backend": "cpu", "device": "cpu", "reason": "so"},
        "step": {"device": "cpu"},
    }
    monkeypatch.setattr(doctor, "_probe", lambda name, *_: answers[name])
    monkeypatch.setattr(doctor, "choose_gl", lambda: "egl")
    monkeypatch.setenv("PATH", str(tmp_path))
    pytest.importorskip("mujoco_warp")

    def faults(backend="auto", driver=None, **changes):
        for name, change in changes.items():
            answers[name] |= change
        if driver:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{driver}, NVIDIA A100'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        return {x.name: f"{x.detail} {x.fix}" for x in doctor.examine(backend) if x.status == "fault"}

    return faults


def test_an_old_driver_is_named_with_what_each_package_needs(examine):
    assert examine(driver="580.65.06") == {}
    (cause,) = examine(driver="535.104.05").values()
    assert "535.104.05 is too old: torch, built for CUDA 13.2, needs R580; warp" in cause
    assert "nvidia-driver-580" in cause
    assert examine("cpu") == {}


def test_a_rocm_torch_is_a_fault_only_with_mjwarp(examine):
    assert examine(torch_build={"cuda": None, "rocm": "7.2"}) == {}
    assert "ROCm build of torch" in examine("mjwarp")["mjwarp"]
    assert "backend=mujoco" in examine("mjwarp")["mjwarp"]


def test_a_missing_compiler_is_a_note_that_names_what_needs_it(examine, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    (note,) = [finding for finding in doctor.examine() if finding.name == "compiler"]
    assert note.status == "note" and "compile=true needs a C compiler on a GPU" in note.detail


def test_mismatched_engines_are_named(examine):
    assert "does not match mujoco 4.3.0" in examine(mujoco_build={"version": "4.3.0"})["mujoco-warp"]


def run(*words, **modules):
    for name, source in modules.items():
        Path(f"{name}.py").write_text(source)
    result = python("-P", "-m", "unilab", "doctor", "--json", *words, PYTHONPATH=str(Path.cwd()))
    assert "Traceback" not in result.stderr
    return result.returncode, {x["name"]: x for x in json.loads(result.stdout)["findings"]}


def test_it_runs_with_no_warp_and_a_torch_that_aborts():
    status, found = run(warp="raise ModuleNotFoundError('No module named warp')", torch="import os; os.abort()")
    assert status == 1
    assert "No module named warp" in found["warp"]["detail"]
    assert "--reinstall-package warp-lang" in found["warp"]["fix"]
    assert "SIGABRT" in found["torch"]["detail"]
    assert found["mujoco"]["status"] == "ok"


@pytest.mark.slow
def test_a_sound_installation_steps_and_says_what_auto_picks():
    status, found = run("backend=cpu")
    assert (status, found["cpu"]["detail"]) == (0, "steps on cpu")
    assert "because" in found["auto"]["detail"]


@pytest.mark.slow
def test_a_backend_that_aborts_is_a_finding():
    Path("crash-1.dist-info").mkdir()
    Path("crash-1.dist-info/METADATA").write_text("Name: crash\nVersion: 1\n")
    Path("crash-1.dist-info/entry_points.txt").write_text("[unilab.backends]\ncrash = crash:factory\n")
    status, found = run("backend=crash", crash="import os\nfactory = lambda *_, **__: os.abort()")
    assert status == 1
    assert "SIGABRT" in found["crash"]["detail"]
