"""Steps the C engine while it records its sensors, to see the contact forces of every substep."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch

from unilab.common.mjmodel import BLOW_UPS

_TIME = mujoco.mjtState.mjSTATE_TIME
_RECORDED = ("sensordata", _TIME)


class TouchTracker:
    """`touched` and `columns` are as `Backend.track_touches` describes them."""

    def __init__(self, batch: Batch, touched: np.ndarray, columns: Sequence[tuple[int, int]]) -> None:
        self._batch, self._touched = batch, touched
        self._columns = np.concatenate([np.arange(*span) for span in columns])
        self._sensors = np.repeat(np.eye(len(columns), dtype=np.float32), [b - a for a, b in columns], axis=0)
        self._records: dict[int, Any] = {}  # reused, for each number of substeps

    def step(self, nstep: int) -> None:
        batch = self._batch
        records = self._records[nstep] = batch.rollout(nstep, record=_RECORDED, out=self._records.get(nstep))
        self._touched |= self._touches(records["sensordata"])
        if batch.warning.any():  # a rollout stops an env at any warning, where a step continues
            left = (np.diff(records[_TIME].reshape(-1, nstep)) == 0).sum(axis=1)
            left[batch.warning[:, BLOW_UPS, 1].any(axis=1)] = 0
            for done in range(left.max()):
                ids = np.flatnonzero(left > done)
                self._touched[ids] |= self._touches(batch.rollout(1, record=_RECORDED, ids=ids)["sensordata"])

    def _touches(self, readings: np.ndarray) -> np.ndarray:
        """A product with ones and zeros is several times faster than `any` over such short axes."""
        pushed = (readings.take(self._columns, axis=2) != 0).reshape(len(readings), -1)
        return np.asarray(pushed.astype(np.float32) @ np.tile(self._sensors, (readings.shape[1], 1)) > 0)
