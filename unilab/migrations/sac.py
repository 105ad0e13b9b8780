"""SAC as checkpoints of versions 1 and 2 have it: rsl_rl's state, or for several agents one for each network."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Weights = dict[str, Tensor]
State = dict[str, Any]

SETTINGS: State = {"blocks": 0, "bins": 1, "actor": None, "critic": None}
MIN_SCALE = 0.01
"""What rsl_rl's normaliser added to a standard deviation."""


class _Member(NamedTuple):
    """One actor with its critics."""

    agents: dict[str, list[int]]
    """Those that use it, with their action columns. A single agent is called ""."""
    widths: dict[str, dict[str, int]]
    """By role, of each flat group that it sees."""

    @property
    def actions(self) -> int:
        return max(map(len, self.agents.values()))


def _members(algo: State, layout: State) -> list[_Member]:
    shapes, agents = layout["shapes"], layout.get("agents")
    if not agents:
        critic = algo.get("critic_groups") or ["critic" if "critic" in shapes else "policy"]
        groups = {"actor": algo.get("actor_groups") or ["policy"], "critic": critic}
        widths = {role: {x: shapes[x][0] for x in own if len(shapes[x]) == 1} for role, own in groups.items()}
        return [_Member({"": list(range(layout["num_actions"]))}, widths)]
    sets = [agents] if algo["share_weights"] else [{name: x} for name, x in agents.items()]
    return [_Member(own, {role: {x: shapes[x][0] for x in own} for role in ("actor", "critic")}) for own in sets]


def actor_weights(saved: Weights, algo: State, layout: State, is_trained: bool = True) -> Weights:
    """Of a single agent, as a student keeps its teacher's."""
    (member,) = _members(algo, layout)
    own = {"limit": saved["distribution.range_scale"], "is_trained": torch.tensor(is_trained)}
    return _body(saved, "network.", member, "actor") | _normalizers([saved], [member], "actor") | own


def shared_state(saved: State, algo: State, layout: State) -> State:
    members, states = _members(algo, layout), saved.get("agents", [saved])
    actor, critic, descent, critic_descent = Weights(), Weights(), Weights(), Weights()
    for index, (member, state) in enumerate(zip(members, states, strict=True)):
        prefix, weights = f"network.members.{index}." if "agents" in saved else "network.", state["actor_state_dict"]
        actor |= _with_ids_folded(_body(weights, prefix, member, "actor"), prefix, weights, member)
        for kind, moments in _moments(weights, state["actor_optimizer_state_dict"]).items():
            descent |= _named("actor", kind, _body(moments, prefix, member, "actor", kind == "step"))
        all_moments = _moments(state["critic_state_dict"], state["critic_optimizer_state_dict"])
        for twin in range(2):
            for copy, key in ((twin, "critic_state_dict"), (twin + 2, "target_critic_state_dict")):
                prefix, weights = f"network.{copy}.{index}.", _of_twin(state[key], twin)
                critic |= _with_ids_folded(_body(weights, prefix, member, "critic"), prefix, weights, member)
            for kind, moments in all_moments.items():
                body = _body(_of_twin(moments, twin), f"network.{twin}.{index}.", member, "critic", kind == "step")
                critic_descent |= _named("critic", kind, body)

    def by_agent(read: Callable[[State], Tensor]) -> Tensor:
        return torch.cat([read(x).reshape(1) for x, own in zip(states, members, strict=True) for _ in own.agents])

    def of_alpha(kind: str) -> Tensor:
        return by_agent(
            lambda x: _moments({"log.weight": x["log_alpha"]}, x["alpha_optimizer_state_dict"])[kind]["log.weight"]
        )

    descent |= {f"temperature.log.{x}": of_alpha(x) for x in ("exp_avg", "exp_avg_sq")} | {
        "temperature.log.step": of_alpha("step")[0]
    }
    actor |= _normalizers([x["actor_state_dict"] for x in states], members, "actor")
    actor["limit"] = states[0]["actor_state_dict"]["distribution.range_scale"]
    actor["is_trained"] = torch.tensor(bool(states[0].get("is_pretrained") or states[0]["num_critic_updates"]))
    critic |= _normalizers([_of_twin(x["critic_state_dict"], 0) for x in states], members, "critic")
    for new, old in {"mean": "_mean", "var": "_var", "scale": "_std", "count": "count"}.items():
        critic[f"returns.{new}"] = by_agent(lambda x, old=old: x["return_normalizer_state_dict"][old])  # type: ignore[misc]
    critic["largest_return"] = by_agent(lambda x: x["max_abs_return"])
    rate = {
        "learning_rate": torch.tensor(algo["learning_rate"]),
        "given": torch.tensor([algo["learning_rate"], 0.0]).double(),
    }
    parts = {"actor": actor, "critic": critic, "optimizer": descent | rate, "critic_descent": critic_descent | rate}
    return {
        f"{name}_state_dict": x
        for name, x in (parts | {"temperature": {"log": by_agent(lambda x: x["log_alpha"])}}).items()
    }


def own_state(saved: State, algo: State, layout: State) -> State:
    """A network that agents shared had each of them as a batch of further envs."""
    members, states = _members(algo, layout), saved.get("agents", [saved])
    places = [
        (agent, columns, state, index, len(member.agents))
        for member, state in zip(members, states, strict=True)
        for index, (agent, columns) in enumerate(member.agents.items())
    ]
    order = torch.tensor([x for _, columns, *_ in places for x in columns]).argsort()

    def by_agent(read: Callable[[State], Tensor], dim: int) -> list[Tensor]:
        return [read(state).chunk(count, dim)[index] for _, _, state, index, count in places]

    def by_action(read: Callable[[State], Tensor], dim: int) -> Tensor:
        return torch.cat([x[..., : len(own[1])] for x, own in zip(by_agent(read, dim), places, strict=True)], -1)[
            ..., order
        ]

    buffers = {
        "returns": torch.stack(by_agent(lambda x: x["_returns"], 0), dim=1),
        "noise": by_action(lambda x: x["_noise"], 0),
        "held_for": by_agent(lambda x: x["_noise_steps_left"], 0)[0],
    }
    replay = Weights()
    if states[0]["replay"]:
        rewards = torch.stack(by_agent(lambda x: x["replay"]["rewards"], 1), dim=2)
        replay["reward"] = rewards if "agents" in saved else rewards[..., 0]
        replay["action"] = by_action(lambda x: x["replay"]["actions"], 1)
        replay["terminated"] = by_agent(lambda x: x["replay"]["terminated"], 1)[0].bool()
        replay["continues"] = 1 - by_agent(lambda x: x["replay"]["dones"], 1)[0].float()
        for old, new in {"observations/": "obs/", "next_observations/": "next_obs/"}.items():
            for agent, _, state, index, count in places:
                for name in (x for x in state["replay"] if x.startswith(old)):
                    group = agent or name.removeprefix(old)
                    replay[new + group] = state["replay"][name].chunk(count, 1)[index][
                        :, :, : layout["shapes"][group][0]
                    ]
    return {"buffers": buffers, "attributes": {}, "replay": replay}


def _of_twin(saved: Weights, twin: int) -> Weights:
    return {name[2:]: x for name, x in saved.items() if name.startswith(f"{twin}.")}


def _named(network: str, kind: str, tensors: Weights) -> Weights:
    return {f"{network}.{name}.{kind}": x for name, x in tensors.items()}


def _moments(weights: Weights, optimizer: State) -> dict[str, Weights]:
    """Adam's state, by kind and then by the weights' names. It numbers them in order."""
    trained = [(name, x) for name, x in weights.items() if name.endswith((".weight", ".bias"))]
    return {
        kind: {
            name: optimizer["state"].get(index, {}).get(kind, torch.zeros(() if kind == "step" else x.shape))
            for index, (name, x) in enumerate(trained)
        }
        for kind in ("exp_avg", "exp_avg_sq", "step")
    }


def _body(saved: Weights, prefix: str, member: _Member, role: str, are_counts: bool = False) -> Weights:
    """An actor gave all means and then all noises, and a critic took the action after its images."""
    images: dict[str, int] = {}
    body = {name: x for name, x in saved.items() if name.startswith("mlp.")}
    last, flat, actions = list(body)[-2:], sum(member.widths[role].values()), member.actions
    for name in last if role == "actor" and not are_counts else ():
        body[name] = body[name].unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
    for name, x in saved.items():
        if found := re.fullmatch(r"cnns\.(.*)(\.\d+\.\w+)", name):
            body[f"cnns.{images.setdefault(found[1], len(images))}{found[2]}"] = x
    if images and role == "critic" and not are_counts:
        first = body["mlp.0.weight"]
        body["mlp.0.weight"] = torch.cat([first[:, :flat], first[:, -actions:], first[:, flat:-actions]], dim=1)
    return {prefix + name: x for name, x in body.items()}


def _with_ids_folded(body: Weights, prefix: str, saved: Weights, member: _Member) -> Weights:
    """A shared network's padding and IDs were normalised. What they added for an agent goes into its ID's weights."""
    widths = list(member.widths["actor"].values())
    if len(member.agents) == 1 or "obs_normalizer._mean" not in saved:
        return body
    mean, scale = saved["obs_normalizer._mean"][0], saved["obs_normalizer._std"][0] + MIN_SCALE
    first, ids = body[f"{prefix}mlp.0.weight"], torch.eye(len(mean))[max(widths) :]
    tails = (ids - mean) / scale * (torch.arange(len(mean)) >= torch.tensor(widths)[:, None])
    folded = torch.cat([first[:, : max(widths)], first[:, : len(mean)] @ tails.T, first[:, len(mean) :]], dim=1)
    return body | {f"{prefix}mlp.0.weight": folded}


def _normalizers(saved: list[Weights], members: list[_Member], role: str) -> Weights:
    """There was one for all of a network's flat groups, which lay side by side, or for agents on top of each other."""
    found, number = Weights(), 0
    for weights, member in zip(saved, members, strict=True):
        start = 0
        for width in member.widths[role].values() if "obs_normalizer._mean" in weights else ():
            own = {x: weights[f"obs_normalizer._{x}"][0, start : start + width] for x in ("mean", "var", "std")}
            own |= {"scale": own.pop("std") + MIN_SCALE, "count": weights["obs_normalizer.count"].repeat(width)}
            found |= {f"normalizers.{number}.{name}": x for name, x in own.items()}
            start, number = start + width * ("" in member.agents), number + 1
    return found
