import mujoco

import unilab
from unilab.robots import Actions, Contacts, EndEffectorAction, Robot, add_contacts, add_robot
from unilab.tasks.parts import add_floor


class TwoArms(unilab.Task):
    sim_dt, decimation, max_episode_seconds = 0.005, 10, 4.0

    def build(self):
        scene = mujoco.MjSpec()
        add_floor(scene)
        add_robot(scene, "unilab:arm", "left/", pos=(-0.42, 0, 0))
        add_robot(scene, "unilab:arm", "right/", pos=(0.42, 0, 0), quat=(0, 0, 0, 1))
        cube = scene.worldbody.add_body(name="cube", pos=(0, 0, 0.04))
        cube.add_freejoint()
        cube.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=(0.04, 0.04, 0.04), mass=0.2, rgba=(0.8, 0.2, 0.2, 1))
        add_contacts(scene, "hands", ".*/hand", "cube")
        return scene

    def setup(self, sim):
        self.arms, self.hands = {x: Robot(sim, f"{x}/") for x in ("left", "right")}, Contacts(sim, "hands")
        self.actions = Actions(*(EndEffectorAction(arm, orientation="free") for arm in self.arms.values()))
        self.num_actions, self.goal = self.actions.size, sim.tensor([0, 0.2, 0.04])

    def act(self, sim, action):
        return self.actions(action)

    def rewards(self, sim):
        near = sum(-(arm.end_effector.position - sim.body("cube").xpos).norm(dim=1) for arm in self.arms.values())
        return {"near": near, "goal": -5 * (sim.body("cube").xpos - self.goal).norm(dim=1)}

    def observe(self, sim):
        tips = {side: arm.end_effector.position for side, arm in self.arms.items()}
        return {"policy": tips | {"cube": sim.body("cube").xpos, "touching": self.hands.touching}}

    def reset(self, sim, mask):
        for arm in self.arms.values():
            arm.reset(mask, noise=0.1)
