import mujoco
import numpy as np
import pytest

import unilab
from support import build, constant, only
from unilab.robots import Contacts, add_contacts

SCENE = """<mujoco><option timestep="0.002"/><worldbody><geom name="floor" type="plane" size="0 0 1"/>
<body name="table" pos="1 0 0.1"><geom name="top" type="box" size="0.2 0.2 0.1"/></body>
<body name="ball_low" pos="0 0 0.05"><freejoint/><geom name="low" size="0.05" mass="2"/></body>
<body name="ball_high" pos="1 0 0.45"><freejoint/><geom name="high" size="0.05" mass="3"/></body>
<body pos="0 2 1"><joint name="idle"/><geom size="0.1"/></body>
</worldbody><actuator><motor joint="idle"/></actuator></mujoco>"""


class Balls(unilab.Task):
    first: str = "ball_.*"
    second: list[str] | None = None
    decimation = 5

    def build(self):
        add_contacts(scene := mujoco.MjSpec.from_string(SCENE), "balls", self.first, self.second)
        return scene

    def setup(self, sim):
        self.contacts = Contacts(sim, "balls")

    def rewards(self, sim):
        return {"flight": self.contacts.landed_after.sum(dim=1)}


def settle(env):
    for _ in range(80):
        env.step(constant(env))
    return env.task.contacts


@pytest.mark.parametrize(
    ("first", "second", "forces"),
    [
        ("ball_.*", None, [2, 3]),
        ("ball_.*", ["world", "table"], [2, 3]),
        ("geom:low|high", ["floor"], [2, 0]),
        ("table|world", ["ball_.*"], [-2, -3]),
    ],
)
def test_the_force_on_what_rests_is_its_weight(first, second, forces):
    contacts = settle(build(Balls(first=first, second=second)))
    np.testing.assert_allclose(contacts.force[0], np.outer(forces, [0, 0, 9.81]), atol=0.05)
    assert contacts.touching[0].tolist() == [x != 0 for x in forces]


@pytest.mark.slow
def test_air_time_is_that_of_a_free_fall(engine):
    env, flights = build(Balls(), 2, **engine), []
    contacts = env.task.contacts
    for _ in range(10):
        env.step(constant(env))
    assert contacts.air_time[0].tolist() == pytest.approx([0, 0.1])
    env.reset(mask=only(env, 1))
    assert contacts.air_time[:, 1].tolist() == pytest.approx([0.1, 0]) and not contacts.touching[1].any()
    for _ in range(60):
        flights.append(env.step(constant(env)).reward[0].item())
    assert next(x for x in flights if x) == pytest.approx((2 * 0.2 / 9.81) ** 0.5, abs=0.01)
    assert contacts.force[0, :, 2].tolist() == pytest.approx([2 * 9.81, 3 * 9.81], rel=0.01)


def test_a_set_that_matches_nothing_is_refused():
    with pytest.raises(unilab.ConfigError, match="ball_low"):
        build(Balls(first="ball_lo"))
