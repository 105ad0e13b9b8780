"""The shipped extensions. PPO's settings turn them on, and any learner takes them in `algo.extensions`."""

from unilab.learning.extensions.denoising import Denoising
from unilab.learning.extensions.ema import Ema
from unilab.learning.extensions.estimation import Estimation
from unilab.learning.extensions.ignored_columns import IgnoredColumns
from unilab.learning.extensions.symmetry import Symmetric

__all__ = ["Denoising", "Ema", "Estimation", "IgnoredColumns", "Symmetric"]
