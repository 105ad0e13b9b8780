"""Whether the states in which a task starts its episodes are ones that the model allows."""

import mujoco
import numpy as np

from unilab.common.mjmodel import geom_label
from unilab.env.torch_env import TorchEnv

_MAX_DEPTH = 0.01  # m, of an overlap
_MAX_EXCESS = 0.02  # rad or m, beyond a limit or in an <equality>


def start_state_notes(env: TorchEnv) -> list[str]:
    """The worst case of each kind, among a fresh env's episodes, in the model with its nominal values."""
    model, kinds = env.sim.model, mujoco.mjtConstraint
    data, worst = mujoco.MjData(model), dict[str, tuple[float, str]]()
    for index in range(env.num_envs):
        for name in ("qpos", "mocap_pos", "mocap_quat"):
            getattr(data, name)[:] = getattr(env.sim, name)[index].cpu()
        mujoco.mj_fwdPosition(model, data)
        found = [
            ("overlap", -x.dist, "with {} inside {} by".format(*(geom_label(model, geom) for geom in x.geom)))
            for x in data.contact
            if x.dist < -_MAX_DEPTH and min(x.geom) >= 0
        ]
        for row in np.flatnonzero(np.abs(data.efc_pos) > _MAX_EXCESS):
            kind, number, excess = kinds(data.efc_type[row]), data.efc_id[row], data.efc_pos[row]
            if kind == kinds.mjCNSTR_LIMIT_JOINT and excess < 0:
                found.append(
                    ("limit", -excess, f"with the joint {model.joint(number).name or number} past its range by")
                )
            elif kind == kinds.mjCNSTR_EQUALITY:
                found.append(
                    ("tie", abs(excess), f"with the <equality> {model.equality(number).name or number} open by")
                )
        for name, size, words in found:
            worst[name] = max(worst.get(name, (0.0, "")), (size, words))
    advice = "The physics will push it out with a jolt. Narrow what reset() draws, or move it."
    return [f"An episode starts {words} {size:.3f}. {advice}" for size, words in worst.values()]
