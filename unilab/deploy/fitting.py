"""Fits the joints' values and a delay by least squares, and tells which of them the logs determine.

The unknowns are the values' logarithms and the delay. All joints first share a factor for each kind of value. A weak
pull towards the model's own values then settles whatever the logs leave open.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from mujoco import minimize

from unilab.deploy.log_replay import KINDS, MAX_DELAY, Replay, Variant

_SETTLING = 0.3  # s, in which a stretch forgets the error in its first velocity
_DELAY_UNIT = 0.05  # s: it then has about as much effect as a factor of e in a gain
_REACH, _SPREAD = np.log(1000.0), 2.0  # how far a logarithm may be from the model's, and how far it usually is
_NUDGE = 0.01
_GUESSES, _SHARED_STEPS, _OWN_STEPS = 60, 8, (6, 6, 6)
_CORRELATED_SECONDS = 1.0  # errors that are closer in time count as one
_LEAST_ERROR = 2e-5  # rad


class Fit:
    """`limbs` numbers the joints, alike only for those that can move each other. The `known` values stay.

    Attributes:
        variant: The best.
    """

    def __init__(
        self,
        replay: Replay,
        start: Variant,
        known: np.ndarray,
        limbs: Sequence[int],
        on_progress: Callable[[int, int], object],
    ) -> None:
        self._replay, self._start, self._limbs = replay, start, np.array(limbs)
        self._known = known
        self._sticks, done = False, itertools.count()
        self._on_step = lambda: on_progress(next(done), _SHARED_STEPS + sum(_OWN_STEPS))
        self._samples = sum(np.ptp(log.time[rows]) for log, rows in replay.stretches) / _CORRELATED_SECONDS
        shared = np.zeros((start.values.size + 1, len(KINDS) + 1))
        shared[np.arange(len(shared)), np.arange(len(shared)) // len(limbs)] = 1
        rng = np.random.default_rng(0)
        guesses = np.c_[
            rng.uniform(-5, 2, (_GUESSES, 1)) + rng.normal(0, 0.5, (_GUESSES, 2)), rng.normal(0, 0.7, (_GUESSES, 4))
        ]
        guesses[:, -1] = rng.uniform(0, 1.5, _GUESSES)
        guesses[0] = [*[0] * len(KINDS), start.delay / _DELAY_UNIT]
        best = min(guesses, key=lambda x: np.square(self._errors(shared @ x)).sum())
        self._x = shared @ self._descend(best, shared, _SHARED_STEPS)
        for steps in _OWN_STEPS:  # the pull weakens as the error falls
            now = self._variant(self._x)
            self._sticks = min((False, True), key=lambda x: np.nansum(replay.errors(now._replace(sticks=x)) ** 2))
            self._x = self._descend(self._x, np.eye(len(self._x)), steps)
        self.variant = self._variant(self._x)

    def uncertainty(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Standard deviations: of each value and of each joint's kd plus damping, as shares; and of the delay, in s."""
        weighted = self._slopes(self._x) * self._weight(self._x)
        covariance = np.linalg.inv(weighted.T @ weighted + np.eye(len(self._x)) / _SPREAD**2)
        covariance *= np.outer(is_free := np.append(~self._known, True), is_free)
        deviations, values = np.sqrt(covariance.diagonal()), self.variant.values
        pairs = np.arange(values.size).reshape(values.shape)[1:3].T
        sums = [
            w @ covariance[np.ix_(x, x)] @ w for x, w in zip(pairs, (values[1:3] / values[1:3].sum(0)).T, strict=True)
        ]
        return deviations[:-1].reshape(values.shape), np.sqrt(sums), float(deviations[-1] * _DELAY_UNIT)

    def _variant(self, x: np.ndarray) -> Variant:
        values = self._start.values * np.exp(x[:-1].reshape(len(KINDS), -1) * ~self._known)
        return Variant(values, float(x[-1] * _DELAY_UNIT), self._sticks)

    def _errors(self, x: np.ndarray) -> np.ndarray:
        return np.nan_to_num(self._replay.errors(self._variant(x), _SETTLING))

    def _weight(self, x: np.ndarray) -> float:
        errors = self._errors(x)
        return float(np.sqrt(self._samples / len(errors) / (np.square(errors).mean() + _LEAST_ERROR**2)))

    def _slopes(self, x: np.ndarray) -> np.ndarray:
        """One rollout serves a joint in each limb."""
        errors, count = self._errors(x), len(self._limbs)
        slopes = np.zeros((*errors.shape, len(x)))
        ranks = np.array([np.count_nonzero(self._limbs[:joint] == self._limbs[joint]) for joint in range(count)])
        for kind, rank in np.ndindex(len(KINDS), ranks.max() + 1):
            columns = kind * count + (joints := np.flatnonzero(ranks == rank))
            change = (self._errors(x + _NUDGE * np.isin(np.arange(len(x)), columns)) - errors) / _NUDGE
            slopes[..., columns] = change[..., None] * (self._limbs[:, None] == self._limbs[joints])
        slopes[..., -1] = (self._errors(x + _NUDGE * np.eye(len(x))[-1]) - errors) / _NUDGE
        return slopes.reshape(-1, len(x))

    def _descend(self, start: np.ndarray, basis: np.ndarray, steps: int) -> np.ndarray:
        """Over the unknowns that `basis` spans."""
        weight, pull = self._weight(basis @ start), np.diag([*[1 / _SPREAD] * (len(start) - 1), 0])

        def residuals(points: np.ndarray) -> np.ndarray:
            return np.transpose([np.r_[weight * self._errors(basis @ x).ravel(), pull @ x] for x in points.T])

        def jacobian(x: np.ndarray, now: np.ndarray) -> np.ndarray:
            self._on_step()
            if len(x) < len(basis):
                return (residuals(x + _NUDGE * np.eye(len(x))) - now) / _NUDGE
            return np.r_[weight * self._slopes(x[:, 0]), pull]

        reach = np.full(len(start) - 1, _REACH)
        bounds = [np.r_[-reach, 0], np.r_[reach, MAX_DELAY / _DELAY_UNIT - 2 * _NUDGE]]
        options = {"max_iter": steps, "xtol": 1e-3, "mu_min": 1e-2, "mu_max": 1e6, "mu_factor": 4, "verbose": 0}
        best: np.ndarray = minimize.least_squares(start.clip(*bounds), residuals, bounds, jacobian, **options)[0]
        return best
