"""Tests a backend against a plain `mj_step` loop, which shares no code with any backend."""

import contextlib
import copy
from collections.abc import Callable

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.backends.base import FIELDS, FORCE_FIELDS, WRITABLE_FIELDS, Backend
from unilab.backends.registry import choose_backend, create_backend
from unilab.common.mjmodel import model_field
from unilab.config.env import EnvCfg, env_backend_kwargs
from unilab.env.scene import silence_mujoco

# A smooth scene with something in every field: a free body, an arm with a lagging servo, a tendon and a mocap body.
_SCENE = """
<mujoco>
  <option timestep="0.004" gravity="0 0 -3"/>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <body name="marker" mocap="true" pos="1 0 0"><geom size="0.05"/></body>
    <body name="drifter" pos="0 1 1"><freejoint/><geom type="box" size="0.1 0.15 0.2"/></body>
    <body name="upper" pos="0 0 1">
      <joint name="shoulder" axis="0 1 0" damping="0.2"/>
      <geom type="capsule" fromto="0 0 0 0.3 0 0" size="0.04"/>
      <body name="lower" pos="0.3 0 0">
        <joint name="elbow" axis="0 1 0" damping="0.1"/>
        <geom type="capsule" fromto="0 0 0 0.3 0 0" size="0.03"/>
        <site name="tip" pos="0.3 0 0"/>
      </body>
    </body>
  </worldbody>
  <tendon><fixed><joint joint="shoulder" coef="1"/><joint joint="elbow" coef="0.5"/></fixed></tendon>
  <actuator>
    <motor joint="shoulder" ctrlrange="-2 2"/>
    <position joint="elbow" kp="2" timeconst="0.05"/>
  </actuator>
  <sensor>
    <framepos objtype="site" objname="tip"/>
    <velocimeter site="tip"/>
    <accelerometer site="tip"/>
  </sensor>
</mujoco>
"""
_FRESH_SENSORS = 6  # the rest is the accelerometer, which holds the last substep's value
_ENVS = 4
_TOLERANCE = 1e-3  # a float32 engine's rounding over these few steps is far smaller, and a stale field's error larger


class _Trial:
    """A backend beside its oracle, both given the same calls."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.rng = backend, np.random.default_rng(0)
        self.models = [copy.copy(backend.model) for _ in range(_ENVS)]
        self.data = [mujoco.MjData(model) for model in self.models]
        self.fields = {name: backend.field(name) for name in FIELDS}  # kept, since their addresses must not change

    def tensor(self, values: object) -> Tensor:
        return torch.tensor(np.asarray(values), dtype=torch.float32, device=self.backend.device)

    def mask(self, *envs: int) -> Tensor:
        return self.tensor(np.isin(np.arange(_ENVS), envs)).bool()

    def step(self, nsteps: int = 3, ctrl: np.ndarray | None = None) -> None:
        ctrl = self.rng.uniform(-1, 1, (_ENVS, 2)) if ctrl is None else ctrl
        self.backend.step_tensor(self.tensor(ctrl), nsteps)
        for model, data, row in zip(self.models, self.data, ctrl, strict=True):
            data.ctrl[:] = np.nan_to_num(row, posinf=0, neginf=0)
            mujoco.mj_step(model, data, nsteps)
            solved = copy.copy(data)
            mujoco.mj_forward(model, solved)
            data.cfrc_ext[:] = solved.cfrc_ext

    def write(self, name: str, values: np.ndarray, *envs: int) -> None:
        self.backend.write(name, self.tensor(values), self.mask(*envs))
        for env in envs:
            getattr(self.data[env], name)[:] = values[env]

    def compare(self, names: tuple[str, ...] = FIELDS) -> None:
        for env, (model, stepped) in enumerate(zip(self.models, self.data, strict=True)):
            fresh = copy.copy(stepped)
            mujoco.mj_forward(model, fresh)
            fresh.sensordata[_FRESH_SENSORS:] = stepped.sensordata[_FRESH_SENSORS:]
            for name in names:
                expected = np.asarray(getattr(stepped if name in FORCE_FIELDS else fresh, name))
                field = self.fields[name]
                _require(field.dtype == torch.float32, f"{name} is {field.dtype}, not float32")
                _require(field.shape == (_ENVS, *expected.shape), f"{name} has shape {tuple(field.shape)}")
                got = field[env].cpu().numpy()
                np.testing.assert_allclose(got, expected, _TOLERANCE, _TOLERANCE, err_msg=f"{name} of env {env}")


def _require(condition: object, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)


def _steps_match_mujoco_and_leave_fields_fresh(trial: _Trial) -> None:
    for nsteps in (1, 4, 4, 7, 10):
        trial.step(nsteps)
        trial.compare()
    _require(not trial.backend.diverged.any() and not trial.backend.overflow.any(), "a sound env was flagged")


def _writes_read_back_and_touch_only_the_mask(trial: _Trial) -> None:
    trial.step()
    for name in WRITABLE_FIELDS:
        values = trial.fields[name].cpu().numpy() + trial.rng.uniform(-0.3, 0.3, trial.fields[name].shape)
        for quaternion in {"qpos": [values[:, 3:7]], "mocap_quat": [values]}.get(name, []):
            quaternion /= np.linalg.norm(quaternion, axis=-1, keepdims=True)
        trial.write(name, values, 1, 2)
        trial.compare((name,))
    trial.backend.write("qvel", trial.tensor(np.ones((_ENVS, 1))), trial.mask(3), slice(6, 7))
    trial.data[3].qvel[6] = 1
    trial.backend.refresh()
    trial.compare()
    trial.step()
    trial.compare()


def _a_reset_restores_only_the_mask(trial: _Trial) -> None:
    trial.write("xfrc_applied", np.ones(trial.fields["xfrc_applied"].shape), 0, 1)
    trial.step(10)
    trial.backend.reset(trial.mask(0, 2))
    for env in (0, 2):
        mujoco.mj_resetData(trial.models[env], trial.data[env])
    trial.compare(WRITABLE_FIELDS)
    trial.backend.refresh()
    trial.compare()
    trial.step()
    trial.compare()


def _a_non_finite_control_acts_as_zero(trial: _Trial) -> None:
    trial.step(5, np.array([[np.nan, 0.5], [0.5, np.inf], [-np.inf, np.nan], [0.5, 0.5]]))
    trial.compare()


def _a_blow_up_is_flagged_and_contained(trial: _Trial) -> None:
    for speed in (np.nan, 1e8, 1e12):
        qvel = np.zeros(trial.fields["qvel"].shape)
        qvel[:, 0] = speed
        trial.write("qvel", qvel, 1)
        trial.step()
        mujoco.mj_resetData(trial.models[1], trial.data[1])
        trial.compare()
        trial.step()
        _require(torch.equal(trial.backend.diverged, trial.mask(1)), f"a speed of {speed} must flag its env alone")
        trial.backend.reset(trial.mask(1))
        mujoco.mj_resetData(trial.models[1], trial.data[1])
        _require(not trial.backend.diverged.any(), "reset must clear the flag")


def _a_saved_state_carries_on(trial: _Trial) -> None:
    trial.step(10)
    state, data = trial.backend.state_dict(), [copy.copy(data) for data in trial.data]
    trial.step(10)
    trial.backend.load_state_dict(state)
    trial.data = data
    trial.compare()
    trial.step(10)
    trial.compare()


def _model_fields_differ_by_env(trial: _Trial) -> None:
    backend = trial.backend
    for name in ("dof_damping", "opt.gravity"):
        if backend.has_param(name):
            backend.write_param(name, 3 * backend.param(name), trial.mask(2))
            model_field(trial.models[2], name)[:] *= 3
        expected = [model_field(model, name) for model in trial.models]
        np.testing.assert_allclose(backend.param(name).cpu().numpy(), expected, 1e-6, err_msg=name)
    backend.reset(trial.mask(2))
    trial.step(20)
    trial.compare()


_CHECKS: tuple[Callable[[_Trial], None], ...] = (
    _steps_match_mujoco_and_leave_fields_fresh,
    _writes_read_back_and_touch_only_the_mask,
    _a_reset_restores_only_the_mask,
    _a_non_finite_control_acts_as_zero,
    _a_blow_up_is_flagged_and_contained,
    _a_saved_state_carries_on,
    _model_fields_differ_by_env,
)


def check_backend(name: str, device: str | None = None) -> None:
    """Raise `AssertionError`, naming the rule, if the registered backend breaks the `Backend` contract.

    `device` defaults to the backend's usual one, and for mjwarp with no GPU to Warp's CPU device.
    """
    if device is None and name == "mjwarp" and not torch.cuda.is_available():
        device = "cpu"
    name, torch_device = choose_backend(name, device)
    silence_mujoco()
    for check in _CHECKS:
        model = mujoco.MjModel.from_xml_string(_SCENE)
        with contextlib.closing(
            create_backend(name, model, _ENVS, torch_device, **env_backend_kwargs(EnvCfg()))
        ) as backend:
            try:
                check(_Trial(backend))
            except AssertionError as error:
                rule = check.__name__.replace("_", " ").strip()
                raise AssertionError(f"Backend {name!r} breaks the rule that {rule}: {error}") from error
