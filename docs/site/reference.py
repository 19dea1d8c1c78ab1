"""Prepares the source for the reference: which names and members it shows, and the options that a class inherits."""

import re
from collections.abc import Container
from pathlib import Path
from typing import Any

import griffe

PAGES = sorted(Path(__file__).parents[1].glob("reference/*.md"))
MODULES = [name for page in PAGES for name in re.findall(r"^::: (\S+)", page.read_text(encoding="utf-8"), re.MULTILINE)]
SUBCLASSED = ("fedcv.engine.", "fedcv.run.", "fedcv.module", "fedcv.data.", "fedcv.video.encoders.base")
"""Where the classes are that users build on. They show every documented member."""
CALLED = {"fit", "predict", "transform", "evaluate", "timeline", "watch", "calibrate", "answers", "encoder", "update"}
"""The members that the other classes show. The rest are hooks, or their own workings."""
MADE_BY_THE_ENGINE = ("Server", "Client")


class Reference(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        for module in (pkg.modules_collection[name] for name in MODULES if name.partition(".")[0] == pkg.name):
            if module.filepath.with_suffix(".pyi").exists():  # it exports lazily what its stub imports
                module.exports = [name for name, each in module.members.items() if each.is_alias and not each.runtime]
            if module.exports:
                module.exports.sort(key=lambda name: (name != "Trainer", name.startswith("_"), name.lower()))
            for each in (module.members[name] for name in module.exports or ()):
                if each.is_attribute and not each.docstring:  # a type's alias
                    each.docstring = griffe.Docstring(f"`{each.value}`")
        exported = _exported_classes(pkg.modules_collection)
        for path, cls in exported.items():
            if cls.package is pkg:
                _choose_members(cls, exported, every=path.startswith(SUBCLASSED))
                _inherit_options(cls, exported)


def _exported_classes(packages: griffe.ModulesCollection) -> dict[str, griffe.Class]:
    modules = [packages[name] for name in MODULES if name.partition(".")[0] in packages.members]
    exports = [module.members[name] for module in modules for name in module.exports or ()]
    return {each.canonical_path: packages[each.canonical_path] for each in exports if each.is_class}


def _choose_members(cls: griffe.Class, exported: Container[str], every: bool) -> None:
    """What it inherits from a private class is shown as its own, since that class has no entry."""
    for name, member in cls.inherited_members.items():
        if not name.startswith("_") and not member.target.is_alias and member.target.parent.path not in exported:
            cls.set_member(name, griffe.Alias(name, member.target))
    if cls.name in MADE_BY_THE_ENGINE:
        cls.del_member("__init__")
    for name in [] if every else cls.members.keys() - CALLED - {"__init__"}:
        cls.del_member(name)


def _inherit_options(cls: griffe.Class, exported: Container[str]) -> None:
    """Lists every argument of the constructor, and those that it passes on, in the words of the class that has them."""
    line = [cls, *cls.mro()]
    about = {option.name: option.description for each in reversed(line) for option in _options(each)}
    options: dict[str, griffe.DocstringParameter] = {}
    for each in (each for each in line if "__init__" in each.members):
        if options and each.path in exported:
            options[""] = griffe.DocstringParameter("**kwargs", description=f"Options of [{each.name}][{each.path}].")
            break
        parameters = each.members["__init__"].parameters
        for p in parameters:
            if p.name in about:
                option = griffe.DocstringParameter(p.name, description=about[p.name], annotation=p.annotation)
                option.value = p.default
                options.setdefault(p.name, option)
        if not any(p.kind is griffe.ParameterKind.var_keyword for p in parameters):
            break
    if options:
        others = [part for part in cls.docstring.parsed if not isinstance(part, griffe.DocstringSectionParameters)]
        cls.docstring.parsed[:] = [*others, griffe.DocstringSectionParameters(list(options.values()))]


def _options(cls: griffe.Class) -> list[griffe.DocstringParameter]:
    parts = cls.docstring.parsed if cls.docstring else []
    return [option for part in parts if isinstance(part, griffe.DocstringSectionParameters) for option in part.value]
