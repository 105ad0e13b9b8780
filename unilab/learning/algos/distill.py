"""Teacher-student distillation (DAgger): the student acts, and learns what a trained teacher would have done."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field
from torch import Tensor

import unilab
from unilab.learning.extensions import Ema
from unilab.learning.parts import Adam, GaussianLearner, Losses, Minibatch, Share, Soap, TeacherView


class Distill(GaussianLearner):
    teacher: str | None = None
    """A trained run."""
    rnn: Literal["gru", "lstm"] | None = None
    """It gives the student a memory."""
    rnn_size: Annotated[int, Field(ge=1, le=16384)] = 64
    optimizer: Literal["adam", "soap"] = "adam"
    """SOAP takes fewer env steps, and more computing for each."""
    ema_share: Share = 0.0
    """The saved policy is a moving average of the student, over this share of the iterations so far."""

    hidden_dims = [256, 128]
    init_std = 0.1
    steps_per_env = 8
    epochs = 2

    roles: ClassVar = ("actor",)
    start_settings: ClassVar = ("init_std", "optimizer", "teacher")

    def check_settings(self, num_envs: int) -> None:
        super().check_settings(num_envs)
        if not self.teacher:
            raise unilab.ConfigError("algo=distill needs a teacher. Name a trained run: algo.teacher=RUN.")

    def fine_tuned_by(self) -> str:
        return "ppo_recurrent" if self.rnn else "ppo"

    def setup(self) -> None:
        self.expert = TeacherView(self)
        descent = Soap if self.optimizer == "soap" else Adam
        self.descent = descent({"actor": self.policy}, self.learning_rate, max_grad_norm=self.max_grad_norm)

    def default_extensions(self) -> list[unilab.Extension]:
        return [Ema(ema_share=self.ema_share)] if self.ema_share else []

    def act(self, obs: Mapping[str, Tensor]) -> Tensor:
        self.rollout.write("label", self.expert.action(obs))
        action: Tensor = self.policy.sample(self.rollout.outputs(self.policy, obs))
        return action

    def losses(self, batch: Minibatch) -> Losses:
        return {"imitation": (batch.outputs(self.policy) - batch["label"]).square().mean(dim=1)}
