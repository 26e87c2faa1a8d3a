"""Settings dataclasses as the one source of flags, Python keywords, TOML keys and manifest entries.

A stage declares a frozen dataclass whose fields come from `option`. Field types are bool, int, float, str, a Literal
of strings, `tuple[str, ...]`, or one of these `| None`. A command declares a *group*: a frozen dataclass whose fields
are such classes. Keep their modules free of heavy imports, since `--help` reads them.
"""

import dataclasses
import json
import numbers
import os
import tomllib
from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import webencodings

from datakit.errors import UsageError, suggest

T = TypeVar("T")

_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_MOST_NUMBER = 2**63 - 1  # Unless a field has bounds of its own, its number fits the kernels' 64 bits.


def option(
    default: Any, help: str, *, low: float = -_MOST_NUMBER, high: float = _MOST_NUMBER, recorded: bool = True
) -> Any:
    """A settings field. One that is not `recorded` cannot change the output, so a resumed run may change it."""
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high, "recorded": recorded})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_group(settings: Any) -> bool:
    return all(dataclasses.is_dataclass(field.type) for field in dataclasses.fields(settings))


def classes(cls: Any) -> list[type]:
    """The settings classes in a group, or the one class itself."""
    if not _is_group(cls):
        return [cls]
    return [each for field in dataclasses.fields(cls) for each in classes(field.type)]


def fields(groups: Iterable[type]) -> dict[str, dataclasses.Field[Any]]:
    """The options of these classes or groups, by name."""
    return {field.name: field for group in groups for cls in classes(group) for field in dataclasses.fields(cls)}


def base_type(field: dataclasses.Field[Any]) -> Any:
    """The field's type without its `| None`."""
    if get_origin(field.type) in (Union, UnionType):
        return next(kind for kind in get_args(field.type) if kind is not NoneType)
    return field.type


def parse(cls: type[T], keywords: Mapping[str, Any]) -> T:
    """Checked settings from the TOML file named by the keyword `config`, then from the other keywords, which win."""
    return build(cls, resolve([cls], keywords))


def from_recorded(cls: type[T], values: Mapping[str, Any]) -> T:
    """The settings that a manifest records. Those that `cls` does not have are passed over."""
    known = fields([cls])
    return parse(cls, {name: value for name, value in values.items() if name in known})


def resolve(groups: Iterable[type], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The checked values that `parse` builds from. A keyword that is None counts as not given."""
    known = fields(groups)
    given = dict(keywords)
    config = given.pop("config", None)
    values = {}
    if config:
        values = _checked_layer(known, read_toml(config), f"{config}: ")
    return values | _checked_layer(known, given, "")


def build(cls: type[T], values: Mapping[str, Any]) -> T:
    """An instance of a class or a group, from its share of the resolved values."""
    own: tuple[Any, ...] = dataclasses.fields(cls)  # type: ignore[arg-type]
    if _is_group(cls):
        return cls(**{field.name: build(field.type, values) for field in own})
    return cls(**{field.name: values[field.name] for field in own if field.name in values})


def as_keywords(settings: Any) -> dict[str, Any]:
    """Keywords from which `parse` gives these settings again."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        values |= as_keywords(value) if _is_group(settings) else {field.name: value}
    return values


def recorded(settings: Any) -> dict[str, Any]:
    """The settings that shape the output, as JSON values."""
    known = fields([type(settings)])
    values = {name: value for name, value in as_keywords(settings).items() if known[name].metadata["recorded"]}
    for name, value in values.items():
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:  # As a shell passes the name of a file from an old system.
            raise UsageError(f"{flag(name)} holds bytes that are not UTF-8. Type or rename it in UTF-8.") from None
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            text, _ = webencodings.decode(file.read(), "utf-8", "strict")  # A byte order mark overrules UTF-8.
        return tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Name a TOML file that can be read.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f'{path}: not valid TOML ({error}). Write lines like: key = "value"') from None


def _checked_layer(known: dict[str, dataclasses.Field[Any]], layer: Mapping[str, Any], where: str) -> dict[str, Any]:
    values = {}
    for key, value in layer.items():
        name = key.replace("-", "_")
        if name not in known:
            raise UsageError(f'{where}unknown setting "{key}". {suggest(name, known)}')
        if value is not None:
            values[name] = _checked(known[name], value, where + flag(name))
    return values


def _checked(field: dataclasses.Field[Any], value: Any, label: str) -> Any:
    kind = base_type(field)
    if get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_of_type(str, item, label) for item in items)
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise UsageError(f'{label} cannot be "{value}". {suggest(str(value), get_args(kind))}')
        return value

    value = _of_type(kind, value, label)
    if value == "" and field.default:
        raise UsageError(f"{label} cannot be empty. Give a value, or leave it out for {field.default}.")
    if kind in (int, float):
        if not value >= field.metadata["low"]:  # Which also refuses nan.
            raise UsageError(f"{label} must be at least {field.metadata['low']}, not {value}.")
        if value > field.metadata["high"]:
            raise UsageError(f"{label} must be at most {field.metadata['high']}, not {value}.")
    return value


def _of_type(kind: type, value: Any, label: str) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    accepted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise UsageError(f"{label} takes {_NOUNS[kind]}, not {value!r}.")
    return kind(value)
