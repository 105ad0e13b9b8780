"""An auxiliary loss: some units of the actor's last hidden layer learn to estimate terms that only the critic sees.

It adds no weights, so a checkpoint and an exported policy are as they would be without it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import unilab
from unilab.learning.parts import Losses, Minibatch, Network, UnusableError, Weight, suggest

_MAX_TARGET = 5.0  # standard deviations, so that a crash does not outweigh the other samples


class Estimation(unilab.Extension):
    """The estimates are that layer's first outputs, before its activation, in the critic's own units.

    They take at most half of its units, so that under symmetry their partners are free for the mirror image.
    """

    estimated_terms: list[str] = []
    estimation_coef: Weight = 3.0

    def setup(self) -> None:
        policy, value = self.learner.policy, self.learner.value
        if not isinstance(value, Network) or not self.estimated_terms:
            raise UnusableError("a critic, and some of its terms in estimated_terms")
        self.places = _places(self.estimated_terms, self.learner.env.layout, value.groups)
        self.count = sum(place.stop - place.start for _, place in self.places)
        if not (isinstance(policy, Network) and policy.layers):
            raise UnusableError("the built-in actor of a single agent")
        if len(policy.layers) < 2 or policy.layers[-2].out_features < 2 * self.count:
            raise UnusableError(f"a last hidden layer of {2 * self.count} units")
        self.estimates: list[Tensor] = []
        self.least = self.learner.steps_per_env * self.learner.env.num_envs // self.learner.minibatches
        policy.layers[-2].register_forward_hook(self._keep)

    def _keep(self, layer: nn.Module, inputs: object, outputs: Tensor) -> None:
        """From the learner's own pass over a whole minibatch. The activation then works in place."""
        if outputs.requires_grad and len(outputs) >= self.least:
            self.estimates[:] = [outputs[:, : self.count].clone()]

    def losses(self, batch: Minibatch) -> Losses:
        if not self.estimates:
            least, self.least = self.least, 0
            batch.outputs(self.learner.policy)
            self.least = least
        seen = {group: self.learner.value.normalize(group, batch.obs[group]) for group in dict(self.places)}
        targets = torch.cat([seen[group][:, place] for group, place in self.places], dim=1)
        errors = self.estimates.pop() - targets.clamp(-_MAX_TARGET, _MAX_TARGET)
        return {"estimation": (self.estimation_coef, errors.square().mean(dim=1))}


def _places(terms: Sequence[str], layout: unilab.Layout, groups: Sequence[str]) -> list[tuple[str, slice]]:
    """Each term's group, and its columns in that group's newest frame."""
    known: dict[str, tuple[str, slice]] = {}
    for group in (x for x in groups if len(layout.shapes[x]) == 1):
        known |= {term: (group, slice(x.start, x.stop)) for term, x in layout.newest_columns(group).items()}
    for term in terms:
        if term not in known:
            raise UnusableError(
                f"the term {term!r}, which the critic does not see ({suggest(term, known).rstrip('.')})"
            )
    return [known[term] for term in dict.fromkeys(terms)]
