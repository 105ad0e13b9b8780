"""An actor that encodes its last observations with a 1-D convolution, as in rapid motor adaptation.

unilab train task=go1 env.obs_history=10 algo.actor=examples/history_encoder.py:HistoryEncoder \
    algo.actor_options.frames=10
"""

import torch
from torch import nn


class HistoryEncoder(nn.Module):
    def __init__(self, shapes, outputs, frames, latent=16, width=128):
        super().__init__()
        (size,) = shapes["policy"]
        if frames < 4 or size % frames:
            raise ValueError(f"frames={frames} must equal env.obs_history, and be at least 4")
        self.frames = frames
        self.embed = nn.Sequential(nn.Linear(size // frames, 32), nn.ELU())
        self.encoder = nn.Sequential(
            nn.Conv1d(32, 16, kernel_size=4, stride=2),
            nn.ELU(),
            nn.Flatten(),
            nn.Linear(16 * (frames // 2 - 1), latent),
        )
        self.head = nn.Sequential(
            nn.Linear(size // frames + latent, width),
            nn.ELU(),
            nn.Linear(width, width),
            nn.ELU(),
            nn.Linear(width, outputs),
        )

    def forward(self, obs):
        history = obs["policy"].unflatten(1, (self.frames, -1))  # (batch, frames, columns), oldest first
        latent = self.encoder(self.embed(history).transpose(1, 2))
        return self.head(torch.cat([history[:, -1], latent], dim=1))
