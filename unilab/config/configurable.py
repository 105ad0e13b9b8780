"""Settings as class attributes: how a class declares them, and how a subclass or a constructor changes them."""

import contextlib
import copy
import dataclasses
import difflib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, dataclass_transform

from unilab.common.python_state import copy_containers, python_state
from unilab.config.user_files import note_source
from unilab.config.validation import (
    ReplacingDict,
    Settings,
    converted,
    merged,
    plain,
    reject_unknown,
    type_hint,
    validated,
)
from unilab.errors import ConfigError

BEFORE_POST_INIT = "_before_post_init"  # an attribute of the object, so that a copy has it too


@dataclass_transform(kw_only_default=True, field_specifiers=(dataclasses.field,))
@dataclasses.dataclass(init=False, kw_only=True)
class Configurable:
    """The base of tasks, learners and extensions."""

    @classmethod
    def _section(cls) -> str:
        """What the command line puts before a setting's name."""
        raise NotImplementedError

    @classmethod
    def _check(cls, values: Settings) -> None:
        """For what must hold whatever a subclass's hints allow."""

    def __init_subclass__(cls) -> None:
        note_source(cls)
        for base in cls.__bases__:
            if issubclass(base, Configurable):
                as_dataclass(base)
        annotations = dict(inspect.get_annotations(cls))
        for name, value in list(vars(cls).items()):
            # A bare `decimation = 4` is not a field, so the inherited default would silently win.
            if name in setting_names(cls) and name not in annotations:
                annotations[name] = type_hint(cls, name)
            if name in annotations and type(value).__hash__ is None and "ClassVar" not in str(annotations[name]):
                setattr(cls, name, dataclasses.field(default_factory=functools.partial(copy.deepcopy, value)))
        cls.__annotations__ = annotations

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        item = super().__new__(as_dataclass(cls))
        vars(item).update(_over_defaults(cls, {}))  # so that a subclass's own __init__ need not call ours
        return item

    def __init__(self, **settings: Any) -> None:
        vars(self).update(_over_defaults(type(self), settings))


T = TypeVar("T", bound=Configurable)


def as_dataclass(cls: type[T]) -> type[T]:
    """Decorate a class that its author left bare, and make its constructor check. This waits for its first use."""
    if "__dataclass_fields__" not in vars(cls):
        dataclasses.dataclass(kw_only=True)(cls)
    if (init := vars(cls).get("__init__")) and init.__code__.co_filename == "<string>":  # the decorator's own
        cls.__init__ = _checking(init)  # type: ignore[method-assign]
    return cls


def _checking(init: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(init)

    @functools.wraps(init)
    def checked(item: Configurable, *args: object, **kwargs: object) -> None:
        names = setting_names(type(item))  # with a subclass's, whose own __init__ may pass them on
        reject_unknown(kwargs, [*list(signature.parameters)[1:], *names], item._section())
        positional = list(signature.bind_partial(item, *args).arguments.items())[1:]
        given = dict(positional) | kwargs
        given |= _over_defaults(type(item), {name: given[name] for name in names if name in given})
        vars(item).update({name: value for name, value in given.items() if name not in signature.parameters})
        with _noting_post_init(item, {name: given[name] for name in names if name in given}):
            init(item, **{name: value for name, value in given.items() if name in signature.parameters})

    return checked


@contextlib.contextmanager
def _noting_post_init(item: Configurable, given: Settings) -> Iterator[None]:
    """A run stores a setting as it was before `__post_init__` changed it, since loading runs that again."""
    before = copy_containers(given)
    yield
    after = {name: python_state(getattr(item, name)) for name in before}
    if changes := {name: (x, after[name]) for name, x in before.items() if python_state(x) != after[name]}:
        vars(item)[BEFORE_POST_INIT] = changes


def _as_given(item: Configurable) -> Settings:
    values = {name: getattr(item, name) for name in setting_names(type(item)) if hasattr(item, name)}
    changes = vars(item).get(BEFORE_POST_INIT, {})
    return values | {name: x for name, (x, after) in changes.items() if python_state(values[name]) == after}


def setting_names(cls: type[Configurable]) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if field.init]


def class_defaults(lineage: Sequence[type]) -> Settings:
    """The defaults of a class, given its `__mro__`. Each subclass's are merged over those of its bases."""
    defaults: Settings = {}
    for base in reversed(lineage):
        for field in dataclasses.fields(base) if "__dataclass_fields__" in vars(base) else ():
            value = field.default_factory() if callable(field.default_factory) else field.default
            if field.init and field.name in inspect.get_annotations(base) and value is not dataclasses.MISSING:
                defaults = merged(defaults, {field.name: value})
    return defaults


def _over_defaults(cls: type[Configurable], given: Mapping[str, Any]) -> Settings:
    """All settings that have a value. A default is checked if it replaces a base's, and else taken as it is."""
    defaults, declared = class_defaults(cls.__mro__), [x for base in cls.__mro__ for x in inspect.get_annotations(base)]
    values = merged(defaults, given)
    usual = {name: python_state(x) for name, x in defaults.items() if not isinstance(x, dict)}  # its order counts too
    changed = [name for name in given if python_state(values[name]) != usual.get(name)]
    replaced = [name for name, value in defaults.items() if declared.count(name) > 1 and value is not None]
    values = defaults | converted(cls, {name: values[name] for name in (*changed, *replaced)}, cls._section())
    cls._check(values)
    return values


def create(template: type[T] | T, options: Mapping[str, Any], exactly: bool = False) -> T:
    """A new object, from a class or from an object, which stays as it is. With `exactly`, a dict is not merged."""
    options = {name: ReplacingDict(x) if exactly and isinstance(x, dict) else x for name, x in options.items()}
    if not isinstance(template, type):
        item, old = copy_of(template), _as_given(template)
        new = merged(old, options)
        changed = [x for x in options if x not in old or python_state(new[x]) != python_state(old[x])]
        values = converted(type(item), {name: new[name] for name in changed}, item._section())
        vars(item).update(values)
        if values and hasattr(item, "__post_init__"):
            vars(item).update(given := copy_containers(old) | values)
            with _noting_post_init(item, given):
                item.__post_init__()
        return item
    accepted = inspect.signature(as_dataclass(template).__init__).parameters
    values = {name: x for name, x in _over_defaults(template, options).items() if name in options}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    passed = {
        name: ReplacingDict(x) if type(x) is dict else x for name, x in values.items() if takes_any or name in accepted
    }
    try:
        item = template(**passed)
    except TypeError as error:
        validated(template, {}, template._section(), given_elsewhere=options)
        raise ConfigError(f"Cannot make a {template.__name__} from its settings: {error}.") from error
    vars(item).update({name: value for name, value in values.items() if name not in passed})
    return item


def copy_of(item: T) -> T:
    """It shares no list or dict with `item`."""
    twin = copy.copy(item)
    vars(twin).update(copy_containers(vars(item)))
    return twin


def plain_settings(item: Configurable, instead: Settings | None = None) -> Settings:
    return {name: plain(value, item._section() + name) for name, value in (_as_given(item) | (instead or {})).items()}


def changed_settings(item: Configurable) -> Settings:
    """Where an object differs from its class."""
    usual = {name: python_state(x) for name, x in class_defaults(type(item).__mro__).items()}
    return {name: x for name, x in _as_given(item).items() if python_state(x) != usual.get(name)}


def warn_of_misspelt_methods(cls: type, base: type[Configurable], settings_too: bool = False) -> None:
    """For `__init_subclass__`."""
    own = [name for name, x in vars(cls).items() if settings_too or callable(x) or isinstance(x, property)]
    known = [key for key in (*vars(base), *base.__dataclass_fields__) if not key.startswith("_")]
    for name in (x for x in own if not x.startswith("_") and not hasattr(base, x)):
        close = [f"{name}es"] if f"{name}es" in known else difflib.get_close_matches(name, known, n=1, cutoff=0.9)
        if close and close[0] not in vars(cls):
            message = f"{cls.__name__} defines {name!r}, which unilab does not use. Did you mean {close[0]!r}?"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
