"""Examines an installation. Torch and the engines are imported only in child processes, which may crash."""

import json
import logging
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any, Literal

from unilab.backends.registry import backend_names
from unilab.common.subprocesses import ChildError, run_module
from unilab.errors import ConfigError, one_line
from unilab.viewing.gl import choose_gl

log = logging.getLogger(__name__)

_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version, from NVIDIA's release notes
_REINSTALL = "In the clone: uv sync --reinstall-package {}"
_CUDA_PROFILE = "In the clone: python scripts/profiles.py install cuda"


@dataclass
class Finding:
    """A "note" limits what works, and a "fault" stops what was asked for."""

    name: str
    status: Literal["ok", "note", "fault"]
    detail: str
    fix: str | None = None


def examine(backend: str = "auto") -> list[Finding]:
    """With a `backend` other than auto, only that one is stepped, and only what it needs can be a fault."""
    findings = [Finding("python", "ok", f"{platform.python_version()} on {platform.platform()}")]
    builds = {}
    for name, package in {"torch": "torch", "mujoco": "mujoco", "warp": "warp-lang"}.items():
        try:
            builds[name] = _probe(f"{name}_build")
            findings.append(Finding(name, "ok", _describe(builds[name])))
        except ChildError as error:
            findings.append(Finding(name, "fault", f"cannot be imported: {error}", _REINSTALL.format(package)))
    rocm = bool(builds.get("torch", {}).get("rocm"))
    needs_warp = backend == "mjwarp" or (backend == "auto" and not rocm)
    findings.append(_mujoco_warp(builds.get("mujoco", {}).get("version")))
    for finding in findings[-2:]:
        finding.status = "note" if finding.status == "fault" and not needs_warp else finding.status
    if rocm and backend == "mjwarp":
        cause = "this is a ROCm build of torch, and backend=mjwarp needs an NVIDIA GPU"
        findings.append(Finding("mjwarp", "fault", cause, "unilab train backend=mujoco"))
    has_warp = all(finding.status == "ok" for finding in findings[3:])
    findings += [] if rocm else [_driver(builds, backend)]
    findings += [_gl(), _compiler()]
    if {"torch", "mujoco"} <= builds.keys():
        names = backend_names() if backend == "auto" else [backend]
        findings += _backends([name for name in names if name != "mjwarp" or (has_warp and not rocm)], backend)
    return findings


def _probe(*arguments: str) -> dict[str, Any]:
    return dict(json.loads(run_module("unilab.diagnostics.probe", *arguments, timeout=1200).splitlines()[-1]))


def _describe(build: dict[str, Any]) -> str:
    words = [build["version"]]
    if "cuda" in build:
        words.append(f"built for {'ROCm' if build.get('rocm') else 'CUDA' if build['cuda'] else 'the CPU'}")
        words[-1] += f" {build.get('rocm') or build['cuda'] or ''}".rstrip()
    if "gpus" in build:
        words.append(f"sees {', '.join(build['gpus']) or 'no GPU'}")
    return ", ".join(words)


def _mujoco_warp(mujoco_version: str | None) -> Finding:
    version = next((package.version for package in distributions(name="mujoco-warp")), None)
    if version is None:
        return Finding("mujoco-warp", "fault", "is not installed", _REINSTALL.format("mujoco-warp"))
    if mujoco_version and version.split(".")[:2] != mujoco_version.split(".")[:2]:
        cause = f"{version} does not match mujoco {mujoco_version}: their first two numbers must agree"
        return Finding("mujoco-warp", "fault", cause, _REINSTALL.format("mujoco --reinstall-package mujoco-warp"))
    return Finding("mujoco-warp", "ok", version)


def _driver(builds: dict[str, dict[str, Any]], backend: str) -> Finding:
    severity: Literal["note", "fault"] = "note" if backend == "cpu" else "fault"
    query = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
        version, _, gpu = answer.partition("\n")[0].partition(", ")
        release = int(version.partition(".")[0])
    except FileNotFoundError:
        return Finding("driver", "note", "there is no NVIDIA driver: nvidia-smi was not found")
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        said = one_line(getattr(error, "stdout", None) or error)
        return Finding("driver", severity, f"nvidia-smi fails: {said}", "After a driver update: sudo reboot")
    cuda = {name: build["cuda"] for name, build in builds.items() if build.get("cuda")}
    oldest = {name: _OLDEST_DRIVER.get(built.partition(".")[0], 0) for name, built in cuda.items()}
    if unmet := [
        f"{name}, built for CUDA {cuda[name]}, needs R{oldest[name]}" for name in cuda if release < oldest[name]
    ]:
        fix = f"On Ubuntu: sudo apt install nvidia-driver-{max(oldest.values())}. Until then: unilab train backend=cpu"
        return Finding("driver", severity, f"{version} is too old: {'; '.join(unmet)}", fix)
    if "torch" in builds and "torch" not in cuda:
        return Finding("driver", severity, f"{version} drives a {gpu}, which this torch cannot use", _CUDA_PROFILE)
    return Finding("driver", "ok", f"{version}, for a {gpu}")


def _gl() -> Finding:
    try:
        return Finding("gl", "ok", f"videos are drawn with {choose_gl() or 'the system library'}")
    except ConfigError as error:
        return Finding("gl", "note", str(error), "sudo apt install libosmesa6")


def _compiler() -> Finding:
    """Only `env.compile=true` needs one. Warp brings its own."""
    needs = "env.compile=true needs a C compiler on a GPU, where Triton builds with it, and a C++ compiler on the CPU"
    usual = {"CC": ("gcc", "clang"), "CXX": ("g++", "clang++")}
    found = [next(filter(shutil.which, [os.environ[x]] if x in os.environ else usual[x]), None) for x in usual]
    if None in found:
        lacking = " or ".join(kind for kind, name in zip(("C", "C++"), found, strict=True) if name is None)
        return Finding("compiler", "note", f"there is none for {lacking}. {needs}", "sudo apt install build-essential")
    return Finding("compiler", "ok", f"{found[0]} and {found[1]}. {needs}")


def _backends(names: list[str], asked: str) -> list[Finding]:
    try:
        auto = _probe("auto")
    except ChildError as error:
        return [Finding("auto", "fault", f"cannot choose a backend: {error}", _CUDA_PROFILE)]
    findings = [Finding("auto", "ok", "picks {backend} on {device}, because {reason}".format(**auto))]
    for name in names:
        log.info(
            "Stepping %s.%s", name, " The first time, it compiles for a minute or two." if name == "mjwarp" else ""
        )
        without_gpu = name == "mjwarp" and "mjwarp" not in (auto["backend"], asked)
        try:
            device = _probe("step", name, *(["cpu"] if without_gpu else []))["device"]
            findings.append(Finding(name, "ok", f"steps on {device}"))
        except ChildError as error:
            other = "mujoco" if name == "cpu" else "cpu"
            fix = f"{_CUDA_PROFILE}. Or: unilab train backend={other}"
            findings.append(Finding(name, "fault", f"cannot step: {error}", fix))
    return findings
