"""Command lines, made with typer from the settings classes, so that each flag is declared once.

The commands and the trainers both come through here, so they parse, print their help and fail in the same way.
"""

import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, NoReturn, TypeVar, get_args, get_origin

import typer
from typer.core import TyperCommand, TyperOption

from datakit import settings
from datakit.errors import DatakitError, UsageError, printable

F = TypeVar("F", bound=Callable[..., Any])

Sources = Annotated[list[str] | None, typer.Argument(metavar="[SOURCE]...")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_PLACEHOLDERS = {int: "N", float: "X"}


def new_app(**options: Any) -> typer.Typer:
    """Plain help without boxes, which `-h` prints too."""
    context = {"help_option_names": ["-h", "--help"], "max_content_width": 1000}
    return typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False, context_settings=context, **options)


class Command(TyperCommand):
    """Lists its flags under headings, and ends a failure with one line: status 1, or 2 for wrong usage."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(each.metavar) for each in self.params if not isinstance(each, TyperOption))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if record and isinstance(parameter, TyperOption):
                sections.setdefault(parameter.rich_help_panel or "Options", []).append(record)
        if len(sections) > 1:
            sections["Options"] = sections.pop("Options")  # The general ones come last.
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (DatakitError, OSError) as error:
            print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
            raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None


class TrainerCommand(Command):
    """A trainer has no arguments but flags, so one flag can take several values: `--data code=3 text=1`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        repeatable = {name for parameter in self.params if parameter.multiple for name in parameter.opts}
        words: list[str] = []
        flag = None
        for word in args:
            if re.fullmatch(r"--local[_-]rank=\d+", word):  # The deepspeed launcher adds it, and also sets LOCAL_RANK.
                continue
            if word.startswith("-"):
                flag = word.partition("=")[0]
            elif flag in repeatable and words[-1] != flag:
                words.append(flag)
            words.append(word)
        return super().parse_args(ctx, words)


def with_settings(group: type, first: str = "", without: Collection[str] = ()) -> Callable[[F], F]:
    """Give a function that takes `**flags` a flag for each setting, and --config. A flag that is not typed is None.

    The help starts with the settings under the heading `first`.
    """

    def decorate(function: F) -> F:
        parameters = list(inspect.signature(function).parameters.values())[:-1]
        classes = settings.classes(group)
        for cls in sorted(classes, key=lambda cls: _heading(cls) != first):
            heading = _heading(cls) if len(classes) > 1 else None
            parameters += [_flag(field, heading) for field in dataclasses.fields(cls) if field.name not in without]
        config = typer.Option("--config", metavar="FILE", help="A TOML file of these settings. Flags override it.")
        parameters.append(_parameter("config", str, config))
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return function

    return decorate


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were typed."""
    return {name: value for name, value in flags.items() if value is not None and value != []}


def add_trainer(app: typer.Typer, name: str, cls: type, train: Callable[..., object], help: str | None) -> None:
    """Add a command that calls `train` with the typed flags as keywords. `help` is printed with its line breaks."""

    @with_settings(cls)
    def command(**flags: Any) -> None:
        train(**given(flags))

    first, *others = inspect.cleandoc(help or "").split("\n\n")
    unwrapped = "\n\n".join([first, *(f"\b\n{paragraph}" for paragraph in others)])
    context = app.info.context_settings
    app.command(name, cls=TrainerCommand, help=unwrapped, context_settings=context)(command)


def run_trainer(cls: type, train: Callable[..., object], help: str | None) -> NoReturn:
    """Be a trainer's script: parse `sys.argv`, call `train` with the typed flags as keywords, and exit."""
    app = new_app(add_completion=False)
    add_trainer(app, "train", cls, train, help)
    sys.exit(app())


def _heading(cls: type) -> str:
    """Such as "Token filter" for TokenFilterSettings."""
    return re.sub(r"(?<!^)(?=[A-Z])", " ", cls.__name__.removesuffix("Settings")).capitalize()


def _flag(field: dataclasses.Field[Any], heading: str | None) -> inspect.Parameter:
    kind = settings.base_type(field)
    name = settings.flag(field.name)
    text = field.metadata["help"]
    if kind is bool:
        text += " Default: on." if field.default else ""
        switch = typer.Option(f"{name}/--no-{name.removeprefix('--')}", help=text, rich_help_panel=heading)
        return _parameter(field.name, bool, switch)

    if field.default not in (None, "", ()):
        text += f" Default: {field.default}."
    option = typer.Option(name, help=text, metavar=_PLACEHOLDERS.get(kind, "TEXT"), rich_help_panel=heading)
    if get_origin(kind) is Literal:  # The settings check the choice, and suggest the nearest one.
        choices = list(get_args(kind))
        option.metavar = "|".join(choices)
        option.autocompletion = lambda: choices
        kind = str
    elif get_origin(kind) is tuple:
        kind = list[str]
    return _parameter(field.name, kind, option)


def _parameter(name: str, kind: Any, option: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
