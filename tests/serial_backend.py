"""A backend as an outside package would write one: from the public contract alone, on a plain mj_step loop."""

import copy

import mujoco
import numpy as np
import torch

import unilab

_ALL = mujoco.mjtState.mjSTATE_INTEGRATION
_FORCES = ("actuator_force", "qfrc_actuator", "qfrc_constraint", "qacc", "cfrc_ext", "sensordata")


class SerialBackend(unilab.Backend):
    def __init__(self, model, num_envs, device, **options):
        super().__init__(model, num_envs, device)
        self.data = [mujoco.MjData(model) for _ in range(num_envs)]
        self.fields = {}

    def step_tensor(self, ctrl, nsteps=1):
        for env, data in enumerate(self.data):
            data.ctrl[:] = ctrl[env].nan_to_num(0, 0, 0)
            mujoco.mj_step(self.model, data, nsteps)
            if data.warning.number.any() or not (np.abs(np.r_[data.qpos, data.qvel]) < 1e6).all():
                self.diverged[env] = True
                mujoco.mj_resetData(self.model, data)
            solved = copy.copy(data)
            mujoco.mj_forward(self.model, solved)
            data.cfrc_ext[:] = solved.cfrc_ext
        self.refresh()

    def reset(self, mask):
        for env in mask.nonzero():
            mujoco.mj_resetData(self.model, self.data[env])
        self.diverged &= ~mask
        self.refresh()

    def refresh(self):
        for env, data in enumerate(self.data):
            fresh = copy.copy(data)
            mujoco.mj_forward(self.model, fresh)
            forces = np.repeat(self.model.sensor_needstage == int(mujoco.mjtStage.mjSTAGE_ACC), self.model.sensor_dim)
            fresh.sensordata[forces] = data.sensordata[forces]
            for name, field in self.fields.items():
                field[env] = torch.tensor(getattr(data if name in _FORCES[:-1] else fresh, name))

    def field(self, name):
        if name not in self.fields:
            self.fields[name] = torch.zeros(self.num_envs, *np.shape(getattr(self.data[0], name)))
            self.refresh()
        return self.fields[name]

    def write(self, name, values, mask, columns=slice(None)):
        for env in mask.nonzero().flatten():
            getattr(self.data[env], name)[columns] = values[env]
            self.field(name)[env, columns] = values[env]

    def state_dict(self):
        rows = np.zeros((self.num_envs, mujoco.mj_stateSize(self.model, _ALL)))
        for data, row in zip(self.data, rows, strict=True):
            mujoco.mj_getState(self.model, data, row, _ALL)
        forces = {name: torch.tensor(np.array([getattr(data, name) for data in self.data])) for name in _FORCES}
        return {"state": torch.tensor(rows), "diverged": self.diverged.clone(), **forces}

    def load_state_dict(self, state):
        for env, data in enumerate(self.data):
            mujoco.mj_setState(self.model, data, state["state"][env].numpy(), _ALL)
            for name in _FORCES:
                getattr(data, name)[:] = state[name][env]
        self.diverged.copy_(state["diverged"])
        self.refresh()
