"""From the "algo" section of the settings to a learner and its extensions, and back. Neither is set up here."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeGuard

from pydantic import AfterValidator, Field

from unilab.config.class_sources import Source, find_class
from unilab.config.configurable import (
    Configurable,
    as_dataclass,
    changed_settings,
    create,
    plain_settings,
    setting_names,
)
from unilab.config.env import Count
from unilab.config.presets import Presets
from unilab.config.validation import Settings, merged
from unilab.errors import ConfigError, suggest


def _distinct(groups: list[str]) -> list[str]:
    if len(set(groups)) < len(groups):
        raise ValueError("name each group once")
    return groups


Groups = Annotated[list[str], Field(min_length=1), AfterValidator(_distinct)]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
Scale = Annotated[float, Field(ge=1e-12, le=1e6)]
Rate = Annotated[float, Field(gt=0, le=10)]
Repeats = Annotated[Count, Field(le=10_000)]
Size = Annotated[Count, Field(le=2**40)]

NETWORKS = ("actor", "critic")
"""The settings that name a network of the user's, in a learner that also has `actor_options` or `critic_options`."""


@dataclasses.dataclass(init=False, kw_only=True)
class ExtensionSettings(Configurable):
    """The base of `unilab.Extension`."""

    @classmethod
    def _section(cls) -> str:
        return f"algo.{cls.__name__}."


@dataclasses.dataclass(init=False, kw_only=True)
class LearnerSettings(Configurable):
    """The base of `unilab.Learner`."""

    steps_per_env: Size = 24
    """In one rollout."""
    actor_groups: Groups | None = None
    """The observation groups that the policy sees: by default "policy" and any images."""
    extensions: list[Any] = dataclasses.field(default_factory=list)
    """Each a `unilab.Extension`: a name such as `file.py:Class`, a class or an object."""

    counted_in_samples: ClassVar[tuple[str, ...]] = ()
    """The settings that grow with the number of envs on a GPU, such as a replay buffer's size."""

    if TYPE_CHECKING:
        name: str = dataclasses.field(init=False)
        """What `algo=` calls it."""
        sources: dict[str, Source] = dataclasses.field(init=False)
        """Of the user's classes, by role: "learner", "extension_CLASS", "actor", "critic" and the teacher's."""

    def check_settings(self, num_envs: int) -> None:
        """Raise `unilab.ConfigError` for settings that do not go together, before anything is built."""

    @classmethod
    def _section(cls) -> str:
        return "algo."


def shipped_learners() -> dict[str, str]:
    """Each one's `module:Class`, by its name."""
    presets = Presets()
    return {name: presets.layers("algo", name)[-1]["learner_class"] for name in presets.names("algo")}


def is_a_preset_name(algo: object) -> TypeGuard[str]:
    """Rather than a class, an object, or the name of either."""
    return isinstance(algo, str) and ":" not in algo and not algo.endswith(".py")


def shipped_lineage(cls: type) -> list[str]:
    """The names of the shipped learners that it is or builds on, the most general first."""
    names = {path: name for name, path in shipped_learners().items()}
    return [names[path] for base in reversed(cls.__mro__) if (path := f"{base.__module__}:{base.__name__}") in names]


def find_learner(given: object, code: bytes | None = None) -> Source:
    if is_a_preset_name(given):
        if given not in (shipped := shipped_learners()):
            raise ConfigError(f"Unknown algo.name {given!r}. {suggest(given, shipped)} Your own is algo=file.py:Class.")
        return find_learner(shipped[given])._replace(name=given)
    source = find_class(given, LearnerSettings, "learner", "algo", code)
    names = {path: name for name, path in shipped_learners().items()}
    as_dataclass(source.cls)
    return source._replace(name=names.get(f"{source.cls.__module__}:{source.cls.__name__}", source.name))


def find_extension(given: object, code: bytes | None = None) -> Source:
    source = find_class(given, ExtensionSettings, "extension", "algo.extensions", code)
    as_dataclass(source.cls)
    return source


def with_objects_settings(section: Settings) -> Settings:
    """Where a learner or an extension is given as an object, what it was constructed with counts as given too."""
    extensions = section.get("extensions")
    objects = [x for x in extensions if isinstance(x, ExtensionSettings)] if isinstance(extensions, list) else []
    own = {type(x).__name__: changed_settings(x) for x in objects}
    if isinstance(learner := section.get("name"), LearnerSettings):
        own = with_objects_settings(changed_settings(learner)) | own
    return merged(own, section)


def create_learner(settings: Mapping[str, Any]) -> LearnerSettings:
    """An extension's settings are under the name of its class."""
    options = dict(settings)
    source, given = find_learner(options.pop("name", "")), options.pop("extensions", None)
    given = create(source.template, {}).extensions if given is None else given
    if not isinstance(given, list | tuple):
        raise ConfigError(f"algo.extensions={given!r} is no list. Write 'algo.extensions=[file.py:Class]'.")
    sources = {} if source.name in shipped_learners() else {"learner": source}
    extensions = []
    for own in map(find_extension, given):
        name = own.cls.__name__
        if f"extension_{name}" in sources:
            raise ConfigError(f"algo.extensions has two of {name}. Drop one, or give it a subclass of its own.")
        if not isinstance(section := options.pop(name, {}), Mapping):
            raise ConfigError(f"algo.{name}={section!r} names no setting. Write algo.{name}.KEY=VALUE.")
        sources[f"extension_{name}"] = own
        extensions.append(create(own.template, section))
    for role in (options.keys() & NETWORKS) - set(setting_names(source.cls)):
        raise ConfigError(f"algo={source.name} takes no {role} of your own. Drop algo.{role}, or use algo=ppo.")
    learner: LearnerSettings = create(source.template, options)
    learner.name, learner.sources, learner.extensions = source.name or source.cls.__name__, sources, extensions
    return learner


def plain_learner(learner: LearnerSettings) -> Settings:
    """As a run stores it, with names in place of classes."""
    names = {role: source.name for role, source in learner.sources.items()}
    extensions = {type(x).__name__: plain_settings(x) for x in learner.extensions}
    named = {"extensions": [names[f"extension_{x}"] for x in extensions]} | {
        x: names[x] for x in NETWORKS if x in names
    }
    return {"name": names.get("learner", learner.name)} | plain_settings(learner, named) | extensions
