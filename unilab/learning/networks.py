"""rsl_rl's networks for an env. Their inputs and outputs come from the env, so no setting can mismatch them."""

from typing import Any

import torch
from rsl_rl.models import CNNModel, MLPModel, QCNNModel, QMLPModel, RNNModel
from rsl_rl.modules import RNN
from torch import Tensor

from unilab.env.torch_env import TorchEnv
from unilab.learning.config import AlgoCfg, PpoCfg, RecurrentPpoCfg, SacCfg


class RecurrentCnnModel(CNNModel):
    """The one combination that rsl_rl lacks: images, then memory."""

    is_recurrent = True
    reset, get_hidden_state, _get_latent_dim = RNNModel.reset, RNNModel.get_hidden_state, RNNModel._get_latent_dim

    def __init__(self, *args: Any, rnn_type: str, rnn_hidden_dim: int, **kwargs: Any) -> None:
        self.latent_dim = rnn_hidden_dim
        super().__init__(*args, **kwargs)
        self.rnn = RNN(self.obs_dim + self.cnn_latent_dim, rnn_hidden_dim, type=rnn_type)

    def get_latent(self, obs: Any, masks: Tensor | None = None, hidden_state: Any = None) -> Tensor:
        if masks is None:
            features = super().get_latent(obs)
        else:  # an update sees (time, trajectory, ...)
            features = super().get_latent(obs.flatten(0, 1)).unflatten(0, masks.shape)
        latent: Tensor = self.rnn(features, masks, hidden_state).squeeze(0)
        return latent


def observation_groups(env: TorchEnv) -> dict[str, list[str]]:
    """The actor sees "policy" and every image. The critic sees "critic" if there is one, and else the same."""
    observations = env._program.observations
    actor = ["policy", *observations.images]
    return {"actor": actor, "critic": ["critic"] if "critic" in observations.layout else actor}


def network_settings(env: TorchEnv, cfg: AlgoCfg, role: str) -> dict[str, Any]:
    """The class and the arguments of the "actor" or the "critic", as rsl_rl takes them."""
    sees_images = len(observation_groups(env)[role]) > 1
    settings: dict[str, Any] = {
        "class_name": CNNModel if sees_images else MLPModel,
        "hidden_dims": cfg.hidden_dims,
        "activation": cfg.activation,
        "obs_normalization": cfg.normalize_observations,
    }
    if sees_images:
        # Each layer halves the image, and with padding it can do so whatever the size.
        shape = {"kernel_size": 3, "stride": 2, "padding": "zeros", "activation": cfg.activation}
        settings["cnn_cfg"] = {"output_channels": cfg.cnn_channels, **shape}
    if isinstance(cfg, RecurrentPpoCfg):
        model = RecurrentCnnModel if sees_images else RNNModel
        settings |= {"class_name": model, "rnn_type": cfg.rnn, "rnn_hidden_dim": cfg.rnn_size}
    if isinstance(cfg, SacCfg) and role == "critic":
        settings["class_name"] = QCNNModel if sees_images else QMLPModel
    if isinstance(cfg, SacCfg) and role == "actor":
        bounds = (-env.action_limit, env.action_limit)
        settings["distribution_cfg"] = {"class_name": "SquashedGaussianDistribution", "action_range": bounds}
    if isinstance(cfg, PpoCfg) and role == "actor":
        # Learned as a logarithm, the noise scale cannot reach zero or go below it.
        noise = {"init_std": cfg.init_std, "std_type": "log"}
        settings["distribution_cfg"] = {"class_name": "GaussianDistribution", **noise}
    return settings


def load_actor(env: TorchEnv, cfg: AlgoCfg, learner_state: dict[str, Any]) -> MLPModel:
    """The trained network. Called on a dict of observation groups, it gives the mean action."""
    settings = network_settings(env, cfg, "actor")
    with torch.random.fork_rng(devices=[]):  # initialising weights must not move the caller's generator
        model = settings.pop("class_name")
        actor = model(env.get_observations(), observation_groups(env), "actor", env.num_actions, **settings)
    actor.load_state_dict(learner_state["actor_state_dict"])
    return actor.to(env.device).eval()


class StatelessActor(torch.nn.Module):
    """An actor as a pure function: of each observation group and then any memory, to the action and the new memory."""

    def __init__(self, actor: MLPModel, groups: list[str]) -> None:
        super().__init__()
        self.actor, self.groups = actor, groups
        self.memory: dict[str, int] = {}  # name: width
        if actor.is_recurrent:
            names = "hc" if isinstance(actor.rnn.rnn, torch.nn.LSTM) else "h"
            self.memory = dict.fromkeys(names, actor.latent_dim)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        actor, memory = self.actor, inputs[len(self.groups) :]
        encoder = CNNModel if isinstance(actor, CNNModel) else MLPModel
        latent = encoder.get_latent(actor, dict(zip(self.groups, inputs, strict=False)))
        if len(memory) == 2:
            memory = torch.lstm_cell(latent, memory, *actor.rnn.rnn.all_weights[0])
        elif memory:
            memory = (torch.gru_cell(latent, memory[0], *actor.rnn.rnn.all_weights[0]),)
        return actor.distribution.deterministic_output(actor.mlp(memory[0] if memory else latent)), *memory
