"""Moves trained weights into a network whose observation terms were added to or reordered, so that it acts the same."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from unilab.common.tensor_dicts import with_prefixes, without_prefix
from unilab.env.layout import Layout
from unilab.errors import ConfigError
from unilab.learning.networks.builtin import FeedForward, Recurrent
from unilab.learning.networks.models import Network
from unilab.learning.networks.normalizer import Normalizer

Weights = Mapping[str, Tensor]


def group_with(term: str, was_in: str, old: Layout, new: Layout, among: Sequence[str]) -> str | None:
    """Where a term is now: in the group of the same name, or else in "policy", or else in another of its kind."""
    candidates = [x for x in among if term in new.observations[x] and len(new.shapes[x]) == len(old.shapes[was_in])]
    return min(candidates, key=lambda group: (group != was_in, group != "policy"), default=None)


def term_shape(layout: Layout, group: str, term: str) -> tuple[int, ...]:
    place = layout.observations[group][term]
    return place.stop - place.start, *layout.shapes[group][1:]


def term_columns(layout: Layout, group: str, term: str, age: int = 0) -> Tensor:
    """In the frame of `age` steps ago."""
    place, frames = layout.observations[group][term], layout.history[group]
    return torch.arange(place.start, place.stop) + (frames - 1 - age) * (layout.shapes[group][0] // frames)


class Inputs:
    """Finds each input of a trained network among those of a new one, by its term's name. `who` is for errors.

    Attributes:
        moves: For each old term: its group and columns, and its new ones.
        matched: The old terms' names.
        added: The new terms, and the new frames of old ones, in words.
        images: By each image group now, the group that it was, if any.
    """

    def __init__(self, who: str, old: Layout, old_groups: list[str], new: Layout, groups: list[str]) -> None:
        self._who, self._old, self._new, self.old_groups, self.groups = who, old, new, old_groups, groups
        self.old_images = [group for group in old_groups if len(old.shapes[group]) > 1]
        self.images: dict[str, str | None] = {group: None for group in groups if len(new.shapes[group]) > 1}
        self.flat_width = sum(new.shapes[group][0] for group in groups if group not in self.images)
        self.moves: list[tuple[str, Tensor, str, Tensor]] = []
        terms = [(group, term) for group in old_groups for term in old.observations[group]]
        self.matched = list(dict.fromkeys(term for _, term in terms))
        free = {(group, term): None for group in groups for term in new.observations[group]}
        for was_in, term in sorted(terms, key=lambda place: place not in free):  # those that stay come first
            among = [x for x in groups if (x, term) in free and (was_in not in self.old_images or x == was_in)]
            group = self._checked(term, was_in, group_with(term, was_in, old, new, among))
            del free[group, term]
            ages = range(old.history[was_in])
            before, now = (
                torch.cat([term_columns(*x, term, age) for age in ages]) for x in ((old, was_in), (new, group))
            )
            self.moves.append((was_in, before, group, now))
            self.images |= {group: was_in} if group in self.images else {}
        longer = {x: None for was_in, _, x, _ in self.moves if new.history[x] > old.history[was_in]}
        self.added = [*dict.fromkeys(term for _, term in free), *(f"older frames of {group!r}" for group in longer)]

    def _checked(self, term: str, was_in: str, group: str | None) -> str:
        old, new = self._old, self._new
        if group is None:
            elsewhere = [x for x in new.shapes if term in new.observations[x] and x not in self.groups]
            way_out = f" It is in {elsewhere[0]!r}, which that network does not see." if elsewhere else ""
            self.refuse(f"observes {term!r}, which is not in this task's {', '.join(map(repr, self.groups))}.{way_out}")
        if (before := term_shape(old, was_in, term)) != (now := term_shape(new, group, term)):
            self.refuse(
                f"observes {term!r} with shape {before}, and in this task that term has {now}.",
                "Keep its size, or give the new term another name.",
            )
        if old.history[was_in] > new.history[group]:
            frames = old.history[was_in]
            self.refuse(
                f"observes {frames} frames of {term!r}, and env.obs_history gives it fewer.",
                f"Give the group {group!r} that many, as in env.obs_history={{{group}:{frames}}}.",
            )
        return group

    def refuse(self, problem: str, way_out: str | None = None) -> NoReturn:
        way_out = way_out or (
            "Fine-tuning cannot take an input away: put it back, or train a student that does without it, with "
            "algo=distill algo.teacher=RUN."
        )
        raise ConfigError(f"{self._who} {problem} {way_out}")

    def flat_columns(self) -> Tensor:
        """With the flat groups side by side, the new place of each old column."""
        old_starts, starts = _starts(self._old, self.old_groups), _starts(self._new, self.groups)
        pairs = [(a + old_starts[x], b + starts[y]) for x, a, y, b in self.moves if x in old_starts]
        return _in_old_order(pairs)

    def channels(self, group: str) -> Tensor:
        """The same within one group, all of whose terms stayed in it."""
        return _in_old_order([(before, now) for was_in, before, _, now in self.moves if was_in == group])


def _starts(layout: Layout, groups: list[str]) -> dict[str, int]:
    widths = {group: layout.shapes[group][0] for group in groups if len(layout.shapes[group]) == 1}
    return dict(zip(widths, itertools.accumulate(widths.values(), initial=0), strict=False))


def _in_old_order(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    before, now = (torch.cat([torch.arange(0), *(pair[side] for pair in pairs)]) for side in range(2))
    return now[before.argsort()]


def _spread(weight: Tensor, columns: Tensor, like: Tensor) -> Tensor:
    """A layer's weight with each input moved to its new column, and zeros for the new ones."""
    return weight.new_zeros(len(weight), like.shape[1], *weight.shape[2:]).index_copy_(1, columns, weight)


@torch.no_grad()
def transfer(model: Network, weights: Weights, inputs: Inputs) -> None:
    """In place, since graphs may hold the model's addresses. Raises `RuntimeError` if the layers differ."""
    state = {key: x.cpu().clone() for key, x in model.state_dict().items()}
    of_inputs = ("normalizers.", "orders.", "log_std")
    trained = {key: x for key, x in weights.items() if not key.startswith(of_inputs)}
    if model.is_builtin:
        for name, body in (x for x in model.named_modules() if isinstance(x[1], FeedForward)):
            moved = _with_moved_inputs(body, without_prefix(f"{name}.", weights), body.state_dict(), inputs)
            trained = {key: x for key, x in trained.items() if not key.startswith(f"{name}.")} | with_prefixes(
                **{name: moved}
            )
    else:
        for index, group in enumerate(model.groups):
            trained[f"orders.{index}.columns"] = inputs.channels(group)[weights[f"orders.{index}.columns"]]
    old_flat = [group for group in inputs.old_groups if group not in inputs.old_images]
    for was_in, before, group, now in inputs.moves:
        for name, _ in Normalizer(0).named_buffers() if group in model.normalized else ():
            old = weights[f"normalizers.{old_flat.index(was_in)}.{name}"]
            state[f"normalizers.{model.normalized.index(group)}.{name}"][now] = old[before]
    model.load_state_dict({key: x for key, x in state.items() if key.startswith(of_inputs)} | trained)


def _with_moved_inputs(network: FeedForward, trained: Weights, fresh: Weights, inputs: Inputs) -> dict[str, Tensor]:
    fresh = {key: x.cpu().clone() for key, x in fresh.items()}
    moved = {key: x for key, x in trained.items() if not key.startswith("cnns.")}
    for index, (group, was) in enumerate(inputs.images.items()):
        cnn = f"cnns.{index}."
        source, prefix = (trained, f"cnns.{inputs.old_images.index(was)}.") if was else (fresh, cnn)
        moved |= {cnn + key.removeprefix(prefix): x for key, x in source.items() if key.startswith(prefix)}
        if was:
            moved[f"{cnn}0.weight"] = _spread(moved[f"{cnn}0.weight"], inputs.channels(group), fresh[f"{cnn}0.weight"])
    first = "rnn.weight_ih" if isinstance(network, Recurrent) else "mlp.0.weight"
    widths = list(network.image_features.values())
    blocks = torch.arange(fresh[first].shape[1])[fresh[first].shape[1] - sum(widths) :].split(widths)
    features = dict(zip(network.image_features, blocks, strict=True))
    others = torch.arange(inputs.flat_width, fresh[first].shape[1] - sum(widths))  # such as a critic's action
    columns = torch.cat([inputs.flat_columns(), others, *(features[group] for group in inputs.old_images)])
    return moved | {first: _spread(trained[first], columns, fresh[first])}
