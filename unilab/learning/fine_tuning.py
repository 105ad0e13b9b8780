"""`init_from=RUN`: a new run that starts with another's networks and normalisers."""

import logging
from pathlib import Path

from unilab.config.training import FOR_ONE_AGENT, AlgoCfg, algo_cfg, builtin_options, custom_network, roles_of
from unilab.config.validation import Settings, merged, plain
from unilab.env.layout import Layout, from_plain, to_plain
from unilab.errors import ConfigError, one_line
from unilab.learning.action_compatibility import require_same_actions
from unilab.learning.algos.learner import Learner
from unilab.learning.networks.models import input_groups, shapes_seen_by
from unilab.learning.networks.transfer import Inputs
from unilab.learning.runs.checkpoint import Checkpoint, open_checkpoint
from unilab.learning.runs.restore import require_same_inputs

log = logging.getLogger(__name__)

_NETWORK_SETTINGS = ("hidden_dims", "cnn_channels", "activation", "normalize_observations")


def inherited_settings(origin: Checkpoint, given: Settings) -> tuple[Settings, tuple[str, ...]]:
    """The settings that its networks need, which win over a preset's, and which networks are taken.

    `given` is what the user set in "algo". A critic of another class or with other options starts afresh.
    """
    old = plain(algo_cfg(origin.config["algo"]), "algo")
    usual = old["name"] if old["name"] in ("sac", *FOR_ONE_AGENT) else "ppo_recurrent" if old.get("rnn") else "ppo"
    name = given.get("name", usual)
    if name != usual and usual in FOR_ONE_AGENT:
        raise ConfigError(f"The agents in {origin.path} were trained by algo={usual}, not algo={name}. Use that.")
    if name != usual and (name != "distill" or usual == "sac"):
        raise ConfigError(
            f"The policy in {origin.path} is one for algo={usual}, so algo={name} cannot start from its weights. "
            f"Use algo={usual}, or make it the teacher of a new policy: algo=distill algo.teacher=RUN."
        )
    wanted = merged(old, given)
    is_the_same = _class_name(wanted.get("critic")) == _class_name(old.get("critic"))
    is_the_same &= plain(wanted.get("critic_options"), "algo.critic_options") == old.get("critic_options")
    roles = ("actor", "critic") if "critic_options" in old and name != "distill" and is_the_same else ("actor",)
    keys = [*_NETWORK_SETTINGS, *(["rnn", "rnn_size"] if old.get("rnn") else []), *old.keys() & {"share_weights"}]
    keys += [key for role in roles for key in (role, f"{role}_options", f"{role}_groups") if old.get(key)]
    shapes, agents = origin.layout["shapes"], list(origin.layout.get("agents", ()))
    seen = {x for role in roles for x in input_groups(role, old["name"], old.get(f"{role}_groups"), shapes, agents)}
    history = {group: frames for group, frames in origin.layout["history"].items() if frames > 1 and group in seen}
    env = {"obs_history": history} if history else {}
    return {"algo": {"name": name} | {key: old[key] for key in keys}, "env": env}, roles


def take_weights(path: Path, roles: tuple[str, ...], learner: Learner, cfg: AlgoCfg) -> None:
    """The networks then give what they gave there, whatever the added terms hold."""
    origin, env = open_checkpoint(path), learner.env
    require_same_actions(origin, env)
    if env.layout.agents:
        require_same_inputs(origin, env, roles)
    old_cfg, old_layout = algo_cfg(origin.config["algo"]), from_plain(to_plain(env.layout) | origin.layout)
    notes = []
    for role in roles:
        who = f"The {role} in {path}"
        if (before := _kind(old_cfg, role)) != (now := _kind(cfg, role)):
            key = next(key for key in before if before[key] != now.get(key))
            raise ConfigError(f"{who} has {key}={before[key]}, and not {now.get(key)}. Drop that setting.")
        groups = getattr(old_cfg, f"{role}_groups")
        if env.layout.agents and groups != getattr(cfg, f"{role}_groups"):
            raise ConfigError(f"{who} has algo.{role}_groups={groups}, which agents must keep. Drop that setting.")
        inputs = _inputs(who, role, old_layout, old_cfg, env.layout, cfg)
        try:
            learner.start_from(role, origin.learner[f"{role}_state_dict"], inputs)
        except RuntimeError as error:
            cause = one_line(error)[:300]
            raise ConfigError(f"{who} has other layers ({cause}). Drop the settings that change them.") from None
        added = f"; {', '.join(inputs.added)} added, with zero weights" if inputs.added else ""
        notes.append(f"  {role}: matched {', '.join(inputs.matched)}{added}")
    notes += [f"  {role}: starts afresh" for role in roles_of(cfg) if role not in roles]
    heading = f"Fine-tuning from {path}, iteration {origin.iteration}. The noise and the optimiser start afresh."
    log.info("%s", "\n".join([heading, *notes]))


def _inputs(who: str, role: str, old: Layout, old_cfg: AlgoCfg, new: Layout, cfg: AlgoCfg) -> Inputs:
    old_groups, groups = list(shapes_seen_by(role, old, old_cfg)), list(shapes_seen_by(role, new, cfg))
    inputs = Inputs(who, old, old_groups, new, groups)
    if (cls := custom_network(cfg, role)) and (
        inputs.added or old_groups != groups or any(x[0] != x[2] for x in inputs.moves)
    ):
        problem = (
            f"adds {', '.join(inputs.added)}" if inputs.added else f"has those terms in {groups}, not {old_groups}"
        )
        raise ConfigError(
            f"{who} is your own {cls.__name__}, whose inputs unilab can only reorder, and this task {problem}. Keep "
            "the terms as they were, or train a new policy with this one as its teacher: algo=distill algo.teacher=RUN."
        )
    return inputs


def _kind(cfg: AlgoCfg, role: str) -> Settings:
    """What must stay for the weights to mean the same. Of the user's own class, only the weights' shapes can tell."""
    is_own, rnn = bool(custom_network(cfg, role)), getattr(cfg, "rnn", None)
    kind = {f"algo.{role}": "a class of your own" if is_own else None}
    kind |= {"normalize_observations": cfg.normalize_observations, "rnn": rnn}  # type: ignore[dict-item]
    kind["share_weights"] = getattr(cfg, "share_weights", None)
    return kind if is_own else kind | vars(builtin_options(cfg, role)) | {"rnn_size": rnn and vars(cfg)["rnn_size"]}


def _class_name(network: str | type | None) -> str | None:
    return network.__name__ if isinstance(network, type) else network and network.rpartition(":")[2]
