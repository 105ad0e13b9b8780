"""Searches for a faster variant of a model that stays stable and close to the original, and writes it."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mujoco
import torch

from unilab.common.files import replacing
from unilab.diagnostics.tune.candidates import Change, candidates
from unilab.diagnostics.tune.model_costs import describe_costs
from unilab.diagnostics.tune.trials import MAX_DRIFT, Baseline
from unilab.env.scene import compile_model, silence_mujoco
from unilab.errors import ConfigError, one_line
from unilab.robots.editing import move_beside
from unilab.robots.loading import read_robot

log = logging.getLogger(__name__)

_MARGIN = 0.8  # the search keeps to this share of the allowed drift, since other controls drift otherwise
_QUICK_SECONDS, _CAREFUL_SECONDS = 0.5, 2.0  # of timing: in the search, and for the figure that is reported
_WORTHWHILE = 1.03  # a smaller gain is lost in the noise of timing


@dataclass
class _Trial:
    changes: list[Change]
    verdict: str
    stable: bool = False
    drift: dict[str, float] | None = None
    speed_up: float | None = None
    """None unless it is stable: a simulation that blew up has no speed."""

    def report(self) -> dict[str, Any]:
        return vars(self) | {"changes": [change.label for change in self.changes]}


def tune(source: str, out: Path, backend: str, device: torch.device) -> dict[str, Any]:
    silence_mujoco()
    search = _Search(read_robot(source), backend, device)
    result = describe_costs(search.baseline.original) | {"backend": backend, "out": None, "best": None}
    if not search.baseline.original_is_stable:
        fault = "The model itself blows up under random controls. Shorten its timestep, or lower its gains."
        return result | {"fault": fault, "trials": []}
    changes = candidates(search.baseline, backend == "mjwarp")
    log.info("Trying %d changes, each alone and then together.", len(changes))
    singles = [search.attempt([change]) for change in changes]
    # A time step and an integrator decide each other's worth, so they are searched together before the rest is added.
    steps = [change for change in changes if change.kind == "time step"]
    for integrator in [change for change in changes if change.kind == "integrator"]:
        for step in steps:
            if not search.attempt([step, integrator]).stable:
                break
    additions = [
        x.changes[0] for x in singles if x.verdict == "safe" and x.changes[0].kind not in ("time step", "integrator")
    ]
    bases = [x for x in search.ranked() if {change.kind for change in x.changes} <= {"time step", "integrator"}]
    for best in bases[:2] or [_Trial([], "safe", speed_up=1.0)]:
        for change in additions:
            trial = search.attempt([x for x in best.changes if x.kind != change.kind] + [change])
            if trial.verdict == "safe" and (trial.speed_up or 0) > _WORTHWHILE * (best.speed_up or 0):
                best = trial
        search.finalists.append(best)
    for trial in sorted(search.finalists, key=lambda x: -(x.speed_up or 0)) + search.ranked():
        if (trial.speed_up or 0) > _WORTHWHILE and (confirmed := search.write_if_confirmed(trial, out)):
            result |= {"out": str(out), "best": confirmed.report()}
            break
    return result | {"real_time_factor": search.original_speed, "trials": [trial.report() for trial in search.trials]}


class _Search:
    def __init__(self, spec: mujoco.MjSpec, backend: str, device: torch.device) -> None:
        self._spec = spec
        self.baseline = Baseline(compile_model(spec), backend, device)
        self.trials: list[_Trial] = []
        self.finalists: list[_Trial] = []
        self.original_speed = self.baseline.real_time_factor(self.baseline.original, _CAREFUL_SECONDS)

    def ranked(self) -> list[_Trial]:
        return sorted((x for x in self.trials if x.verdict == "safe"), key=lambda x: -(x.speed_up or 0))

    def attempt(self, changes: list[Change]) -> _Trial:
        try:
            trial = self._judged(changes, self._changed(changes).compile())
        except ValueError as error:
            trial = _Trial(changes, f"rejected: {one_line(error)}")
        self.trials.append(trial)
        return trial

    def write_if_confirmed(self, trial: _Trial, out: Path) -> _Trial | None:
        """Judges the very text that is written, with controls that the search has not seen."""
        spec = self._changed(trial.changes)
        move_beside(spec, out)
        try:
            written = mujoco.MjSpec.from_string(text := spec.to_xml())
            written.modelfiledir = spec.modelfiledir
            model = written.compile()
            self.original_speed = self.baseline.real_time_factor(self.baseline.original, _CAREFUL_SECONDS)
            if (confirmed := self._judged(trial.changes, model, final=True)).verdict != "safe":
                trial.verdict = f"{confirmed.verdict}, with fresh controls"
                return None
            with replacing(out) as partial:
                partial.write_text(text, "utf-8")
        except (ValueError, OSError) as error:
            raise ConfigError(f"Cannot write {out}: {error}. Choose a place beside the model with out=FILE.") from None
        return confirmed

    def _changed(self, changes: list[Change]) -> mujoco.MjSpec:
        spec = self._spec.copy()
        for change in changes:
            change.apply(spec)
        return spec

    def _judged(self, changes: list[Change], model: mujoco.MjModel, final: bool = False) -> _Trial:
        drift = self.baseline.drift(model, fresh_controls=final)
        options = {key: value for change in changes for key, value in change.options.items()}
        seconds = _CAREFUL_SECONDS if final else _QUICK_SECONDS
        rate = self.baseline.is_stable(model) and self.baseline.real_time_factor(model, seconds, **options)
        if not rate:
            return _Trial(changes, "rejected: unstable", False, drift)
        close = all(drift[unit] <= limit * (1 if final else _MARGIN) for unit, limit in MAX_DRIFT.items())
        return _Trial(changes, "safe" if close else "rejected: drifts", True, drift, rate / self.original_speed)
