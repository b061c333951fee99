"""Makes each command's flags and help from its Python function, so that an option is declared once.

The signature gives an option's type and default. Its entry in the docstring gives its flag and its meaning:

    Args:
        store (--data STORE): A flag is required if the argument has no default.
        runs (RUN...): Without dashes it is positional, and with dots it takes several values.
        unit (--unit {scan,eye}): Braces hold the choices. A `Literal` needs none.
        overwrite (--overwrite): A switch gives the opposite of the default.
        objective: Only Python has this. In Python, … starts a remark that `--help` leaves out.

A section with another title is a group of flags. An argument without an entry has the one in `shared.py`.
Where a command's file has a function `run_NAME`, the command line calls that instead, to print the result.
Its own named arguments are further flags, or give a flag another default.

The source is read and not imported, because importing JAX or pandas would make `--help` take seconds.
"""

import argparse
import ast
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from octjax import __version__
from octjax.errors import BadOption, InputError

# Functions and classes whose arguments or fields are flags of several commands.
_SCANS, _STORES = "storage/options:ScanOptions", "storage/options:StoreOptions"
_CONFIG, HOSTS = "commands/shared:overridden", "commands/shared:joined"
_TRAINING = (_CONFIG, "commands/shared:profiled", HOSTS)
COMMANDS: dict[str, tuple[str, ...]] = {
    "demo": (),
    "simulate": (),
    "prepare": (_SCANS, _STORES),
    "inspect": (_SCANS, _STORES),
    "pretrain": _TRAINING,
    "train": _TRAINING,
    "federate": _TRAINING,
    "select": (),
    "audit": (),
    "evaluate": (_CONFIG,),
    "embed": (HOSTS,),
    "predict": (_SCANS,),
    "validate": (),
    "explain": (_SCANS,),
    **{f"consortium {action}": () for action in ("init", "serve", "join")},
    "consortium submit": (_CONFIG,),
    **{f"consortium {action}": () for action in ("status", "demo")},
    "export": (),
    "report": (),
}
_SECTION = re.compile(r"^(\S.*):\n((?:    .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    \**(\w+)(?: \((.+?)\))?: (.*(?:\n        .*)*)", re.MULTILINE)
_ANY_KEY = "KEY=VALUE"  # A flag that ends so stands for all flags that begin as it does.


@dataclass(frozen=True)
class Option:
    name: str
    usage: str = ""
    """As in `--data STORE`. It is empty if only Python has the option."""
    help: str = ""
    group: str = "Args"
    annotation: str = ""
    default: Any = None
    required: bool = False
    python: bool = True
    """Whether the Python function takes it too."""


@dataclass(frozen=True)
class Declaration:
    summary: str
    description: str
    returns: str
    options: list[Option]


def declaration(command: str) -> Declaration:
    """Returns what the source says of one of the `COMMANDS`."""
    file, name = f"commands/{command.split()[0]}", command.split()[-1]
    function, for_terminal = _definitions(file)[name], _definitions(file).get(f"run_{name}")
    common = _entries(_module("commands/shared"))
    options = {option.name: option for option in _options(function, common)}
    for option in _options(for_terminal, common | options) if for_terminal else ():
        options[option.name] = replace(option, python=option.name in options)
    for place in COMMANDS[command]:
        shared = _definitions(place.partition(":")[0])[place.partition(":")[2]]
        for option in _options(shared, {}):
            if option.usage:
                options.pop(option.name, None)  # so that it is listed with its group
                options[option.name] = replace(option, python=isinstance(shared, ast.ClassDef))
    text = ast.get_docstring(function) or ""
    summary, _, description = _SECTION.sub("", text).strip().partition("\n\n")
    returns = " ".join(dict(_SECTION.findall(text)).get("Returns", "").split())
    return Declaration(summary, description, returns, list(options.values()))


@functools.cache
def _module(file: str) -> ast.Module:
    return ast.parse((Path(__file__).parents[1] / f"{file}.py").read_bytes())


def _definitions(file: str) -> dict[str, ast.FunctionDef | ast.ClassDef]:
    return {
        node.name: node for node in _module(file).body if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }


def _entries(node: ast.Module | ast.FunctionDef | ast.ClassDef) -> dict[str, Option]:
    return {
        name: Option(name, usage, " ".join(text.split()), title)
        for title, body in _SECTION.findall(ast.get_docstring(node) or "")
        for name, usage, text in _ENTRY.findall(body)
    }


def _options(node: ast.FunctionDef | ast.ClassDef, inherited: dict[str, Option]) -> list[Option]:
    """Returns a function's named arguments or a class's fields, each with its entry in the docstring."""
    found: list[tuple[str, ast.AST, ast.expr | None]]
    if isinstance(node, ast.ClassDef):
        fields = [field for field in node.body if isinstance(field, ast.AnnAssign)]
        found = [(ast.unparse(field.target), field.annotation, field.value) for field in fields]
    else:
        own = node.args
        defaults = [None] * (len(own.args) - len(own.defaults)) + own.defaults + own.kw_defaults
        found = [
            (x.arg, x.annotation or x, y) for x, y in zip(own.args + own.kwonlyargs, defaults, strict=True)
        ]
    entries = inherited | _entries(node)
    return [
        replace(
            entries.get(name, Option(name)),
            annotation=ast.unparse(annotation),
            default=ast.literal_eval(default) if isinstance(default, ast.Constant | ast.Tuple) else None,
            required=default is None,
        )
        for name, annotation, default in found
    ]


def parser(commands: Sequence[str] = tuple(COMMANDS)) -> argparse.ArgumentParser:
    """Returns a parser of these commands. It gives only the flags that are given, and their `command`."""
    # A new flag could make a script's abbreviation ambiguous.
    new: dict[str, Any] = {"allow_abbrev": False, "argument_default": argparse.SUPPRESS}
    about = "Self-supervised pretraining, evaluation and federated learning on retinal scans."
    top = argparse.ArgumentParser("octjax", description=about, **new)
    top.add_argument("--version", action="version", version=f"octjax {__version__}")
    choices = {"": top.add_subparsers(required=True, metavar="COMMAND")}
    for command in commands:
        family, _, name = command.rpartition(" ")
        if family not in choices:
            about = ast.get_docstring(_module(f"commands/{family}")) or ""
            actions = choices[""].add_parser(family, help=about.partition("\n")[0], description=about, **new)
            choices[family] = actions.add_subparsers(required=True, metavar="ACTION")
        declared = declaration(command)
        options = [option for option in declared.options if option.usage]
        own = choices[family].add_parser(
            name,
            help=declared.summary,
            description=f"{declared.summary} {declared.description}".replace("`", ""),
            usage=" ".join(["%(prog)s", *(x.usage for x in options if x.required), "[options]"]),
            **new,
        )
        own.set_defaults(command=command)
        group = functools.cache(own.add_argument_group)
        for option in options:
            _add(own if option.group == "Args" else group(option.group.lower()), option)
    return top


def _add(group: Any, option: Option) -> None:
    flag, _, value = option.usage.partition(" ") if option.usage[0] == "-" else ("", "", option.usage)
    text, settings = option.help.partition(" In Python, ")[0].replace("`", ""), dict[str, Any]()
    if literal := re.search(r"Literal(\[.*?\])", option.annotation):
        settings["choices"] = ast.literal_eval(literal[1])
    elif value.startswith("{"):
        settings["choices"], value = value.strip("{}").split(","), ""
    if flag.endswith(_ANY_KEY):
        settings = {"action": "store_true"}  # only to list it in the help
    elif not (value or settings):
        settings = {"action": "store_const", "const": not option.default}
    else:
        settings |= {"metavar": value or None, "type": _reader(option.annotation, settings.get("choices"))}
        if several := re.fullmatch(r"\[(.*)\.\.\.\]|(.*[^,])\.\.\.", value):
            settings |= {"metavar": several[1] or several[2], "nargs": "*" if several[1] else "+"}
            settings["action"] = "extend"
        elif value in _GATHERED:
            settings["action"] = "append"
        if option.default:
            shown = (
                "x".join(map(str, option.default)) if isinstance(option.default, tuple) else option.default
            )
            text += f" (default: {shown})"
    if flag:
        settings |= {"dest": option.name, "required": option.required}
    group.add_argument(flag or option.name, help=text.replace("%", "%%"), **settings)


def _reader(annotation: str, choices: list[Any] | None) -> Callable[[str], Any]:
    """Returns the function that reads one value. Where an argument can be text, it gets the text."""
    if choices:
        return type(choices[0])
    readers: dict[str, Any] = {"str": str, "tuple": _number_pair, "bool": _truth, "float": float, "int": int}
    return next((read for name, read in readers.items() if name in re.findall(r"\w+", annotation)), str)


def parse(words: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Returns the command that the words name, and its options by their names in Python."""
    top = parser([name for name in COMMANDS if name.split()[0] in words[:1]] or tuple(COMMANDS))
    known, unknown = top.parse_known_args(words)
    given = vars(known)
    command = given.pop("command")
    for option in declaration(command).options:
        value = option.usage.rpartition(" ")[2]
        if option.usage.endswith(_ANY_KEY):
            start = option.usage.removesuffix(_ANY_KEY)
            own = [word for word in unknown if word.startswith(start) and "=" in word]
            given[option.name] = dict(word.removeprefix(start).split("=", 1) for word in own)
            if others := [word for word in unknown if word not in own]:
                raise InputError(
                    f"Unknown argument {others[0]!r}. Config fields are set with {option.usage}. "
                    f"See `octjax {command} --help`.",
                    "unknown-option",
                )
            unknown = []
        elif option.name in given and value in _GATHERED:
            given[option.name] = _GATHERED[value](given[option.name], option.usage.split()[0])
        elif option.name == "config" and option.default:  # It is loaded before the function is called.
            given.setdefault("config", option.default)
    if unknown:
        top.error(f"unrecognized arguments: {' '.join(unknown)}")
    return command, given


def _number_pair(text: str) -> tuple[float, float]:
    """Reads two numbers, such as 208x256, 7x23.4 or 0:4095. Whole numbers are returned as integers."""
    try:
        first, second = (int(part) if part.isdigit() else float(part) for part in re.split("[xX×:]", text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"write two numbers, like 208x256, not {text!r}") from None
    return first, second


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"write True or False, not {text!r}")
    return text.lower() == "true"


def _sources(words: list[str], _: str) -> str | list[str] | dict[str, str]:
    named = [
        text.split("=", 1) for text in words if re.match(r"[^/\\=]+=.", text) and not Path(text).exists()
    ]
    if not named:
        return words if len(words) > 1 else words[0]
    if len(dict(named)) < len(words):
        raise BadOption(
            "Give every source a site name of its own, like north=a.csv south=b.csv, or give none."
        )
    return dict(named)


def _by_role(words: list[str], flag: str) -> dict[str, str]:
    headers: dict[str, str] = {}
    for word in words:
        role, _, header = word.partition("=")
        if not header:
            raise BadOption(f"{flag}: write ROLE=HEADER, like eye=Laterality, not {word!r}.")
        if (first := headers.setdefault(role := role.strip().lower(), header)) != header:
            raise BadOption(f'The role {role} is given to both "{first}" and "{header}". Keep one.')
    return headers


def _by_name(words: list[str], flag: str) -> dict[str, list[str]]:
    sources = defaultdict(list)
    for word in words:
        name, _, source = word.partition("=")
        if not (name and source):
            raise BadOption(f"{flag} {word}: give it a name for the report, as in {flag} mine=PATH.")
        sources[name].append(source)
    return sources


# For values written so, the function that turns all of a flag's words into its argument.
_GATHERED: dict[str, Callable[[list[str], str], Any]] = {
    "SOURCE...": _sources,
    "ROLE=HEADER": _by_role,
    "NAME=ENCODER...": _by_name,
    "NAME=RUN...": _by_name,
}
