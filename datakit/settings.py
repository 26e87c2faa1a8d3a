"""Settings dataclasses as the one source of flags, Python keywords, TOML keys and manifest entries.

A stage declares a frozen dataclass whose fields come from `option`. Field types are bool, int, float, str, a Literal
of strings, `tuple[str, ...]`, or one of these `| None`. Keep such modules free of heavy imports: `--help` reads them.
"""

import dataclasses
import math
import numbers
import os
import tomllib
from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from datakit.errors import UsageError, suggest

T = TypeVar("T")


def option(
    default: Any, help: str, *, low: float | None = None, high: float | None = None, recorded: bool = True
) -> Any:
    """A settings field. One that is not `recorded` cannot change the output, so a resumed run may change it."""
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high, "recorded": recorded})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def fields(classes: Iterable[type]) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for cls in classes for field in dataclasses.fields(cls)}


def base_type(field: dataclasses.Field[Any]) -> Any:
    """The field's type without its `| None`."""
    if get_origin(field.type) in (Union, UnionType):
        return next(kind for kind in get_args(field.type) if kind is not NoneType)
    return field.type


def resolve(classes: Iterable[type], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values from the TOML file named by the `config` keyword, then from the other keywords, which win.

    A keyword that is None counts as not given.
    """
    known = fields(classes)
    given = dict(keywords)
    config = given.pop("config", None)
    values = {}
    for where, layer in ((f"{config}: ", read_toml(config) if config else {}), ("", given)):
        for key, value in layer.items():
            name = key.replace("-", "_")
            if name not in known:
                raise UsageError(f'{where}unknown setting "{key}". {suggest(name, known)}')
            if value is not None:
                values[name] = _checked(known[name], value, where + flag(name))
    return values


def build(cls: type[T], values: Mapping[str, Any]) -> T:
    """An instance of `cls` from its share of the resolved values."""
    return cls(**{name: values[name] for name in fields([cls]) if name in values})


def recorded(*instances: Any) -> dict[str, Any]:
    """The settings that shape the output, as JSON values."""
    values = {
        field.name: getattr(instance, field.name)
        for instance in instances
        if instance is not None
        for field in dataclasses.fields(instance)
        if field.metadata["recorded"]
    }
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read()
        return tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Name a TOML file that can be read.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f'{path}: not valid TOML ({error}). Write lines like: key = "value"') from None


_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def _checked(field: dataclasses.Field[Any], value: Any, label: str) -> Any:
    kind = base_type(field)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise UsageError(f'{label} cannot be "{value}". {suggest(str(value), get_args(kind))}')
        return value
    if get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(item, str | os.PathLike) for item in items):
            raise UsageError(f"{label} takes text or a list of texts, not {value!r}.")
        return tuple(os.fspath(item) for item in items)
    accepted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise UsageError(f"{label} takes {_NOUNS[kind]}, not {value!r}.")
    value = kind(value)
    low, high = field.metadata["low"], field.metadata["high"]
    if kind is float and not math.isfinite(value):
        raise UsageError(f"{label} takes a finite number, not {value}.")
    if low is not None and value < low:
        raise UsageError(f"{label} must be at least {low}, not {value}.")
    if high is not None and value > high:
        raise UsageError(f"{label} must be at most {high}, not {value}.")
    return value
