"""Parts that any task can use. Those for the step are mask-only, and draw from its random block."""

from unilab.config.env import Count, Positive, Range
from unilab.config.task_settings import Inferred
from unilab.env.markers import Marker
from unilab.env.symmetry import NotSymmetricError
from unilab.env.trials.idle import verified_idle_columns
from unilab.env.trials.mirrored import verified_symmetry
from unilab.motions.start_sampler import StartSampler
from unilab.robots.ground import add_floor
from unilab.robots.legged.gait import default_gait
from unilab.robots.loading import load_robot
from unilab.tasks.parts.contact_forces import enable_contact_forces
from unilab.tasks.parts.depth_camera import DepthCamera
from unilab.tasks.parts.drills import Drills
from unilab.tasks.parts.fallen_start import FallenStart
from unilab.tasks.parts.feet import Feet
from unilab.tasks.parts.footing import Footing
from unilab.tasks.parts.gait import Gait
from unilab.tasks.parts.hand_task import HandTask
from unilab.tasks.parts.height_map import HeightMap
from unilab.tasks.parts.height_scan import HeightScan, ScanGrid
from unilab.tasks.parts.hoist import Hoist
from unilab.tasks.parts.imu import Imu
from unilab.tasks.parts.joystick import Joystick
from unilab.tasks.parts.legged_mirror import LeggedMirror, legged_symmetry
from unilab.tasks.parts.legged_task import LeggedTask
from unilab.tasks.parts.noise import MovingAverages, Noise, noisy
from unilab.tasks.parts.odometry import Odometry
from unilab.tasks.parts.pushes import push
from unilab.tasks.parts.rays import Rays
from unilab.tasks.parts.reference import Reference, Row, add_motion
from unilab.tasks.parts.standing_start import StandingStart
from unilab.tasks.parts.terrain import Curriculum, Terrain
from unilab.tasks.parts.tile import Tile

__all__ = [
    "Count",
    "Curriculum",
    "DepthCamera",
    "Drills",
    "FallenStart",
    "Feet",
    "Footing",
    "Gait",
    "HandTask",
    "HeightMap",
    "HeightScan",
    "Hoist",
    "Imu",
    "Inferred",
    "Joystick",
    "LeggedMirror",
    "LeggedTask",
    "Marker",
    "MovingAverages",
    "Noise",
    "NotSymmetricError",
    "Odometry",
    "Positive",
    "Range",
    "Rays",
    "Reference",
    "Row",
    "ScanGrid",
    "StandingStart",
    "StartSampler",
    "Terrain",
    "Tile",
    "add_floor",
    "add_motion",
    "default_gait",
    "enable_contact_forces",
    "legged_symmetry",
    "load_robot",
    "noisy",
    "push",
    "verified_idle_columns",
    "verified_symmetry",
]
