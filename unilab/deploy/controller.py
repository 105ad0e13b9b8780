"""`Controller`: all that lies between a robot's readings and its joint targets, as one function with a state."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from unilab.deploy.hardware import Hardware
from unilab.deploy.task_program import GIVEN, HIDDEN, STATE, TaskProgram
from unilab.deploy.trace import Function, Tensors
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.networks.models import Actor
from unilab.robots.rotations import inverse, multiply

_PROBES = 12  # steps in which the hidden inputs are shaken, to see what follows from them
_ROUNDING = 1e-3


class Controller(torch.nn.Module):
    """Of an env of one that has just started an episode, with no noise.

    `starts` has the qpos and qvel of some others. If all face one way, as a motion's do, the robot's heading in its
    first step counts as that one: an IMU's own is arbitrary.

    Attributes:
        inputs: An example of each, with "state" last.
        terms: The actor's, as "GROUP/TERM".
        kept: The program's inputs that are part of its state.
    """

    def __init__(self, env: TorchEnv, actor: Actor, starts: Sequence[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.hardware, self.actor, self._layout, self._sim = Hardware(env.sim.model), actor, env.layout, env.sim
        self.program = program = TaskProgram(env, self.hardware)
        self.terms = [f"{group}/{term}" for group in actor.groups for term in env.layout.observations[group]]
        self._usual = {name: x.clone() for name, x in program.memory.items()}
        # A term that only shows what is hidden, such as a goal, is where the caller gives that.
        self._shown = {term: program.parts[term] for term in self.terms if term in program.parts}
        self._shown = {term: part for term, part in self._shown.items() if part[0].startswith(HIDDEN)}
        self._outside: list[str] = []
        self._select()
        self._outside = self._unknowable()
        self._select()

        readings = self.read(env)
        others = [self.hardware.read(*start) for start in starts]
        is_alone = readings.keys() == others[0].keys()  # any other input might be in the world's frame
        is_fixed = "quat" in readings and all(x["quat"].equal(readings["quat"]) for x in others)
        self._start_quat = readings["quat"] if is_alone and is_fixed else None
        self._shapes = {"has_started": (1,), **({} if self._start_quat is None else {"heading": (1, 4)})}
        self._shapes |= {name: tuple(self._usual[name].shape) for name in self.kept}
        self._shapes |= {f"frames/{x}": (1, *env.layout.shapes[x]) for x in actor.groups if env.layout.history[x] > 1}
        self._shapes |= {f"memory/{name}": (1, size) for name, size in actor.memory_sizes.items()}
        self.inputs = readings | {"state": torch.zeros(1, sum(map(math.prod, self._shapes.values())))}

    def read(self, env: TorchEnv) -> Tensors:
        """Its inputs but the state, as the env has them now."""
        inputs, obs = self.hardware.read(env.sim.qpos, env.sim.qvel), env.get_observations()
        given = {x.removeprefix(GIVEN): self.program.memory[x] for x in self._needed if x.startswith(GIVEN)}
        terms = {term: newest(env, obs, term) for term in (*self._shown, *self._outside)}
        for name, value in [*given.items(), *((_own_name(term), x) for term, x in terms.items())]:
            value = value.float().reshape(value.shape if value.ndim > 1 else (1, -1))
            if name in ("state", "targets", "next_state") or not inputs.setdefault(name, value.clone()).equal(value):
                raise ConfigError(
                    f"The term {name!r} does not follow from a robot's readings, so it becomes an input, and that name "
                    "is taken. Rename it, or compute it from the readings alone."
                )
        return inputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """In the order of `inputs`. Returns the targets and the next state."""
        results = self.step(dict(zip(self.inputs, inputs, strict=True)))
        return results["targets"], results["next_state"]

    def step(self, inputs: Mapping[str, Tensor]) -> Tensors:
        """It also gives the "action", and each of the `terms`."""
        state = self._unpacked(inputs["state"])
        is_first = state["has_started"][0] == 0
        values = self._values(inputs) | {"is_first": is_first}
        if self._start_quat is not None:
            turn = multiply(self._start_quat, inverse(inputs["quat"])) * torch.tensor([1.0, 0, 0, 1])
            state["heading"] = torch.where(is_first, torch.nn.functional.normalize(turn), state["heading"])
            values["quat"] = multiply(state["heading"], inputs["quat"])
        terms = self._observe(values) | {term: inputs[_own_name(term)] for term in self._outside}
        obs = {group: self.frame(group, terms) for group in self.actor.groups}
        for group in (x for x in obs if f"frames/{x}" in state):
            frame, frames = obs[group], state[f"frames/{group}"]
            filled = torch.cat([frame] * self._layout.history[group], dim=1)
            obs[group] = torch.where(is_first, filled, torch.cat([frames[:, frame.shape[1] :], frame], dim=1))
            state[f"frames/{group}"] = obs[group]
        names = [f"memory/{name}" for name in self.actor.memory_sizes]
        action, memory = self.actor.step(obs, tuple(state[name] for name in names))
        acted = self._act(values | {"action": action})
        state |= acted | dict(zip(names, memory, strict=True)) | {"has_started": torch.ones(1)}
        next_state = torch.cat([state[name].float().reshape(1, -1) for name in self._shapes], dim=1)
        return terms | {"action": action, "targets": self.hardware.targets(acted["ctrl"]), "next_state": next_state}

    def frame(self, group: str, terms: Mapping[str, Tensor]) -> Tensor:
        values = [terms[f"{group}/{name}"] for name in self._layout.observations[group]]
        return torch.cat([x if len(self._layout.shapes[group]) > 1 else x.reshape(1, -1) for x in values], dim=1)

    def buffers_in(self, state: Tensor) -> Tensors:
        parts = self._unpacked(state)
        return {name: parts[name].to(self._usual[name].dtype) for name in self.kept}

    def _unpacked(self, state: Tensor) -> Tensors:
        pieces = state[0].split([math.prod(shape) for shape in self._shapes.values()])
        return {name: x.reshape(shape) for (name, shape), x in zip(self._shapes.items(), pieces, strict=True)}

    def _values(self, inputs: Mapping[str, Tensor]) -> Tensors:
        """For the program. What is hidden and not shown has been seen to cancel out, so any value does for it."""
        values = self._usual | dict(inputs) | self.buffers_in(inputs["state"])
        for name in (x for x in self._needed if x.startswith(GIVEN)):
            values[name] = inputs[name.removeprefix(GIVEN)].to(values[name].dtype).reshape(values[name].shape)
        for term, (name, places) in self._shown.items():
            values[name] = _with(values[name], places, inputs[_own_name(term)].flatten())
        return values

    def _select(self) -> None:
        """Keep just the buffers that the targets depend on, however many steps later."""
        program, kept = self.program, list[str]()
        self._observe: Function = program.trace.function(
            {x: program.terms[x] for x in self.terms if x not in self._outside}
        )
        while True:
            self._act: Function = program.trace.function({"ctrl": program.ctrl} | {x: program.acted[x] for x in kept})
            self._needed = list(dict.fromkeys([*self._observe.inputs, *self._act.inputs]))
            if not (more := [x for x in self._needed if x.startswith(STATE) and x not in kept]):
                break
            kept += more
        self.kept = kept

    @torch.no_grad()
    def _unknowable(self) -> list[str]:
        """The terms that change with what is hidden. A foot's place seen from the base, say, does not."""
        generator, memory = torch.Generator().manual_seed(0), self.program.memory
        readings = self.hardware.read(self._sim.qpos, self._sim.qvel)
        hidden = [x for x in self._needed if x.startswith(HIDDEN)]
        states, changed = [dict(self._usual), dict(self._usual)], set[str]()
        for step in range(_PROBES):
            action = torch.randn(1, self._layout.num_actions, generator=generator)
            states[1] |= {name: _shaken(memory[name], generator, 10.0 ** (step % 3 - 1)) for name in hidden}
            for name, places in self._shown.values():
                states[1][name] = _with(states[1][name], places, memory[name].flatten()[places])
            results = []
            for state in states:
                values = state | readings | {"is_first": torch.tensor(step == 0), "action": action}
                state |= (acted := self._act(values))
                results.append(self._observe(values) | acted)
            changed |= {
                x for x in results[0].keys() - set(self.kept) if not results[0][x].allclose(results[1][x], 0, _ROUNDING)
            }
        if "ctrl" in changed:
            raise ConfigError(
                f"The task's act() depends on the simulator's {_listed(self._act.inputs) or _listed(hidden)}, which a "
                "robot cannot read. Show that to the policy as a term of its own, and it becomes an input."
            )
        return [term for term in self.terms if term in changed]


def newest(env: TorchEnv, obs: Mapping[str, Tensor], term: str) -> Tensor:
    group, _, name = term.partition("/")
    columns = env.layout.newest_columns(group)[name]
    return obs[group][:, columns.start : columns.stop]


def _own_name(term: str) -> str:
    return term.partition("/")[2]


def _with(values: Tensor, places: Tensor, new: Tensor) -> Tensor:
    return values.flatten().index_copy(0, places, new.to(values.dtype)).view(values.shape)


def _shaken(values: Tensor, generator: torch.Generator, size: float) -> Tensor:
    noise = torch.randn(values.shape, generator=generator)
    return noise > 0 if values.dtype == torch.bool else (values + size * noise).to(values.dtype)


def _listed(inputs: Iterable[str]) -> str:
    return ", ".join(x.removeprefix(HIDDEN) for x in inputs if x.startswith(HIDDEN))
