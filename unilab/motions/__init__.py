"""Recorded motions: reading their files, fitting them to a robot, and checking them against its limits."""

from unilab.motions.library import Clip, read

__all__ = ["Clip", "read"]
