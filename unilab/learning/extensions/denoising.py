"""An auxiliary loss: the actor learns to act alike whatever noise is on its readings.

Rewards teach that only slowly, since the noise of exploration hides the far smaller one that comes from the sensors.
"""

import torch

import unilab
from unilab.learning.parts import Losses, Minibatch, Network, UnusableError, Weight

_SHARE = 6  # one sample in so many is taken


class Denoising(unilab.Extension):
    """The noise on each of `denoised_terms` is what the group "policy" has, minus what "critic" has."""

    denoised_terms: list[str] = []
    denoising_coef: Weight = 4.0

    def setup(self) -> None:
        policy, layout = self.learner.policy, self.learner.env.layout
        if not isinstance(policy, Network) or policy.memory_sizes or "policy" not in policy.groups:
            raise UnusableError('a feed-forward actor that sees the group "policy"', worth_telling=False)
        noisy, true = (layout.newest_columns(group) if group in layout.shapes else {} for group in ("policy", "critic"))
        for term in self.denoised_terms:
            if term not in noisy or len(noisy[term]) != len(true.get(term, ())):
                raise UnusableError(f'the term {term!r} in both "policy" and "critic", with one width')
        if not self.denoised_terms:
            raise UnusableError("some terms in denoised_terms")
        self.noisy, self.true = (
            torch.tensor([x for term in self.denoised_terms for x in columns[term]], device=self.learner.device)
            for columns in (noisy, true)
        )
        self.frames = layout.history["policy"]
        width = layout.shapes["policy"][0] // self.frames
        self.all_frames = torch.cat([self.noisy - age * width for age in range(self.frames)])

    def losses(self, batch: Minibatch) -> Losses:
        """Some samples get the noise of others, on top of their own."""
        count, seen = max(1, len(batch) // _SHARE), batch.obs["policy"]
        noise = seen.index_select(1, self.noisy) - batch.obs["critic"].index_select(1, self.true)
        others = torch.cat([noise.roll(1 + frame * count, 0)[:count] for frame in range(self.frames)], dim=1)
        twice = {group: torch.cat([batch.obs[group][:count]] * 2) for group in self.learner.policy.groups}
        twice["policy"][count:].index_add_(1, self.all_frames, others)
        usual, shaken = self.learner.policy(twice).chunk(2)
        return {"denoising": (self.denoising_coef, (shaken - usual).square().mean())}
