"""What PPO and distillation share: a rollout of the actor with Gaussian noise, and then some epochs of descent on it.

Like an env's step, an iteration is a few segments that work in place and never read a value on the host, so each can be
replayed from a graph. Between them the host only draws random numbers, averages over ranks, and at the end reads once.
"""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from unilab.common.memory import require_memory
from unilab.common.tensor_dicts import with_prefixes
from unilab.config.training import OnPolicyCfg, roles_of
from unilab.cuda.graphs import Graphs, Runner, State
from unilab.env.torch_env import TorchEnv
from unilab.learning.algos.learner import Learner, Report, require_room_for_networks
from unilab.learning.algos.optimizer import Adam
from unilab.learning.algos.rollout import Minibatch, Rollout
from unilab.learning.algos.soap import Soap
from unilab.learning.networks.custom import NetworkWatch
from unilab.learning.networks.models import Model, Normalizer, make_actor, make_critic, shapes_seen_by
from unilab.learning.networks.transfer import Inputs, Weights, transfer
from unilab.learning.ranks import Ranks

_GRAPH_ADVICE = "; dropout and other random layers do that"


class OnPolicy(Learner):
    """A subclass makes its own tensors, as attributes, and then calls `_capture`."""

    LOSSES: tuple[str, ...]

    def __init__(self, env: TorchEnv, cfg: OnPolicyCfg, ranks: Ranks, num_targets: int, extra: int = 0) -> None:
        """`extra` figures are averaged over ranks with the gradients."""
        super().__init__(env, ranks)
        self.cfg, layout, device, roles = cfg, env.layout, env.device, roles_of(cfg)
        shapes = {group: x for role in roles for group, x in shapes_seen_by(role, layout, cfg).items()}
        floats = sum(map(math.prod, shapes.values())) * (1 + 2 / cfg.minibatches) + 5 * env.num_actions + 12
        activations = 4 * (sum(cfg.hidden_dims) + 4 * getattr(cfg, "rnn_size", 0)) / cfg.minibatches
        require_memory(env.num_envs, 4 * cfg.steps_per_env * (floats + activations), device, "algo.steps_per_env")

        require_room_for_networks(env, cfg, copies=1)
        self.actor = make_actor(layout, cfg, device)
        self._models: dict[str, Model] = {"actor": self.actor}
        self._models |= {"critic": make_critic(layout, cfg, device)} if "critic" in roles else {}
        optimizer = Soap if getattr(cfg, "optimizer", None) == "soap" else Adam
        fixed_rates = {"critic": rate} if (rate := getattr(cfg, "critic_learning_rate", None)) else {}
        self.optimizer = optimizer(self._models, cfg.learning_rate, fixed_rates, cfg.max_grad_norm, extra)
        sizes = cfg.steps_per_env, env.num_envs, shapes, num_targets, cfg.minibatches
        self.rollout = Rollout(*sizes, in_sequence=bool(self.actor.memory_sizes), device=device)

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, device=device)

        self._memory, self._first_memory = (
            {role: tuple(zeros(env.num_envs, n) for n in x.memory_sizes.values()) for role, x in self._models.items()}
            for _ in range(2)
        )
        self._noise = self.rollout.record(env.num_actions)
        normalized = [group for model in self._models.values() for group in model.normalized]
        self._means, self._variances = ({group: zeros(*shapes[group]) for group in normalized} for _ in range(2))
        self._report_losses(*self.LOSSES)

    def _report_losses(self, *names: str) -> None:
        self._loss_names = names
        self._losses, self._figures = (torch.zeros(len(names) + x, device=self.env.device) for x in (0, 3))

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
        names = [*(f"loss/{name}" for name in self._loss_names), "learner/learning_rate", "learner/mean_policy_std"]
        return Report(dict(zip(names, logged, strict=True)), stats)

    @torch.inference_mode()
    def collect(self) -> None:
        self.in_place.begin()
        self._noise.normal_()  # outside the graphs, so that a checkpoint's generator state decides it
        self._roll_out(self._run, self.cfg.steps_per_env, self._step_env)

    @torch.no_grad()
    def update(self) -> None:
        self.rollout.shuffle()
        self._learn(self._run, self.cfg.epochs * self.cfg.minibatches, self.ranks.average)
        self.optimizer.after_iteration()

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
        run(self._finish_rollout)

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
        for role, first in self._first_memory.items():
            for part, latest in zip(first, self._memory[role], strict=True):
                part.copy_(latest)

    def _act(self) -> None:
        rollout, mean = self.rollout, self._advance("actor")
        noise = self._noise.index_select(0, rollout.step)[0]
        torch.addcmul(mean, noise, self.actor.bounded_log_std().exp(), out=self.in_place.action)
        for group, record in rollout.obs.items():
            rollout.write(record, self.in_place.obs[group])
        self._record_choice(mean)

    def _advance(self, role: str) -> Tensor:
        outputs, memory = self._models[role](self.in_place.obs, self._memory[role])
        for own, new in zip(self._memory[role], memory, strict=True):
            own.copy_(new)
        return outputs

    def _store(self) -> None:
        rollout, ended = self.rollout, self.in_place.terminated | self.in_place.truncated
        self._record_outcome(ended)
        rollout.write(rollout.continues, (~ended).float())
        for memory in self._memory.values():
            for part in memory:
                part.masked_fill_(ended[:, None], 0.0)
        rollout.step += 1

    def _finish_rollout(self) -> None:
        self.rollout.step.zero_()
        self._losses.zero_()

    @abstractmethod
    def _record_choice(self, mean: Tensor) -> None:
        """Before the env's step, with the actor's mean action."""

    @abstractmethod
    def _record_outcome(self, ended: Tensor) -> None:
        """After it."""

    @abstractmethod
    def _differentiate(self) -> None:
        """Give the optimiser the next minibatch's loss, and add its parts to `_losses`."""

    def _unroll(self, role: str, batch: Minibatch) -> Tensor:
        memory = () if batch.envs is None else tuple(x.index_select(0, batch.envs) for x in self._first_memory[role])
        return self._models[role].unroll(batch.obs, memory, batch.continues)

    def _descend(self) -> None:
        self.optimizer.step(self._constrain)

    def _constrain(self, gradients: Tensor) -> None:
        """Take out of the optimiser's flat tensor what the weights may not move by."""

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
                samples = self.rollout.continues.numel() * self.ranks.size
                normalizer.update(self._means[group], self._variances[group], samples)
        size = torch.stack([x.abs().amax() for x in self.weights().values() if x.is_floating_point()]).amax()
        others = [self.optimizer.learning_rate, self.actor.bounded_log_std().exp().mean(), size]
        self._figures.copy_(torch.cat([self._losses / (self.cfg.epochs * self.cfg.minibatches), torch.stack(others)]))

    # Graphs and checkpoints.

    @torch.no_grad()
    def _capture(self, also: dict[str, Tensor] | None = None, **other_networks: torch.nn.Module) -> None:
        """Rehearse two short iterations on made-up experience. The second sees changed weights and normalisers.

        `also` has the tensors that change but are no attributes. A network of the user's may always run eagerly.
        """
        networks = {**self._models, **other_networks}
        own = {role: x.network for role, x in networks.items() if isinstance(x, Model) and not x.is_builtin}
        required = self.env.cfg.graphs == "on" and not own
        self.graphs = Graphs(self.env.device, required, advice=_GRAPH_ADVICE if own else "")
        if not self.in_place.replays:
            return
        step, steps = self.in_place, min(2, self.cfg.steps_per_env)
        outcomes = {"reward": step.reward, "terminated": step.terminated, "truncated": step.truncated}
        outcomes |= with_prefixes(obs=step.obs, final_obs=step.final_obs)
        live = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)} | self.weights() | outcomes
        live |= with_prefixes(rollout=self.rollout.tensors(steps), optimizer=self.optimizer.tensors())
        live |= with_prefixes(means=self._means, variances=self._variances) | (also or {})
        live |= with_prefixes(**{f"{role}.network": dict(network.named_buffers()) for role, network in own.items()})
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
        with self._precision(), NetworkWatch(own) as watch:
            self.graphs.capture(rehearse, save, load, obstacle=watch.changed)
        load(untouched)

    def weights(self) -> dict[str, Tensor]:
        return with_prefixes(**{role: model.state_dict() for role, model in self._models.items()})

    def shared_state(self) -> dict[str, Any]:
        networks = {f"{role}_state_dict": dict(model.state_dict()) for role, model in self._models.items()}
        return networks | {"optimizer_state_dict": self.optimizer.tensors()}

    def own_state(self) -> dict[str, Any]:
        return dict(self._memory)

    @torch.no_grad()
    def load(self, shared: dict[str, Any], own: dict[str, Any], same_episodes: bool) -> None:
        for role, model in self._models.items():
            model.load_state_dict(shared[f"{role}_state_dict"])
        for role, memory in self._memory.items():
            for part, saved in zip(memory, own[role] if same_episodes else (), strict=False):
                part.copy_(saved)
        for name, tensor in self.optimizer.tensors().items():
            tensor.copy_(shared["optimizer_state_dict"][name])

    def start_from(self, role: str, weights: Weights, inputs: Inputs) -> None:
        if self.env.layout.agents:  # their inputs are the same
            own = self._models[role].state_dict()
            self._models[role].load_state_dict({**weights, **{key: own[key] for key in own.keys() & {"log_std"}}})
        else:
            transfer(self._models[role], weights, inputs)

    def set_learning_rate(self, rate: float) -> None:
        self.optimizer.learning_rate.fill_(rate)
