"""Writes docs/reference/generated/ from the docstrings, the flags and the specs. `make docs` runs it.

A name, flag or key without a description stops it.
"""

import ast
import functools
import inspect
import pkgutil
import re
import textwrap
from collections import defaultdict
from dataclasses import is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import get_args, get_origin

import octjax
import octjax.configs
from octjax.augment import Views
from octjax.commands.flags import COMMANDS, declaration
from octjax.common.wording import listed
from octjax.data.pairs import named_rule
from octjax.inference.encoder import Encoder
from octjax.runtime.variants import VARIANTS
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.training.config.parsing import Keys, keys_of
from octjax.training.config.reading import SPECS, read_spec
from octjax.training.objectives.base import Batch, Weights

FOLDER = Path(__file__).parent / "reference" / "generated"
# The members that are offered to users. Others are public only because octjax's own modules use them.
MEMBERS = {
    Store: "scans images masks layers path record cohort fingerprint simulated history spacing_um",
    Run: "path record metrics step results",
    Encoder: "embed feature_count advance gap_range_days",
    octjax.PairRule: "positive negative within columns check masks",
    octjax.Objective: "loss heads frozen init after_update score shares view_rows arrays sampler augment",
    Batch: "views join masks gap_days key progress rule columns arrays",
    Weights: "params frozen batch_stats",
}
undescribed = []


def described(name, text):
    """Returns the text on one line, and notes the name if it has none."""
    if not text:
        undescribed.append(name)
    return " ".join((text or "").split())


def item(name, text):
    return f"- `{name}`: {described(name, text)}\n"


def markdown(name, thing):
    """Returns a docstring, with its `Args` and `Returns` as Markdown."""
    text = inspect.getdoc(thing) or described(name, None)
    text = re.sub(r"^Returns:\n +", "**Returns:** ", text, flags=re.MULTILINE)
    text, _, arguments = text.partition("Args:\n")
    return text + re.sub(r"^    (\w+): ", r"- `\1`: ", arguments, flags=re.MULTILINE) + "\n"


def heading(name, function):
    signature = textwrap.fill(call(f"octjax.{name}", function), 80, subsequent_indent="    ")
    return f"### octjax.{name}\n\n```text\n{signature}\n```\n"


def call(name, function):
    """Returns a function's name with its arguments and their defaults."""
    own = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature([x for x in own if x.name != 'self'])}"


@functools.cache
def field_texts(owner):
    """Returns the string under each field of a class and its bases, or a function's `Args`."""
    if inspect.isfunction(owner):
        return dict(re.findall(r"^    (\w+): (.*(?:\n        .*)*)", inspect.getdoc(owner), re.MULTILINE))
    texts = {}
    for base in reversed([base for base in owner.__mro__ if base.__module__.startswith("octjax")]):
        for field, after in pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                texts[field.target.id] = after.value.value
    return texts


def flag(option):
    """Returns a flag's item, with its choices and its default."""
    usage, text, default = option.usage, option.help.partition(" In Python, ")[0], option.default
    if " " not in usage and (choices := re.search(r"Literal(\[.*?\])", option.annotation)):
        usage += f" {{{','.join(map(str, ast.literal_eval(choices[1])))}}}"
    if text and default and " " in usage:
        text += f" The default is `{'x'.join(map(str, default)) if type(default) is tuple else default}`."
    return item(usage or option.name, text)


def link(command):
    return f"[`octjax {command}`](commands.md#{command.replace(' ', '-')})"


def commands():
    yield "# Commands\n"
    yield "`octjax COMMAND --help` prints the same. The commands have twins in [Python](python.md).\n"
    first_use = {}
    for command in COMMANDS:
        declared, groups, shared = declaration(command), defaultdict(str), defaultdict(list)
        flags = [x for x in declared.options if x.usage or not x.python]
        yield f"## {command}\n\n{described(command, declared.summary)}\n"
        yield declared.description and f"{declared.description}\n"
        yield f"    {' '.join(['octjax', command, *(x.usage for x in flags if x.required)])}\n"
        for option in flags:
            groups[option.group] += flag(option)
        yield groups.pop("Args", "")
        for title, items in groups.items():
            if (first := first_use.setdefault(items, command)) == command:
                yield f"**{title}**\n\n{items}"
            else:
                shared[first].append(f"“{title}”")
        for first, titles in shared.items():
            yield f"It also takes the flags of {link(first)} under {listed(titles)}.\n"


def python():
    yield "# Python\n"
    yield "Later versions keep the names on this page. The modules inside `octjax` may change.\n"
    offered = {name: getattr(octjax, name) for name in octjax.__all__}
    for name, module in [x for x in offered.items() if inspect.ismodule(x[1])]:
        offered |= {f"{name}.{inner}": getattr(module, inner) for inner in module.__all__}
    twins = [command for command in COMMANDS if command.replace(" ", ".") in offered]
    yield "## Commands\n"
    yield "A store or a run may be given as its path. A size is a pair, as in `size=(208, 256)`.\n"
    for command in twins:
        name, declared = command.replace(" ", "."), declaration(command)
        function = offered.pop(name)
        yield heading(name, function)
        yield f"{declared.summary} It is the twin of {link(command)}.\n"
        named = [x for x in declared.options if x.name in inspect.signature(function).parameters]
        yield "".join(item(x.name, x.help) for x in named)
        if "options" in inspect.signature(function).parameters:
            others = listed([f"`{x.name}`" for x in declared.options if x.python and x not in named])
            yield f"The `options` are that command's other flags: {others}.\n"
        if declared.returns:
            yield f"**Returns:** {declared.returns}\n"
    yield "## Other functions\n"
    for name, function in offered.items():
        if callable(function) and not inspect.isclass(function):
            yield heading(name, function)
            yield markdown(name, function)
    yield "## Classes\n"
    for cls in dict.fromkeys([*MEMBERS, *filter(inspect.isclass, offered.values())]):
        yield f"### {'octjax.' * (cls in offered.values())}{cls.__name__}\n\n{markdown(cls.__name__, cls)}"
        items = ""
        for name in MEMBERS.get(cls, "").split():
            member = getattr(cls, name, None)
            text = member.__doc__ if hasattr(member, "__get__") else field_texts(cls).get(name)
            items += item(call(name, member) if inspect.isfunction(member) else name, text)
        yield items


def keys(hint, section="", **known):
    """Yields the section, name and description of each key under a type. `known` has some sections' types."""
    parts = (hint, *get_args(hint))
    owner = next(
        (x for x in parts if inspect.isfunction(x) or (isinstance(x, type) and is_dataclass(x))), Views
    )
    for name, inner in (keys_of(hint) | known).items():
        remarks = [x for x in getattr(inner, "__metadata__", ()) if isinstance(x, str)]
        yield section, name, remarks[0] if remarks else field_texts(owner).get(name)
        inner = get_args(inner)[1] if get_origin(inner) is dict else inner
        yield from keys(inner, {"tasks": "task", "outcome": "task"}.get(name, name))


def scope(names, kinds):
    """Names some configs, by their kind where they are all of that kind."""
    whole = sorted(kind for kind, own in kinds.items() if own <= names)
    rest = sorted(names.difference(*(kinds[kind] for kind in whole)))
    parts = [f"{listed(whole)} configs"] * bool(whole) + [listed([f"`{x}`" for x in rest])] * bool(rest)
    return "every config" if len(whole) == len(kinds) else ", and ".join(parts)


def configs():
    yield "# Configs\n"
    yield (
        "A bare name has the paper's settings, `NAME:small` suits two cores, and `NAME:smoke` only tries a "
        "pipeline. `print(octjax.load_config(NAME))` shows a config's keys and values. Set a key as in "
        "`--config.optimizer.learning_rate=1e-3`. A list is `A,B`, and `None` unsets a key. An unknown key, "
        "or a value of the wrong type, is an error.\n\n## Bundled configs\n"
    )
    bundled, sections, kinds = defaultdict(str), defaultdict(dict), defaultdict(set)
    for name in [x.name for x in pkgutil.iter_modules(octjax.configs.__path__) if x.name[0] != "_"]:
        config = octjax.load_config(name)
        spec = read_spec(config, SPECS[config.kind].command)
        kinds[spec.kind].add(name)
        summary = (inspect.getdoc(getattr(octjax.configs, name)) or "").partition("\n")[0]
        bundled[spec.command] += item(name, summary)
        known = {"views": type(spec.recipe)} if hasattr(spec, "recipe") else {}
        if hasattr(spec, "pairs"):  # These sections depend on the method.
            known = {"objective": type(spec.objective), "pairs": named_rule}
            known["sampler"] = Keys(spec.objective.sampler_keys)
        for section, key, text in keys(type(spec), **known):
            sections[section].setdefault(item(key, text), set()).add(name)
    for command, items in bundled.items():
        yield f"**For `{command}`**\n\n{items}"
    for section, items in sorted(sections.items()):
        yield f"## {section or 'Top-level keys'}\n"
        groups = defaultdict(str)
        for text, names in sorted(items.items(), key=lambda x: -len(x[1])):
            groups[scope(names, kinds)] += text
        yield from (f"**In {title}**\n\n" * (len(groups) > 1) + text for title, text in groups.items())
    yield "## Variants\n\nThe key `variants` takes any of these.\n"
    yield "".join(item(name, text) for name, text in VARIANTS.items())


def pages():
    """Returns the text of each page, by its path."""
    undescribed.clear()
    mark = "\n*This page is generated from the source by `make docs`. Do not edit it.*\n\n"
    parts = {"commands": commands(), "python": python(), "config": configs()}
    texts = {
        FOLDER / f"{name}.md": next(own) + mark + "\n".join(filter(None, own)) for name, own in parts.items()
    }
    return texts


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    if undescribed:
        raise SystemExit(f"Describe these in the source: {', '.join(dict.fromkeys(undescribed))}")
