"""The shipped extensions. PPO's settings turn on all but `Amp`, and any learner takes them in `algo.extensions`."""

from unilab.learning.extensions.amp import Amp
from unilab.learning.extensions.denoising import Denoising
from unilab.learning.extensions.ema import Ema
from unilab.learning.extensions.estimation import Estimation
from unilab.learning.extensions.ignored_columns import IgnoredColumns
from unilab.learning.extensions.symmetry import Symmetric

__all__ = ["Amp", "Denoising", "Ema", "Estimation", "IgnoredColumns", "Symmetric"]
