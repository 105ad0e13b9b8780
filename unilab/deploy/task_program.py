"""A task's own step, traced into functions of a robot's readings.

An input's name starts with "state/" for a buffer as the last step left it, with "given/" for a buffer that the task
draws at random, such as a command, or for a `sim.controller_input`, and with "hidden/" for what the simulator knows and
a robot may not.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from unilab.common.torch_internals import untraced
from unilab.common.tracebacks import users_line
from unilab.deploy.hardware import Hardware
from unilab.deploy.kinematics import Kinematics
from unilab.deploy.trace import Tensors, Trace
from unilab.env.saved_state import restore, snapshot
from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.errors import ConfigError

STATE, GIVEN, HIDDEN = "state/", "given/", "hidden/"
_DRAWS = "draws"
_OWN_VIEWS = ("action", "last_action", "ctrl", "episode_step", "total_steps", "difficulty")
_MOVING = ("qpos", "qvel", "mocap_pos", "mocap_quat")


class TaskProgram:
    """Of an env of one, with no noise. Its other inputs are the readings, "is_first" and "action".

    Attributes:
        memory: The env's own tensor for each input of those three kinds.
        terms: What `observe` gives, by "GROUP/TERM".
        parts: For a term that only repeats some of a given or hidden input: that input, and the flat indices there.
        ctrl: What `act` gives.
        observed, acted: Each buffer by its input's name, as `observe` sees it and as `act` leaves it.
    """

    def __init__(self, env: TorchEnv, hardware: Hardware) -> None:
        if callable(env.task.control):
            raise ConfigError(
                f"{type(env.task).__name__}.control() runs in every substep, which a controller cannot. Use servos in "
                "the model instead, or export with format=policy."
            )
        self._stepper, self._hardware, context = stepper_of(env), hardware, stepper_of(env).context
        store, field = context.store, context.backend.field
        own = {name: x for name, x in store.tensors.items() if not name.startswith(("env/", "weight/"))}
        own |= {"episode_step": context.episode_step, "actions": context.actions, "ctrl": field("ctrl")}
        # Any other buffer keeps the value that training left in it.
        self._buffers = {x: y for x, y in own.items() if x == "ctrl" or any(y is z for z in store.episodic)}
        self._lasting = {name: x for name, x in own.items() if name not in self._buffers}
        self._hidden = {name: x.data for name, x in context.views.items() if name not in _OWN_VIEWS}
        self._hidden |= {name: field(name) for name in _MOVING}
        self._given: dict[str, Tensor] = {}
        self._inputs: dict[str, Tensor] = {}
        self._phase, context.on_input = "", self._note_input
        before = snapshot(self._stepper)
        for _ in range(2):  # the first finds what is given
            with torch.no_grad(), context.dropping_writes():  # a robot's state cannot be set
                self._run()
            restore(self._stepper, before)
        kinds = {STATE: self._buffers, GIVEN: self._given, HIDDEN: self._hidden}
        self.memory: Tensors = {kind + name: x for kind, tensors in kinds.items() for name, x in tensors.items()}

    def _run(self) -> None:
        context, task, sim = self._stepper.context, self._stepper.task, self._stepper.sim
        self.trace = trace = Trace(self._refuse)
        trace.on_write = self._note_write
        readings = self._hardware.read(self._hidden["qpos"], self._hidden["qvel"])
        is_first, action = torch.ones((), dtype=torch.bool), torch.zeros(1, task.num_actions)
        for kind, tensors in {STATE: self._buffers, GIVEN: self._given, HIDDEN: self._hidden, "": readings}.items():
            for name, tensor in tensors.items():
                trace.bind(tensor, kind + name)
        for name, tensor in {"is_first": is_first, "action": action, _DRAWS: context.random.episode_draws}.items():
            trace.bind(tensor, name)
        with trace:
            self._sense(readings)
            self._continue()
            continued = {name: x.clone() for name, x in self._buffers.items()}
            self._start()
            for name, buffer in self._buffers.items():
                buffer.copy_(torch.where(is_first, buffer, continued[name]))
            self.observed = {STATE + name: trace.node(x) for name, x in self._buffers.items()}
            groups = self._call("observe", task.observe)
            terms = {f"{group}/{name}": x for group, terms in groups.items() for name, x in terms.items()}
            self.terms: dict[str, fx.Node] = {name: trace.node(x.float()) for name, x in terms.items()}
            parts = {name: part for name, x in terms.items() if (part := trace.part_of(x))}
            self.parts = {name: part for name, part in parts.items() if part[0].startswith((GIVEN, HIDDEN))}
            context.actions.copy_(torch.cat([action[:, None], context.actions[:, :-1]], dim=1))
            ctrl = self._buffers["ctrl"].copy_(self._call("act", task.act, action))
            self.ctrl, self.acted = trace.node(ctrl), {STATE + name: trace.node(x) for name, x in self._buffers.items()}
        for column in set(range(sim.model.nu)) - set(self._hardware.controls.tolist()):
            if trace.sources(ctrl[:, column]):
                raise ConfigError(f"The task sets control {column}, which drives no single joint. Use format=policy.")

    def _sense(self, readings: Tensors) -> None:
        fields = self._hidden
        self._hardware.write(readings, fields["qpos"], fields["qvel"])
        kinematics = Kinematics(self._stepper.sim.model, {name: fields[name][0] for name in _MOVING})
        for name, field in fields.items():
            if rows := kinematics.field(name):
                field[0] = torch.stack(rows)
        for address, reading in kinematics.sensors() if "sensordata" in fields else ():
            fields["sensordata"][0, address : address + len(reading)] = reading

    def _continue(self) -> None:
        """What follows physics in a step that ends no episode."""
        context, task, no = self._stepper.context, self._stepper.task, torch.zeros(1, dtype=torch.bool)
        context.episode_step.add_(1)
        self._call("measure", lambda _: context.run_hooks("after_physics"))
        self._call("measure", task.measure)
        for phase in ("terminations", "truncations", "rewards", "metrics"):  # any of which may change a buffer
            if callable(method := getattr(task, phase)):
                context.call(phase, method)
        self._call("advance", task.advance, no, no.clone())

    def _start(self) -> None:
        context, yes = self._stepper.context, torch.ones(1, dtype=torch.bool)
        for buffer in self._buffers.values():
            buffer.zero_()
        context.call("reset", self._stepper.task.reset, yes.clone())
        context.run_hooks("after_reset", yes)

    def _call(self, phase: str, method: Callable[..., object], *args: object) -> Any:
        self._phase = phase
        try:
            return self._stepper.context.call(phase, method, *args)
        except _UntraceableError as error:
            raise ConfigError(f"The task's {phase}() cannot be exported{users_line(error)}: {error}.") from None
        finally:
            self._phase = ""

    def _refuse(self, cause: str) -> None:
        if self._phase:
            raise _UntraceableError(cause)

    def _note_input(self, name: str, values: Tensor) -> Tensor:
        """Also in the env's own steps, so that `memory` has its latest value."""
        if name not in self._given:
            if name in self._buffers or name in self._lasting:
                raise ConfigError(f"The controller's input {name!r} has the name of a buffer. Rename one.")
            with untraced(), torch.inference_mode(False):
                self._given[name] = self._inputs[name] = values.clone()
        return self._given[name].copy_(values)

    def _note_write(self, written: Tensor) -> None:
        """A buffer that is drawn at random is the caller's to give. Whatever the task writes to it is dropped."""
        address = written.untyped_storage().data_ptr()
        for name, buffer in (self._buffers | self._lasting | self._inputs).items():
            is_it = buffer.untyped_storage().data_ptr() == address
            if is_it and (name in self._given or _DRAWS in self.trace.sources(written)):
                self._given[name] = buffer
                self.trace.bind(buffer, GIVEN + name)


class _UntraceableError(Exception):
    pass
