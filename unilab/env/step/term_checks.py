"""Checks the dicts of named terms that a task returns. Shapes and names cost no host read."""

from collections.abc import Iterable

from torch import Tensor

from unilab.env.sim import describe
from unilab.errors import TaskError


def check_terms(terms: object, method: str, num_envs: int, scalar: bool = True, agents: int = 0) -> dict[str, Tensor]:
    """`terms`, once it is known to map names to tensors of shape (num_envs,), or (num_envs, ...) unless `scalar`.

    With a number of `agents`, a term may also have a column for each.
    """
    shapes = [(num_envs,), (num_envs, agents)] if agents else [(num_envs,)]
    if not isinstance(terms, dict):
        raise TaskError(method, f"The task's {method}() must return a dict of named terms, not {describe(terms)}.")
    for name, term in terms.items():
        if not isinstance(term, Tensor) or (term.shape if scalar else term.shape[:1]) not in shapes:
            shape = " or ".join(map(str, shapes)) if scalar else f"({num_envs}, ...)"
            message = f"Term {name!r} of {method}() must be a tensor of shape {shape}, not {describe(term)}."
            raise TaskError(method, message, name, wrong_shape=True)
    return terms


def check_same_names(names: Iterable[str], expected: Iterable[str], method: str) -> None:
    if list(names) != list(expected):
        raise TaskError(
            method,
            f"The task's {method}() returned {list(names)}, but {list(expected)} when the env was built. "
            "Return the same terms in every step, and switch one off with torch.where.",
        )
