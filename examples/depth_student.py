"""A walker that sees the ground through a depth camera, and learns from one that had a height scan.

unilab train task=go2_stairs run_dir=runs/stairs
unilab train task=examples/depth_student.py:DepthStudent algo=distill algo.teacher=runs/stairs env.num_envs=256
"""

import dataclasses

from unilab.tasks import parts
from unilab.tasks.velocity import Velocity


class DepthStudent(Velocity):
    preset = "go2_stairs"

    def build(self):
        if self.terrain:  # it must go on further than the camera sees
            self.terrain = dataclasses.replace(self.terrain, margin=max(3, self.terrain.margin))
        spec = super().build()
        # Under Go2's belly, and wide enough to see all four feet. A camera looks along its -z axis, with y up.
        spec.body(self.base).add_camera(name="depth", pos=(0.08, 0, -0.07), xyaxes=(0, -1, 0, 1, 0, 0), fovy=130)
        return spec

    def setup(self, sim):
        super().setup(sim)
        self.camera = parts.DepthCamera(
            sim, "depth", width=12, height=12, max_range=1.0, noise=0.01, dropout=0.01, latency=(0.02, 0.06)
        )

    def observe(self, sim):
        groups = super().observe(sim)
        groups["policy"].pop("height_scan", None)  # the teacher finds it among the critic's
        return groups | {"camera": {"depth": self.camera.read()}}

    def export_metadata(self, sim):
        described = super().export_metadata(sim)
        described["observations"]["depth"] = self.camera.meaning()
        return described
