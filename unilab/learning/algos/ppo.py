"""Proximal policy optimisation, feed-forward or recurrent.

Like an env's step, an iteration is a few segments that work in place and never read a value on the host, so each can be
replayed from a graph. Between them the host only draws random numbers, averages over ranks, and at the end reads once.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence

from unilab.common.memory import require_memory
from unilab.config.training import PpoCfg
from unilab.cuda.graphs import Graphs, Runner, State
from unilab.env.layout import groups_seen_by
from unilab.env.torch_env import TorchEnv
from unilab.learning.algos.learner import Learner, Report, prefixed, require_room_for_networks
from unilab.learning.algos.optimizer import Adam
from unilab.learning.algos.rollout import Minibatch, Rollout
from unilab.learning.networks.models import (
    Model,
    Normalizer,
    log_probability,
    make_actor,
    make_critic,
)
from unilab.learning.ranks import Ranks

_LOGGED = ("loss/value", "loss/surrogate", "loss/entropy", "learner/learning_rate", "learner/mean_policy_std")
_RATE_FACTOR, _MIN_RATE, _MAX_RATE = 1.5, 1e-5, 1e-2


class Ppo(Learner):
    def __init__(self, env: TorchEnv, cfg: PpoCfg, ranks: Ranks) -> None:
        super().__init__(env, ranks)
        self.cfg, layout, device = cfg, env.layout, env.device
        shapes = {
            group: layout.shapes[group] for x in ("actor", "critic") for group in groups_seen_by(x, layout.shapes)
        }
        floats = sum(map(math.prod, shapes.values())) * (1 + 2 / cfg.minibatches) + 5 * env.num_actions + 12
        activations = 4 * (sum(cfg.hidden_dims) + 4 * getattr(cfg, "rnn_size", 0)) / cfg.minibatches
        require_memory(env.num_envs, 4 * cfg.steps_per_env * (floats + activations), device, "algo.steps_per_env")

        require_room_for_networks(env, cfg, 2)
        self.actor, self.critic = make_actor(layout, cfg).to(device), make_critic(layout, cfg).to(device)
        self._models: dict[str, Model] = {"actor": self.actor, "critic": self.critic}
        self.optimizer = Adam(self._models, cfg.learning_rate, cfg.max_grad_norm, extra=1)
        sizes = cfg.steps_per_env, env.num_envs, shapes, env.num_actions, cfg.minibatches
        self.rollout = Rollout(*sizes, in_sequence=bool(self.actor.memory_sizes), device=device)

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, device=device)

        self._memory, self._first_memory = (
            {role: tuple(zeros(env.num_envs, n) for n in x.memory_sizes.values()) for role, x in self._models.items()}
            for _ in range(2)
        )
        self._noise, self._old_log_std = torch.zeros_like(self.rollout.actions), zeros(env.num_actions)
        normalized = [group for model in self._models.values() for group in model.normalized]
        self._means, self._variances = ({group: zeros(*shapes[group]) for group in normalized} for _ in range(2))
        self._losses, self._figures = zeros(3), zeros(len(_LOGGED) + 1)
        self.graphs = Graphs(device, required=env.cfg.graphs == "on")
        if self.in_place.replays:
            self._capture()

    def iterate(self, iteration: int) -> Report:
        with self.ranks.together():
            self.collect()
        self.update()
        return self.report(iteration)

    def report(self, iteration: int) -> Report:
        """The iteration's one wait for the device."""
        with self.ranks.together():
            (*logged, size_of_weights), stats = self.in_place.read(self._figures)
        if not math.isfinite(size_of_weights):
            self.require_finite_weights(iteration)
        return Report(dict(zip(_LOGGED, logged, strict=True)), stats)

    @torch.inference_mode()
    def collect(self) -> None:
        self.in_place.begin()
        self._noise.normal_()  # outside the graphs, so that a checkpoint's generator state decides it
        self._roll_out(self._run, self.cfg.steps_per_env, self._step_env)

    @torch.no_grad()
    def update(self) -> None:
        self.rollout.shuffle()
        self._learn(self._run, self.cfg.epochs * self.cfg.minibatches, self.ranks.average)

    def _step_env(self) -> None:
        self.in_place.step()
        self.on_step()

    def _roll_out(self, run: Runner, steps: int, step_env: Callable[[], None]) -> None:
        if self.actor.memory_sizes:
            run(self._note_memory)
        for _ in range(steps):
            run(self._act)
            step_env()
            run(self._store)
        run(self._estimate_returns)

    def _learn(self, run: Runner, updates: int, average: Callable[[Tensor], None]) -> None:
        for _ in range(updates):
            run(self._differentiate)
            average(self.optimizer.gradients)
            run(self._descend)
        if self._means:
            for segment, results in ((self._measure_means, self._means), (self._measure_variances, self._variances)):
                run(segment)
                for result in results.values():
                    average(result)
        run(self._conclude)

    def _run(self, segment: Callable[[], None]) -> None:
        with self._precision():
            self.graphs.run(segment)

    @contextlib.contextmanager
    def _precision(self) -> Iterator[None]:
        """TF32 is for the networks alone: a task's own products stay exact."""
        matmul: Any = torch.backends.cuda.matmul
        with contextlib.ExitStack() as stack:
            if self.cfg.tf32:
                stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                matmul.fp32_precision = "tf32"
            yield

    # The segments.

    def _note_memory(self) -> None:
        for role, memory in self._memory.items():
            torch._foreach_copy_(self._first_memory[role], memory)

    def _act(self) -> None:
        rollout, obs = self.rollout, self.in_place.obs
        mean, value = self._advance("actor"), self._advance("critic")
        noise = self._noise.index_select(0, rollout.step)[0]
        action = torch.addcmul(mean, noise, self.actor.bounded_log_std().exp(), out=self.in_place.action)
        for group, record in rollout.obs.items():
            rollout.write(record, obs[group])
        rollout.write(rollout.actions, action)
        rollout.write(rollout.means, mean)
        rollout.write(rollout.values, value[:, 0])

    def _advance(self, role: str) -> Tensor:
        outputs, memory = self._models[role](self.in_place.obs, self._memory[role])
        for own, new in zip(self._memory[role], memory, strict=True):
            own.copy_(new)
        return outputs

    def _store(self) -> None:
        """A time-out is bootstrapped from the value of its final observation."""
        rollout, step = self.rollout, self.in_place
        reward, ended = self.cfg.reward_scale * step.reward, step.terminated | step.truncated
        if not step.may_branch or step.truncated.any():
            reward = torch.where(step.truncated, reward.add(self._value(step.final_obs), alpha=self.cfg.gamma), reward)
        rollout.write(rollout.rewards, reward)
        rollout.write(rollout.continues, (~ended).float())
        for part in (*self._memory["actor"], *self._memory["critic"]):
            part.masked_fill_(ended[:, None], 0.0)
        rollout.step += 1

    def _value(self, obs: dict[str, Tensor]) -> Tensor:
        """It leaves the critic's memory as it is."""
        values: Tensor = self.critic(obs, self._memory["critic"])[0]
        return values[:, 0]

    def _estimate_returns(self) -> None:
        rollout = self.rollout
        self._old_log_std.copy_(self.actor.bounded_log_std())
        log_probabilities = log_probability(rollout.actions, rollout.means, self._old_log_std)
        rollout.finish(self._value(self.in_place.obs), log_probabilities, self.cfg.gamma, self.cfg.lam)
        self._losses.zero_()

    def _differentiate(self) -> None:
        cfg, batch = self.cfg, self.rollout.next_minibatch()
        with torch.enable_grad():
            means, values = self._unroll("actor", batch), self._unroll("critic", batch)[:, 0]
            log_std = self.actor.bounded_log_std()
            ratio = (log_probability(batch.actions, means, log_std) - batch.log_probabilities).exp()
            gains = torch.minimum(batch.advantages * ratio, batch.advantages * ratio.clamp(1 - cfg.clip, 1 + cfg.clip))
            # The value loss has no clip: that would be in units of return, and so depend on the reward's scale.
            value_loss, surrogate_loss = (values - batch.returns).square() @ batch.weights, -(gains @ batch.weights)
            entropy_loss = -log_std.sum() - 0.5 * len(log_std) * math.log(2 * math.pi * math.e)
            loss = surrogate_loss + cfg.value_coef * value_loss + cfg.entropy_coef * entropy_loss
        before = Normal(batch.means, self._old_log_std.exp(), validate_args=False)  # validating would read the host
        kl = kl_divergence(before, Normal(means, log_std.exp(), validate_args=False)).sum(dim=1) @ batch.weights
        self.optimizer.differentiate(loss, extra=[kl])
        self._losses += torch.stack([value_loss, surrogate_loss, entropy_loss])

    def _unroll(self, role: str, batch: Minibatch) -> Tensor:
        memory = () if batch.envs is None else tuple(x.index_select(0, batch.envs) for x in self._first_memory[role])
        return self._models[role].unroll(batch.obs, memory, batch.continues)

    def _descend(self) -> None:
        if desired := self.cfg.desired_kl:
            rate, kl = self.optimizer.learning_rate, self.optimizer.extra[0]
            raised = torch.where((kl > 0) & (kl < desired / 2), (rate * _RATE_FACTOR).clamp_(max=_MAX_RATE), rate)
            torch.where(kl > 2 * desired, (rate / _RATE_FACTOR).clamp_(min=_MIN_RATE), raised, out=rate)
        self.optimizer.step()

    def _measure_means(self) -> None:
        for group, mean in self._means.items():
            mean.copy_(self.rollout.obs[group].mean(dim=(0, 1)))

    def _measure_variances(self) -> None:
        """About the mean of all ranks."""
        for group, variance in self._variances.items():
            variance.copy_((self.rollout.obs[group] - self._means[group]).square_().mean(dim=(0, 1)))

    def _conclude(self) -> None:
        """Normalisers change only now, so that the update saw the inputs on which the actions were chosen."""
        for model in self._models.values():
            for group, normalizer in zip(model.normalized, model.normalizers, strict=True):
                assert isinstance(normalizer, Normalizer)
                samples = self.rollout.values.numel() * self.ranks.size
                normalizer.update(self._means[group], self._variances[group], samples)
        size = torch.stack([x.abs().amax() for x in self.weights().values() if x.is_floating_point()]).amax()
        others = [self.optimizer.learning_rate, self.actor.bounded_log_std().exp().mean(), size]
        self._figures.copy_(torch.cat([self._losses / (self.cfg.epochs * self.cfg.minibatches), torch.stack(others)]))

    # Graphs and checkpoints.

    @torch.no_grad()
    def _capture(self) -> None:
        """Rehearse two short iterations on made-up experience. The second sees changed weights and normalisers."""
        step, steps = self.in_place, min(2, self.cfg.steps_per_env)
        outcomes = {"reward": step.reward, "terminated": step.terminated, "truncated": step.truncated}
        outcomes |= prefixed(obs=step.obs, final_obs=step.final_obs)
        live = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)} | self.weights() | outcomes
        live |= prefixed(rollout=self.rollout.tensors(steps), optimizer=self.optimizer.tensors())
        live |= prefixed(means=self._means, variances=self._variances)
        live |= {"action": step.action, "gradients": self.optimizer.gradients}
        for kind, memories in {"memory": self._memory, "first memory": self._first_memory}.items():
            live |= {f"{kind} {i} of the {role}": x for role in memories for i, x in enumerate(memories[role])}
        generator = torch.Generator(self.env.device).manual_seed(0)
        latest: State = {}

        def make_up(tensor: Tensor) -> None:
            drawn = torch.randn(tensor.shape, generator=generator, device=tensor.device)
            tensor.copy_(drawn > 0.5 if tensor.dtype == torch.bool else drawn)

        def step_env() -> None:
            for tensor in outcomes.values():
                make_up(tensor)

        def rehearse(run: Runner) -> None:
            for _ in range(2):
                make_up(self._noise)
                self._roll_out(run, steps, step_env)
                self._learn(run, updates=2, average=lambda tensor: None)

        def save() -> State:
            """Most tensors are as the last call left them, and share its copy."""
            latest.update({key: x.clone() for key, x in live.items() if key not in latest or not x.equal(latest[key])})
            return dict(latest)

        def load(state: State) -> None:
            for name, saved in state.items():
                live[name].copy_(saved)

        untouched = save()
        with self._precision():
            self.graphs.capture(rehearse, save, load)
        load(untouched)

    def weights(self) -> dict[str, Tensor]:
        return prefixed(**{role: model.state_dict() for role, model in self._models.items()})

    def shared_state(self) -> dict[str, Any]:
        networks = {f"{role}_state_dict": dict(model.state_dict()) for role, model in self._models.items()}
        return networks | {"optimizer_state_dict": self.optimizer.tensors()}

    def own_state(self) -> dict[str, Any]:
        return dict(self._memory)

    @torch.no_grad()
    def load(self, shared: dict[str, Any], own: dict[str, Any], same_episodes: bool) -> None:
        for role, model in self._models.items():
            model.load_state_dict(shared[f"{role}_state_dict"])
            for part, saved in zip(self._memory[role], own[role] if same_episodes else (), strict=False):
                part.copy_(saved)
        for name, tensor in self.optimizer.tensors().items():
            tensor.copy_(shared["optimizer_state_dict"][name])

    def set_learning_rate(self, rate: float) -> None:
        self.optimizer.learning_rate.fill_(rate)
