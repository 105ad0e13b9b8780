"""`Driver`: runs a learner and its extensions on one rank's env. It is all that the training loop knows of them.

Like an env's step, an iteration is a few segments that work in place and never read a value on the host, so each can be
replayed from a graph. Between them the host only shuffles, averages over ranks, and at the end reads once.
"""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unilab.common.memory import require_memory
from unilab.config.configurable import copy_of, setting_names
from unilab.env.in_place import InPlaceEnv
from unilab.env.sim import describe
from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.errors import ConfigError, TrainingError
from unilab.learning.adam import Adam
from unilab.learning.extension import Extension, UnusableError
from unilab.learning.figures import Figures
from unilab.learning.learner import Learner, Losses
from unilab.learning.learner_graphs import LearnerGraphs
from unilab.learning.learner_state import ROLES, LearnerState
from unilab.learning.networks.models import GaussianPolicy, Network
from unilab.learning.networks.policies import build_policy
from unilab.learning.networks.transfer import Inputs, Weights, transfer
from unilab.learning.ranks import Ranks
from unilab.learning.replay import ReplayBuffer
from unilab.learning.rollout import Minibatch, Rollout, Step
from unilab.learning.teacher_view import Teacher

log = logging.getLogger(__name__)

_ATTRIBUTES = {role: name for name, role in ROLES.items()}


class Report(NamedTuple):
    """One iteration on one rank, in plain numbers."""

    scalars: dict[str, float]
    """The learner's, under their names in the logs."""
    env_stats: dict[str, float]
    """As `env.stats(clear=True)` gives them."""


class Driver:
    """Build it, give it any weights to start from, and then call `extend`.

    Attributes:
        learner: A copy of the one that was given, set up.
        on_step: Called after each env step.
    """

    def __init__(self, learner: Learner, env: TorchEnv, ranks: Ranks, teacher: Teacher | None = None) -> None:
        _require_suited(learner, env)
        self.env, self.ranks, self.teacher, self.in_place = env, ranks, teacher, InPlaceEnv(env)
        self.on_step: Callable[[], None] = lambda: None
        self.figures, self.state = Figures(env.device), LearnerState(stepper_of(env).context, ranks)
        self.extensions: list[Extension] = []
        self._reached: dict[str, list[Adam]] = {}  # by the name of a method with losses
        self._replay: ReplayBuffer | None = None
        self._collected = 0  # steps of this rollout
        self.learner = learner = copy_of(learner)
        learner._driver, learner.env, learner.value = self, env, None
        self.iteration = torch.zeros((), dtype=torch.int64, device=env.device)
        self.trained_before: list[nn.Module] = []
        self._set_up()

    def _set_up(self) -> None:
        learner, env = self.learner, self.env
        if env.num_envs * learner.steps_per_env < learner.minibatches:
            raise ConfigError(
                f"{env.num_envs} envs x algo.steps_per_env={learner.steps_per_env} is too few samples for "
                f"algo.minibatches={learner.minibatches}. Lower that, or collect more."
            )
        copies = 1 + 2 / learner.minibatches + 2 * self.in_place.replays  # checking a graph takes two
        floats = copies * (sum(map(math.prod, env.layout.shapes.values())) + 3 * env.num_actions + 12)
        require_memory(env.num_envs, 4 * learner.steps_per_env * floats, env.device, "algo.steps_per_env")
        learner.rollout = self._rollout = Rollout(learner.steps_per_env, learner.minibatches, self.in_place.obs)
        learner.policy = build_policy(learner, env.layout, env.device)
        learner.setup()
        self._take_in("", learner, learner.extensions)
        # A network of the user's may always run eagerly.
        is_built_in = all(x.is_builtin for x in self.state.modules() if isinstance(x, Network))
        required = env.cfg.graphs == "on" and is_built_in
        self.graphs = LearnerGraphs(env.device, self.in_place.replays, required, self._live, self.state.changed)

    def start_from(self, role: str, weights: Weights, inputs: Inputs | None) -> None:
        """Take another run's "actor" or "critic". With `inputs` they are matched by name, and its noise stays out."""
        network = getattr(self.learner, _ATTRIBUTES[role])
        self.trained_before.append(network)
        if inputs and isinstance(network, Network) and not self.env.layout.agents:
            transfer(network, weights, inputs)
        else:
            noise = {"log_std": network.log_std} if inputs and isinstance(network, GaussianPolicy) else {}
            network.load_state_dict({**weights, **noise})

    def extend(self, named: Collection[str] = ()) -> None:
        """Set up the extensions. `named` has the learner's settings that the user gave."""
        learner, asked_for = self.learner, [copy_of(x) for x in self.learner.extensions]
        usual = [x for x in learner.default_extensions() if type(x) not in map(type, asked_for)]
        for extension in (peers := [*usual, *asked_for]):
            extension.learner, name = learner, type(extension).__name__
            try:
                extension.setup()
            except UnusableError as needs:
                given = [f"algo.{key}" for key in setting_names(type(extension)) if key in named]
                if given or any(extension is x for x in asked_for):
                    what = given[0] if given else f"The extension {name}"
                    raise ConfigError(f"{what} needs {needs}. Change that, or drop it.") from None
                log.log(
                    logging.INFO if needs.worth_telling else logging.DEBUG, "%s is not used: it needs %s.", name, needs
                )
                continue
            self._take_in(f"{name}.", extension, [learner, *peers])
            self.extensions.append(extension)
        learner.extensions[:] = self.extensions
        self._networks = [x for x in self.state.modules() if isinstance(x, Network)]
        self.state.note()

    @property
    def _owners(self) -> list[Learner | Extension]:
        return [self.learner, *self.extensions]

    def _take_in(self, prefix: str, owner: object, peers: list[Any]) -> None:
        known = set(self.state.networks)
        self.state.add(prefix, owner, [*peers, self.learner.extensions])
        for name in (x for x in self.state.networks if x not in known):
            network, device = self.state.networks[name], self.env.device
            if any(x.device != device for x in network.state_dict().values() if isinstance(x, Tensor)):
                way_out = "self.learner.device" if prefix else "self.device"
                raise ConfigError(f"The network {name} is not on {device}. In setup(), add .to({way_out}).")
            if isinstance(network, Network) and network.memory_sizes:
                self._rollout._add_memory(name, network, is_trained=True)

    # An iteration.

    def iterate(self, iteration: int) -> Report:
        """Raises the env's faults, and its own."""
        self.iteration.fill_(iteration)
        self.graphs.begin_iteration()
        self.learner.iterate()
        return self.conclude(iteration)

    def collect(self, steps: int | None = None) -> None:
        left = self._rollout.steps - self._collected
        if steps is not None and not 0 < steps <= left:
            raise ConfigError(f"collect({steps}) must take from 1 to the {left} steps that this rollout has left.")
        with self.ranks.together():
            self.in_place.begin()
            if self._rollout._first_memory and not self._collected:
                self._run(self._note_memory)
            for _ in range(steps or left):
                self._run(self._act)
                with torch.inference_mode():
                    self.in_place.step()
                    self.on_step()
                self._run(self._record)
                if self._replay is not None:
                    self._replay._added += 1
            self._collected = (self._collected + (steps or left)) % self._rollout.steps
            if not self._collected:
                self._run(self._after_rollout)
                self._rollout._shuffle()

    def update(self, losses: Callable[[Any], Losses] | None = None) -> None:
        if losses and getattr(losses, "__self__", None) is not self.learner:
            raise ConfigError(f"update() takes one of the learner's own methods, not {losses!r}.")
        name = f" {losses.__name__}" if losses else ""
        self._run(functools.partial(self._differentiate, losses, name), f"_differentiate{name}")
        for optimizer in self._reached[name]:
            self.ranks.average(optimizer._flat)
        self._run(functools.partial(self._descend, name), f"_descend{name}")

    def replay_buffer(self, capacity: int, groups: Sequence[str], setting: str) -> ReplayBuffer:
        if self._replay is not None:
            raise ConfigError("A learner has one replay buffer. Ask for it once, in setup().")
        self._replay = ReplayBuffer(capacity, groups, self.in_place.obs, setting)
        return self._replay

    def conclude(self, iteration: int) -> Report:
        """It has the iteration's one wait for the device."""
        self._run(self._conclude)
        for extension in self.extensions:
            extension.after_iteration()
        if self.ranks.size > 1:
            self.state.average()
        with self.ranks.together():
            row, stats = self.in_place.read(self.figures.take())
        scalars = self.figures.means(row)
        if not math.isfinite(scalars.pop("largest weight")):
            for name in (x for x, value in scalars.items() if x.startswith("reward/") and not math.isfinite(value)):
                raise TrainingError(
                    f"An extension's {name} was not finite in iteration {iteration}. Fix its rewards()."
                )
            self.require_finite_weights(iteration)
        for name in scalars.keys() & stats.keys():
            raise ConfigError(f"The learner logs {name!r}, and so does the task. Rename one of them.")
        return Report(scalars, stats)

    def _run(self, segment: Callable[[], None], name: str = "") -> None:
        self.figures.flush()
        try:
            with torch.no_grad(), self._precision():
                self.graphs.run(name or segment.__name__, segment)
        finally:
            self.figures.drop_pending()  # of a recording that failed halfway

    @contextlib.contextmanager
    def _precision(self) -> Iterator[None]:
        """These are for the networks alone: a task's own products stay as they are."""
        backends: Any = torch.backends
        with contextlib.ExitStack() as stack:
            for matmul, precision, is_wanted in [
                (backends.cuda.matmul, "tf32", self.learner.tf32),
                (backends.mkldnn.matmul, "bf16", self.env.device.type == "cpu" and _onednn_stays_exact()),
            ]:
                if is_wanted:
                    stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                    matmul.fp32_precision = precision
            yield

    def _live(self) -> dict[str, Tensor]:
        figures = {f"figure {', '.join(names)}": x for names, x in self.figures.sums.items()}
        # A replay buffer's steps are left out: they are many, and a replayed segment writes the same place again.
        replay = {} if self._replay is None else {"replay": self._replay._count}
        return self.state.tensors() | self._rollout._tensors() | figures | replay | {"action": self.in_place.action}

    # The segments.

    def _note_memory(self) -> None:
        self._rollout._note_memory()

    def _act(self) -> None:
        with self._rollout._written_by(self.learner):
            env, action = self.in_place, self.learner.act(self.in_place.obs)
        _require_shape(action, [env.action.shape], f"{type(self.learner).__name__}.act()")
        self._rollout._begin_step(env.obs, env.action.copy_(action))
        self.figures.flush()

    def _record(self) -> None:
        env, rollout = self.in_place, self._rollout
        may_be_truncated = not env.may_branch or bool(env.truncated.any())
        outcome = env.reward, env.terminated, env.truncated, env.final_obs
        step = Step(rollout._acted_on(), env.action, *outcome, may_be_truncated)
        reward = env.reward
        for extension in self.extensions:
            with rollout._written_by(extension):
                terms = _named_terms(extension.rewards(step), extension, "rewards")
            for name, term in terms.items():
                _require_shape(term, [reward.shape[:1], reward.shape], f"The reward {name!r}")
                self.figures.add(f"reward/{name}", term)
                reward = reward + (term if term.shape == reward.shape else term[:, None])
        rollout.write("reward", reward)
        for owner in self._owners:
            with rollout._written_by(owner):
                owner.record(dataclasses.replace(step, reward=reward))
        rollout.write("continues", (~(ended := env.terminated | env.truncated)).float())
        if self._replay is not None:
            self._replay._add(step.obs, step.next_obs, rollout._written() | {"terminated": env.terminated})
        rollout._end_step(ended)
        self.figures.flush()

    def _after_rollout(self) -> None:
        self._rollout._rewind()
        for owner in self._owners:
            owner.after_rollout()
        self.figures.flush()

    def _differentiate(self, losses: Callable[[Any], Losses] | None = None, key: str = "") -> None:
        batch, optimizers = self.learner.minibatch(), self.state.optimizers
        with torch.enable_grad():
            named: dict[str, Tensor] = {}
            for owner, method in [(self.learner, losses)] if losses else [(x, x.losses) for x in self._owners]:
                for name, term in self._weighted(owner, method(batch), batch):
                    if named.setdefault(name, term) is not term:
                        raise ConfigError(
                            f"{type(owner).__name__} has a loss {name!r}, and that name is taken. Rename it."
                        )
            terms = list(named.values())
            loss = sum(terms[1:], terms[0]) if terms else torch.zeros(())
        weights = [x for optimizer in optimizers for x in optimizer.parameters]
        if key not in self._reached:
            self._require_optimizers(loss, weights)
        gradients = dict(zip(weights, torch.autograd.grad(loss, weights, allow_unused=True), strict=True))
        self._reached[key] = [x for x in optimizers if any(gradients[weight] is not None for weight in x.parameters)]
        for optimizer in self._reached[key]:
            optimizer._take([gradients[weight] for weight in optimizer.parameters])
        self.figures.flush()

    def _weighted(self, owner: object, losses: Losses, batch: Minibatch) -> Iterator[tuple[str, Tensor]]:
        for name, term in _named_terms(losses, owner, "losses").items():
            weight, value = term if isinstance(term, tuple) else (None, term)
            _require_shape(value, [(), (len(batch),), (len(batch), 1)], f"The loss {name!r}")
            value = batch.mean(value.flatten()) if value.ndim else value
            self.figures.add(f"loss/{name}", value)
            yield name, value if weight is None else weight * value

    def _require_optimizers(self, loss: Tensor, trained: list[Tensor]) -> None:
        if not loss.requires_grad:
            raise ConfigError("The losses depend on no trainable parameter. Look for a detach() or no_grad().")
        if len(set(trained)) < len(trained):
            raise ConfigError("Two optimisers train the same network. Give each network one.")
        known = set(trained)
        others = {name: x for name, x in self.state.parameters().items() if x not in known}
        found = torch.autograd.grad(loss, list(others.values()), allow_unused=True, retain_graph=True) if others else ()
        for name in (name for name, gradient in zip(others, found, strict=True) if gradient is not None):
            raise ConfigError(
                f"The losses depend on {name}, which no unilab.learning.parts.Adam trains. Keep one for it in an "
                "attribute, or freeze it with requires_grad_(False)."
            )

    def _descend(self, key: str = "") -> None:
        for optimizer in self._reached[key]:
            optimizer._step(self._constrain)
        for extension in self.extensions:
            extension.constrain_weights()
        self.figures.flush()

    def _constrain(self, gradients: Mapping[Tensor, Tensor]) -> None:
        for extension in self.extensions:
            extension.constrain_gradients(gradients)

    def _conclude(self) -> None:
        """Normalisers change only now, so that the updates saw the inputs on which the actions were chosen."""
        for optimizer in self.state.optimizers:
            optimizer._after_iteration()
        for network in (x for x in self._networks if x.training and self._rollout.obs):
            for group, normalizer in network.normalizer_of.items():
                normalizer.update(self._rollout.obs[group])
        if optimizers := self.state.optimizers:
            self.figures.add("learner/learning_rate", optimizers[0].learning_rate)
        if isinstance(self.learner.policy, GaussianPolicy):
            self.figures.add("learner/mean_policy_std", self.learner.policy.std)
        weights = [x for x in self.weights().values() if x.is_floating_point() and x.numel()]
        self.figures.add("largest weight", torch.stack([x.abs().amax().float() for x in weights]).amax())
        self.figures.flush()

    # Checkpoints.

    def weights(self) -> dict[str, Tensor]:
        return self.state.weights()

    def share_weights(self) -> None:
        """Give every rank the first one's."""
        self.ranks.broadcast(self.weights().values())

    def require_finite_weights(self, iteration: int) -> None:
        """Waits for the device."""
        weights = self.weights()
        finite = torch.stack([x.isfinite().all() for x in weights.values()]).tolist()
        if bad := [name for name, ok in zip(weights, finite, strict=True) if not ok]:
            what = "The policy's noise scale (std)" if bad[0].endswith("log_std") else f"The learner's {bad[0]}"
            raise TrainingError(
                f"{what} became non-finite in iteration {iteration}; the env's outputs were finite. "
                "Lower algo.learning_rate, or scale very large rewards and observations down."
            ) from None

    def shared_state(self) -> dict[str, Any]:
        """What is the same on every rank. The actor is the one that gets scored, exported and imitated."""
        state = self.state.shared()
        latest = state["actor_state_dict"]
        for extension in self.extensions:
            state["actor_state_dict"] = extension.saved_policy(dict(state["actor_state_dict"]))
        is_latest = all(state["actor_state_dict"][name] is x for name, x in latest.items())
        return state if is_latest else state | {"latest_actor_state_dict": latest}

    def own_state(self) -> dict[str, Any]:
        """What this rank alone holds."""
        replay = {} if self._replay is None else {"replay": self._replay._saved()}
        return {"buffers": dict(self._rollout._buffers), "attributes": self.state.own()} | replay

    def load_networks(self, shared: dict[str, Any]) -> None:
        """For a resume, before `extend`."""
        for role in ("actor", "critic"):
            if role in self.state.networks and f"{role}_state_dict" in shared:
                self.start_from(role, _as_trained(shared)[f"{role}_state_dict"], None)

    def load(self, shared: dict[str, Any], own: dict[str, Any], same_episodes: bool, keep_rates: bool = True) -> None:
        """Restore both states. Unless `same_episodes`, the env starts new ones, and may have another size."""
        self.state.load(_as_trained(shared), own["attributes"], keep_rates)
        for name in self._rollout._buffers.keys() & own["buffers"].keys() if same_episodes else ():
            self._rollout._buffers[name].copy_(own["buffers"][name])
        if self._replay is not None:
            self._replay._load(own.get("replay", {}), same_episodes)


@functools.cache
def _onednn_stays_exact() -> bool:
    """Allowing bfloat16 hands products from MKL to oneDNN, which is twice as fast on AMD's processors.

    Only with Intel's AMX does oneDNN take up that offer. Without it, every product is still in float32.
    """
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx512_bf16") and not has.get("amx_bf16"))


def _as_trained(shared: dict[str, Any]) -> dict[str, Any]:
    return shared | {"actor_state_dict": shared.get("latest_actor_state_dict", shared["actor_state_dict"])}


def _require_suited(learner: Learner, env: TorchEnv) -> None:
    task, agents = type(env.task).__name__, list(env.layout.agents)
    if env.num_actions == 0:
        raise ConfigError(f"The task {task} has no actions to learn. Add an <actuator> to its model.")
    if bool(agents) != bool(learner.per_agent):
        problem = f"is for several agents, and {task} adds none with sim.add_agent()"
        problem = f"trains one agent, and {task} has {len(agents)}: {agents}" if agents else problem
        raise ConfigError(f"algo={learner.name} {problem}. Use {learner.otherwise}.")


def _named_terms(terms: Any, owner: object, method: str) -> Mapping[str, Any]:
    if not isinstance(terms, Mapping):
        raise ConfigError(f"{type(owner).__name__}.{method}() must return a dict of terms, not {describe(terms)}.")
    return terms


def _require_shape(value: object, shapes: list[tuple[int, ...]], what: str) -> None:
    if not isinstance(value, Tensor) or value.shape not in shapes:
        expected = " or ".join(dict.fromkeys(str(tuple(shape)) for shape in shapes))
        raise ConfigError(f"{what} must be a tensor of shape {expected}, not {describe(value)}.")
