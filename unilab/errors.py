"""The errors that unilab raises on purpose. Each names the cause, the value and a way out."""

import difflib
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path


class UnilabError(Exception):
    """Base class. The command line prints these without a traceback."""


class ConfigError(UnilabError, ValueError):
    """A setting, task, model or run that cannot be used as given."""


class TaskError(ConfigError):
    """A mistake in what one of a task's methods did or returned. `unilab check` finds its line from the attributes."""

    def __init__(self, method: str | None, message: str, term: str | None = None, wrong_shape: bool = False) -> None:
        super().__init__(method, message, term, wrong_shape)
        self.method, self.message, self.term, self.wrong_shape = method, message, term, wrong_shape

    def __str__(self) -> str:
        return self.message


class PhysicsWarning(RuntimeWarning):
    """An episode diverged or lost contacts, and the env continues."""


class CapacityError(UnilabError, RuntimeError):
    """The engine ran out of room for contacts or constraints too often for the physics to be trusted."""


class DivergenceError(UnilabError, RuntimeError):
    """The physics blew up: once with `on_divergence="raise"`, or else in too many episodes.

    Attributes:
        dump: The flight recorder's file, for `unilab replay`, if one was written.
    """

    dump: Path | None = None

    def __str__(self) -> str:
        return super().__str__() + name_dump(self.dump)


class TrainingError(UnilabError, RuntimeError):
    """The learner's own numbers went bad, or its run could not be saved."""


class NonFiniteError(UnilabError, FloatingPointError):
    """A NaN or infinity that did not come from the physics. Describes the first fault, however late it is read.

    Attributes:
        step: Steps since the env was built, from 1; 0 for the observations that it starts with.
        source: "action", "ctrl", "reward" or "observation".
        term: The name of the reward or observation term, if it was one.
        env_ids: The envs in which it happened at that step.
        agent: The agent whose action, reward or observation it was, if it was one agent's.
        dump: The flight recorder's file, for `unilab replay`, if one was written.
    """

    dump: Path | None = None

    def __init__(
        self, step: int, source: str, term: str | None, env_ids: Sequence[int], agent: str | None = None
    ) -> None:
        super().__init__(step, source, term, env_ids)
        self.step, self.source, self.term, self.env_ids, self.agent = step, source, term, list(env_ids), agent

    def __str__(self) -> str:
        what = f"{self.source} term {self.term!r}" if self.term else self.source
        what += f" of agent {self.agent!r}" if self.agent else ""
        culprit = {
            "action": "the policy's output",
            "ctrl": "the action, and the task's act() and control()",
            "reward": "that term in the task's rewards()",
            "observation": "that term in the task's observe()",
        }[self.source]
        where = f"at step {self.step} in {name_envs(self.env_ids)}"
        return f"Non-finite {what} {where}. Check {culprit}.{name_dump(self.dump)}"


def name_dump(path: Path | None) -> str:
    return f" To see how it began: unilab replay {shlex.quote(str(path))}" if path else ""


def name_envs(ids: Sequence[int]) -> str:
    """'env 3', or 'envs 1, 4, ... (20 in all)'."""
    shown = ", ".join(map(str, ids[:8])) + (f", ... ({len(ids)} in all)" if len(ids) > 8 else "")
    return f"env {shown}" if len(ids) == 1 else f"envs {shown}"


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the closest of `known`, or else lists them."""
    known = sorted(filter(None, known))
    if close := difflib.get_close_matches(str(name), known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known)}." if known else "There are none."


def one_line(error: object) -> str:
    """A library's message, for use inside one of ours."""
    return " ".join(str(error).split())


def missing_extra(what: str, extra: str, package: str) -> str:
    return f"{what} needs an extra. Run `pip install {package}` or, in a clone, `uv sync --extra {extra}`."
