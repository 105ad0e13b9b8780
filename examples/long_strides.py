# unilab train task=examples/long_strides.py:LongStrides task.robot=menagerie:unitree_go1
from unilab.tasks.velocity import Velocity


class LongStrides(Velocity):
    reward_weights = {"air_time": 5.0}

    def setup(self, sim):
        super().setup(sim)
        self.full_ranges = self.command_ranges.clone()

    def rewards(self, sim):  # a new reward: at each touchdown, for the time in the air beyond 0.2 s
        flight = self.contacts.landed_after
        return super().rewards(sim) | {"air_time": ((flight - 0.2) * (flight > 0)).sum(dim=1)}

    def observe(self, sim):  # a new observation
        groups = super().observe(sim)
        return groups | {"policy": groups["policy"] | {"torques": self.walker.joints().torque}}

    def advance(self, sim, terminated, truncated):  # a curriculum: commands grow to full size over 1,000 steps
        self.command_ranges.copy_(self.full_ranges * (0.3 + 0.7 * sim.total_steps / 1000).clamp(max=1))
        super().advance(sim, terminated, truncated)
