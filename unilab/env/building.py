"""From a task and an `EnvCfg` to a `Stepper` that has been tried in a dry run, and has its graphs."""

import contextlib
import dataclasses
import logging
import weakref
from collections.abc import Callable, Iterator
from functools import partial

import mujoco
import torch

from unilab.backends.base import Backend
from unilab.backends.registry import choose_backend, create_backend
from unilab.config.configurable import copy_of
from unilab.config.env import EnvCfg, env_backend_kwargs
from unilab.cuda.graphs import Graphs, Runner, run_eagerly
from unilab.env.attribute_state import AttributeState
from unilab.env.delays import start_delays
from unilab.env.faults.monitor import Monitor
from unilab.env.faults.recorder import Recorder
from unilab.env.randomization.randomizer import Randomizer
from unilab.env.saved_state import restore, snapshot
from unilab.env.scene import build_scene, silence_mujoco, stored_model
from unilab.env.sim import Sim
from unilab.env.step.context import StepContext
from unilab.env.step.segments import Segments
from unilab.env.step.stale_reads import ENGINES_RESET
from unilab.env.step.stepper import Stepper
from unilab.env.task import Task
from unilab.env.task_attributes import AttributeWatch, attributes_restored
from unilab.errors import ConfigError

log = logging.getLogger(__name__)

_GRAPH_ADVICE = "; keep all state in sim.buffer()s, and draw with sim.uniform()"
_by_task_id: weakref.WeakValueDictionary[int, Stepper] = weakref.WeakValueDictionary()


@torch.inference_mode(False)  # the state must be writable in and out of that mode
@torch.no_grad()
def build_stepper(
    task: Task,
    cfg: EnvCfg,
    model: mujoco.MjModel | None = None,
    make_backend: Callable[..., Backend] = create_backend,
    make_context: Callable[..., StepContext] = StepContext,
) -> Stepper:
    """`model` stands in for the one that `task.build()` would give. `unilab check` brings its own last two."""
    if (other := _by_task_id.get(id(task))) and not other.closed:
        task = copy_of(task)  # its attributes are another env's buffers, which a second setup() would replace
    name, device = choose_backend(cfg.backend, cfg.device)
    silence_mujoco()
    scene = build_scene(task, dataclasses.replace(cfg, backend=name, device=str(device)), model)
    cfg, options = scene.cfg, env_backend_kwargs(cfg)
    if name != "mjwarp" and (ignored := [key for key, value in options.items() if key.startswith("mjwarp_") and value]):
        log.warning("backend=%s ignores %s.", name, " and ".join(ignored))
    backend = make_backend(name, scene.model, cfg.num_envs, device, **options)
    on_host, strict = backend.capabilities.on_host, name == "mjwarp" and cfg.mjwarp_validate_tensor_finite
    _require_replayable(cfg, on_host, strict)

    context = make_context(task, backend, scene.dt, cfg.seed, may_branch=on_host and not cfg.compile)
    context.longest_delay = max(cfg.action_delay) if isinstance(cfg.action_delay, tuple) else cfg.action_delay
    context.camera_near = cfg.camera_near
    randomizer = Randomizer(cfg, context)
    start_delays(backend, cfg.randomize or (), stored_model)
    task.setup(context.sim)
    context.is_set_up = True
    task.num_actions = getattr(task, "num_actions", scene.model.nu)
    task.action_limit = getattr(task, "action_limit", 1.0)
    recorder = Recorder(context, scene, randomizer)
    segments = Segments(context, cfg, recorder, strict)
    if on_host and device.type == "cuda":  # the one copy down is faster into pinned memory
        segments.action.data = segments.action.pin_memory()
    monitor = Monitor(segments.latch, recorder, backend, cfg)
    graphs = Graphs(backend.device, cfg.graphs == "on", cfg.compile, _GRAPH_ADVICE, watch := AttributeWatch(task))
    stepper = Stepper(cfg, device, scene, context, segments, randomizer, recorder, monitor, graphs)

    # One dry run shows every term, shape and random draw, and so every mistake in them. Off the host, a second lets the
    # backend capture the work for the fields that the first one declared.
    with _undone_afterwards(stepper), context.looking_for_stale_reads():
        _dry_run(stepper, run_eagerly, steps=1 if on_host else 2)
    context.random.freeze()
    context.touches.freeze()
    context.is_built = True
    recorder.follow(segments.ctrl)
    if _wants_graphs(stepper):
        with _undone_afterwards(stepper):
            graphs.capture(
                partial(_dry_run, stepper),
                partial(snapshot, stepper),
                partial(restore, stepper),
                _segments_that_refresh(context),
            )
    recorder.clear()
    stepper.attribute_state = AttributeState(task, context)
    stepper.reset()
    watch.note()
    _by_task_id[id(task)] = stepper
    return stepper


def stepper_behind(sim: Sim) -> Stepper:
    for stepper in (x for x in _by_task_id.values() if x.sim is sim):
        return stepper
    raise ConfigError("The env is not built yet. Verify a task in mirror_symmetry() or ignored_columns().")


def _require_replayable(cfg: EnvCfg, on_host: bool, strict: bool) -> None:
    if cfg.graphs == "on" and (on_host or strict):
        obstacle = f"backend={cfg.backend}" if on_host else "mjwarp_validate_tensor_finite=True"
        raise ConfigError(f"graphs=on cannot be combined with {obstacle}, which runs eagerly. Use graphs=auto.")
    if cfg.compile and (cfg.graphs == "off" or strict):
        obstacle = "mjwarp_validate_tensor_finite=True" if strict else "graphs=off"
        raise ConfigError(f"compile=true cannot be combined with {obstacle}, which runs eagerly. Drop either.")


def _wants_graphs(stepper: Stepper) -> bool:
    cfg, pays = stepper.cfg, stepper.sim.device.type == "cuda" and not stepper.segments.strict
    return cfg.compile or cfg.graphs == "on" or (cfg.graphs == "auto" and pays)


def _dry_run(stepper: Stepper, run: Runner, steps: int = 3) -> None:
    """Take steps with random actions, in the second of which half of the envs run out of time."""
    segments = stepper.segments
    segments.ended.fill_(True)
    stepper.start_episodes(run_eagerly)
    for step in range(steps):
        segments.action.copy_(stepper.sim.uniform(-1.0, 1.0, segments.action.shape))
        segments.time_limit_offset[::2] = segments.max_steps * (step == 1)
        stepper.advance(run, dry_run=True)


@contextlib.contextmanager
def _undone_afterwards(stepper: Stepper) -> Iterator[None]:
    store = stepper.context.store
    state, known = snapshot(stepper), set(store.tensors)
    with attributes_restored(stepper.context):
        yield
    store.rewind(known)
    restore(stepper, state)


def _segments_that_refresh(context: StepContext) -> dict[str, str]:
    """A refresh is the backend's work, which cannot be a part of a torch graph."""
    segments = {"act": "act", "control": "control", "reset": "restart"}
    return {
        segments.get(method, "score"): (
            f"sim.{field} is read after {method}() has written to the state, which needs a refresh in between. Read it "
            "before the write, or later, as in observe()"
        )
        for method, field in context.refresh_after.items()
        if method != ENGINES_RESET
    }
