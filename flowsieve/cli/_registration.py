"""Building the Typer application from the modules of this package."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

import typer

from flowsieve.cli._config import ConfigFile

Command = Callable[..., None]

_HELP_ORDER = (
    *("analyze", "demo", "train", "threshold", "evaluate", "score", "inspect"),
    *("replay", "detect", "route", "calibrate", "incidents", "lookup", "triage", "feedback", "console"),
)
"""The help lists these commands first, in the order of their use, and then the rest alphabetically."""
_KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY
_configurable_commands: set[Command] = set()


def accept_settings(command: Command) -> Command:
    """Mark `command` as taking each option from a --config file and from a FLOWSIEVE_* variable too."""
    _configurable_commands.add(command)
    return command


def build_app(package: ModuleType, help_text: str | None) -> typer.Typer:
    """Return an application with a command for each public module of `package`, and a group for each sub-package."""
    app = typer.Typer(
        help=help_text,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)  # without a callback, Typer collapses a group of one command
    modules = [module for module in pkgutil.iter_modules(package.__path__) if not module.name.startswith("_")]
    for module_info in sorted(modules, key=_get_help_rank):
        module = import_module(f"{package.__name__}.{module_info.name}")
        name = module_info.name.replace("_", "-")
        if module_info.ispkg:
            app.add_typer(build_app(module, module.__doc__), name=name)
        else:
            is_configurable = module.run_command in _configurable_commands
            context_settings = {"auto_envvar_prefix": "FLOWSIEVE"} if is_configurable else {}
            app.command(name, context_settings=context_settings)(_expand_options(module.run_command, is_configurable))
    return app


def _get_help_rank(module: pkgutil.ModuleInfo) -> int:
    return _HELP_ORDER.index(module.name) if module.name in _HELP_ORDER else len(_HELP_ORDER)


def _expand_options(command: Command, add_config: bool) -> Command:
    """Return `command` with a flat signature, which Typer requires.

    A parameter whose type is a dataclass is an option group: each of its fields becomes an option, listed after the
    command's own. If `add_config` is set, --config is added last.
    """
    own_parameters = inspect.signature(command).parameters.values()
    groups = {
        parameter.name: parameter.annotation
        for parameter in own_parameters
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)
    }
    parameters = [parameter for parameter in own_parameters if parameter.name not in groups]
    for group_type in groups.values():
        parameters += inspect.signature(group_type).parameters.values()
    if add_config:
        parameters.append(inspect.Parameter("config", _KEYWORD_ONLY, default=None, annotation=ConfigFile))

    @wraps(command)
    def call_with_groups(**arguments: Any) -> None:
        arguments.pop("config", None)  # its callback has already set the defaults
        for name, group_type in groups.items():
            fields = {field.name: arguments.pop(field.name) for field in dataclasses.fields(group_type)}
            arguments[name] = group_type(**fields)
        command(**arguments)

    signature = inspect.Signature([parameter.replace(kind=_KEYWORD_ONLY) for parameter in parameters])
    call_with_groups.__signature__ = signature  # type: ignore[attr-defined]
    call_with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_with_groups
