"""`init_from=RUN`: a new run that starts with another's networks and normalisers."""

import logging
from pathlib import Path

from unilab.config.configurable import plain_settings
from unilab.config.learner_settings import find_learner
from unilab.config.validation import Settings, merged, plain
from unilab.env.layout import Layout, from_plain
from unilab.errors import ConfigError, one_line
from unilab.learning.action_compatibility import require_same_actions
from unilab.learning.driver import Driver
from unilab.learning.learner import Learner
from unilab.learning.networks.models import Actor
from unilab.learning.networks.settings import WithNetworks
from unilab.learning.networks.transfer import Inputs
from unilab.learning.runs.checkpoint import Checkpoint, open_checkpoint
from unilab.learning.runs.learner_code import extension_names, stored_learner
from unilab.learning.runs.restore import require_same_inputs

log = logging.getLogger(__name__)


def inherited_settings(origin: Checkpoint, given: Settings) -> tuple[Settings, tuple[str, ...]]:
    """The settings that its networks need, which win over a preset's, and which networks are taken.

    `given` is what the user set in "algo". A critic of another class or with other options starts afresh.
    """
    old = stored_learner(origin, with_actor=False)
    usual, settings = find_learner(old.fine_tuned_by()), plain_settings(old)
    new = find_learner(given["name"]) if "name" in given else usual
    name = new.name or new.cls.__name__
    if (old.per_agent and new.cls.per_agent != old.per_agent) or not _can_follow(old, new.cls):
        whose = "agents in {} were trained by" if old.per_agent else "policy in {} is one for"
        way_out = "" if old.per_agent else ", or make it the teacher of a new policy: algo=distill algo.teacher=RUN"
        raise ConfigError(
            f"The {whose.format(origin.path)} algo={usual.name}, so algo={name} cannot start from its weights. "
            f"Use algo={usual.name}{way_out}."
        )
    wanted = merged(settings, given)
    is_the_same = _class_name(wanted.get("critic")) == _class_name(settings.get("critic"))
    is_the_same &= plain(wanted.get("critic_options"), "algo.critic_options") == settings.get("critic_options")
    is_the_same &= _builder(type(old), "make_value") == _builder(new.cls, "make_value")
    has_critic = "critic_state_dict" in origin.learner and "critic" in new.cls.roles and is_the_same
    roles = ("actor", "critic") if has_critic else ("actor",)
    keys = [x for x in old.network_settings or settings if x in settings and x in new.cls.__dataclass_fields__]
    keys = [x for x in keys if x != "extensions" and (has_critic or not x.startswith("critic"))]
    keys = [x for x in keys if settings[x] not in (None, {}) and (x != "rnn_size" or settings.get("rnn", True))]
    shapes, agents = origin.layout["shapes"], list(origin.layout.get("agents", ()))
    seen = {group for role in roles for group in old.inputs(role, shapes, agents)}
    history = {group: frames for group, frames in origin.layout["history"].items() if frames > 1 and group in seen}
    env = {"obs_history": history} if history else {}
    return {"algo": {"name": new} | {key: settings[key] for key in keys}, "env": env}, roles


def _can_follow(old: Learner, new: type[Learner]) -> bool:
    """Whether the policy is built by a class of the same name, and may have the memory that it had."""
    is_alike = _builder(type(old), "make_policy") == _builder(new, "make_policy")
    rnn, has_setting = getattr(old, "rnn", None), "rnn" in new.__dataclass_fields__
    return is_alike and (has_setting if rnn else not getattr(new, "rnn", None))


def _builder(cls: type[Learner], method: str) -> str | None:
    """The name of the class whose method it has."""
    return next((x.__name__ for x in cls.__mro__ if method in vars(x)), None)


def take_weights(path: Path, roles: tuple[str, ...], driver: Driver) -> None:
    """The networks then give what they gave there, whatever the added terms hold."""
    origin, env, new = open_checkpoint(path), driver.env, driver.learner
    old = stored_learner(origin, with_actor=False)
    require_same_actions(origin, env)
    networks = [getattr(new, x) for x in ("policy", "value") if getattr(new, x, None) is not None]
    if env.layout.agents or not all(isinstance(x, Actor) for x in networks):
        require_same_inputs(origin, env, old, roles)
    notes = []
    for role in roles:
        who = f"The {role} in {path}"
        before, now = _kind(old, role), _kind(new, role)
        for key in (x for x in before if before[x] != now.get(x)):
            raise ConfigError(f"{who} has {key}={before[key]}, and not {now.get(key)}. Drop that setting.")
        groups = getattr(old, f"{role}_groups", None)
        if env.layout.agents and groups != getattr(new, f"{role}_groups", None):
            raise ConfigError(f"{who} has algo.{role}_groups={groups}, which agents must keep. Drop that setting.")
        inputs = _inputs(who, role, from_plain(origin.layout), old, env.layout, new)
        try:
            driver.start_from(role, origin.learner[f"{role}_state_dict"], inputs)
        except RuntimeError as error:
            cause = one_line(error)[:300]
            raise ConfigError(f"{who} has other layers ({cause}). Drop the settings that change them.") from None
        added = f"; {', '.join(inputs.added)} added, with zero weights" if inputs.added else ""
        notes.append(f"  {role}: matched {', '.join(inputs.matched)}{added}")
    notes += [f"  {role}: starts afresh" for role in new.roles if role not in roles]
    if dropped := set(extension_names(origin.config["algo"])) - {type(x).__name__ for x in new.extensions}:
        notes.append(f"  not taken over: {', '.join(sorted(dropped))}. To train with those, give algo.extensions")
    heading = f"Fine-tuning from {path}, iteration {origin.iteration}. The noise and the optimiser start afresh."
    log.info("%s", "\n".join([heading, *notes]))


def _inputs(who: str, role: str, old: Layout, old_learner: Learner, new: Layout, learner: Learner) -> Inputs:
    old_groups = old_learner.inputs(role, old.shapes, list(old.agents))
    groups = learner.inputs(role, new.shapes, list(new.agents))
    inputs = Inputs(who, old, old_groups, new, groups)
    is_changed = inputs.added or old_groups != groups or any(x[0] != x[2] for x in inputs.moves)
    if role in learner.sources and is_changed:
        problem = (
            f"adds {', '.join(inputs.added)}" if inputs.added else f"has those terms in {groups}, not {old_groups}"
        )
        raise ConfigError(
            f"{who} is your own {learner.sources[role].cls.__name__}, whose inputs unilab can only reorder, and this "
            f"task {problem}. Keep the terms as they were, or train a new policy with this one as its teacher: "
            "algo=distill algo.teacher=RUN."
        )
    return inputs


def _kind(learner: Learner, role: str) -> Settings:
    """What must stay for the weights to mean the same. Of the user's own class, only the weights' shapes can tell."""
    if not isinstance(learner, WithNetworks):
        return {name: getattr(learner, name) for name in learner.network_settings}
    is_own, rnn = bool(getattr(learner, role, None)), learner.rnn
    kind: Settings = {f"algo.{role}": "a class of your own" if is_own else None, "rnn": rnn}
    kind |= {"normalize_observations": learner.normalize_observations, "share_weights": learner.share_weights}
    return kind if is_own else kind | vars(learner.builtin_options(role)) | {"rnn_size": rnn and learner.rnn_size}


def _class_name(network: str | type | None) -> str | None:
    return network.__name__ if isinstance(network, type) else network and network.rpartition(":")[2]
