"""Parts that any learner or extension can use. See docs/own-learners.md."""

from unilab.config.learner_settings import Groups, Rate, Repeats, Scale, Share, Size, Weight
from unilab.env.symmetry import action_columns, group_columns
from unilab.errors import suggest
from unilab.learning.adam import Adam
from unilab.learning.extension import UnusableError
from unilab.learning.learner import Losses
from unilab.learning.networks.gaussian_learner import GaussianLearner
from unilab.learning.networks.models import GaussianPolicy, Network, gaussian_policy, network
from unilab.learning.networks.normalizer import Normalizer
from unilab.learning.networks.settings import WithNetworks
from unilab.learning.networks.team import Batcher, Team, action_order, batchers_for
from unilab.learning.replay import ReplayBuffer, Transitions
from unilab.learning.rollout import Minibatch, Rollout, Step
from unilab.learning.soap import Soap
from unilab.learning.teacher_view import TeacherView

__all__ = [
    "Adam",
    "Batcher",
    "GaussianLearner",
    "GaussianPolicy",
    "Groups",
    "Losses",
    "Minibatch",
    "Network",
    "Normalizer",
    "Rate",
    "Repeats",
    "ReplayBuffer",
    "Rollout",
    "Scale",
    "Share",
    "Size",
    "Soap",
    "Step",
    "TeacherView",
    "Team",
    "Transitions",
    "UnusableError",
    "Weight",
    "WithNetworks",
    "action_columns",
    "action_order",
    "batchers_for",
    "gaussian_policy",
    "group_columns",
    "network",
    "suggest",
]
