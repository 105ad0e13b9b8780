"""`Trial`: a copy of a task on the host, with no noise and no randomisation, whose episodes never end."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator

import mujoco
import torch
from torch import Tensor

from unilab.common.global_seeds import own_draws
from unilab.common.quiet import quiet_log
from unilab.config.configurable import copy_of
from unilab.config.env import EnvCfg
from unilab.env.building import stepper_behind
from unilab.env.saved_state import EnvState, load_curriculum, save_state
from unilab.env.sim import Sim
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv, stepper_of

NUM_ENVS, ROUNDS, STEPS = 64, 3, 12
"""Each round starts new episodes."""

Terms = dict[str, Tensor]


class Trial:
    """
    Attributes:
        rewards: The last step's terms, times their weights.
        endings: Its terminations and truncations.
    """

    def __init__(self, task: Task, model: mujoco.MjModel, state: EnvState, episode_seconds: float) -> None:
        """It starts from what the task has changed by `state`, such as its weights for training."""
        task = copy_of(task)
        vars(task).update({"rng": copy.deepcopy(task.rng)} if hasattr(task, "rng") else {})
        cfg = EnvCfg(num_envs=NUM_ENVS, backend="cpu", randomize=[], recorder_steps=0, max_divergence_rate=1)
        cfg.max_episode_seconds = episode_seconds
        self.env = TorchEnv(task, cfg, model=model)
        self.task, self.sim, self._stepper = task, self.env.sim, stepper_of(self.env)
        self.context, segments = self._stepper.context, self._stepper.segments
        self.rewards: Terms = {}
        self.endings: Terms = {}
        self.everyone, self._max_steps = torch.ones(NUM_ENVS, dtype=torch.bool), segments.max_steps
        self.context.random.is_calm, segments.max_steps = True, 2**60
        self._stepper.attribute_state.load(self._stepper.attribute_state.fitting(state["task"]))
        load_curriculum(self._stepper, state)
        for name in (x for x in ("terminations", "truncations") if callable(getattr(task, x))):
            vars(task)[name] = self._noting(getattr(task, name))

    def _noting(self, method: Callable[[Sim], Terms]) -> Callable[[Sim], Terms]:
        def noted(sim: Sim) -> Terms:
            terms = method(sim)
            self.endings |= {name: x != 0 for name, x in terms.items()}
            return dict.fromkeys(terms, ~self.everyone)

        return noted

    def reset(self, number: int) -> None:
        """For a round. Half of the envs are put at a later time in their episode."""
        self.context.random.seed(number)
        self._stepper.reset()
        later = torch.randint(self._max_steps, (NUM_ENVS // 2,), generator=torch.Generator().manual_seed(number))
        self.context.episode_step[::2] = later

    def step(self, action: Tensor, index: int) -> Tensor:
        """The step of that `index` in its round. Returns where the episode would have ended."""
        self.context.total_steps.fill_(round(10 ** (7 * index / (STEPS - 1))))  # through any curriculum
        segments = self._stepper.segments
        segments.action.copy_(action)
        self._stepper.step()
        self.rewards = {name.removeprefix("reward/"): x for name, x in segments.reward_terms.items()}
        return torch.stack([segments.results["diverged"], *self.endings.values()]).any(dim=0)

    def observe(self) -> dict[tuple[str, str], Tensor]:
        """Each (num_envs, columns), by its group and its name."""
        groups = self.context.call("observe", self.task.observe)
        terms = {(group, name): x for group, own in groups.items() for name, x in own.items()}
        return {key: x.float().reshape(NUM_ENVS, -1).clone() for key, x in terms.items()}

    def random_actions(self, generator: torch.Generator) -> Tensor:
        """(STEPS, num_envs, actions): from gentle to wild, and slow enough for a limb to get somewhere."""
        slow, fast = (torch.randn(n, NUM_ENVS, self.env.num_actions, generator=generator) for n in (STEPS // 4, STEPS))
        return torch.linspace(0.1, 1.5, NUM_ENVS)[:, None] * (slow.repeat_interleave(4, dim=0) + 0.5 * fast)


@contextlib.contextmanager
def trials(task: Task, sim: Sim, model: mujoco.MjModel, count: int) -> Iterator[list[Trial]]:
    """They say nothing, and move no generator of the caller's."""
    with contextlib.ExitStack() as stack, own_draws(sim.device, seed=0), quiet_log("unilab"), torch.no_grad():
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        state, seconds = save_state(stepper := stepper_behind(sim)), stepper.segments.max_steps * sim.dt
        made = [Trial(task, model, state, seconds) for _ in range(count)]
        for trial in made:
            stack.enter_context(trial.env)
        yield made
