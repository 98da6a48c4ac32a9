"""Gives each class in the API reference its real constructor, without its base's arguments."""

import inspect
import re
from typing import Any

import griffe

import metalearn as ml

#: The reference lists these classes' arguments once, and their subclasses link to them.
_BASES: dict[type, str] = {
    ml.rl.PolicyGradient: "metalearn.rl.PolicyGradient",
    ml.GradientBased: "metalearn.GradientBased",
}
_ENTRY = re.compile(r"^ {4}(\w+):.*\n?(?: {8}.*\n?)*", re.MULTILINE)


class ClassesAsBuilt(griffe.Extension):
    """Griffe misses the arguments that a class hands on to its base, or inherits from torch."""

    def on_class_members(self, *, node: Any, cls: griffe.Class, **_: Any) -> None:
        own = dict(inspect.signature(node.obj.__init__).parameters)
        documented = re.findall(r"^ +(\w+):", node.obj.__doc__ or "", re.MULTILINE)
        shown = [each for name, each in own.items() if name in ("self", *documented)]
        base = next((each for each in node.obj.__mro__[1:] if each in _BASES), None)
        if base and cls.docstring:
            shared = _shared_arguments(node.obj, base)
            shown = [each for each in shown if each.name not in shared]
            shown.append(inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD))
            cls.docstring.value = _linking_to(base, node.obj, shared)
        parameters = griffe.Parameters(*map(_converted, shown))
        cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))
        # A plain attribute would be shown with the docstring of its type, such as tuple's.
        for name, member in list(cls.members.items()):
            if not member.is_alias and member.is_attribute and "property" not in member.labels:
                cls.del_member(name)


def _converted(parameter: inspect.Parameter) -> griffe.Parameter:
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    default = "{}" if parameter.kind is parameter.VAR_KEYWORD else default
    kind = griffe.ParameterKind[parameter.kind.name.lower()]
    return griffe.Parameter(parameter.name, kind=kind, default=default)


def _shared_arguments(cls: type, base: type) -> set[str]:
    """The keyword arguments with the same default in both, but for the ever needed ``loss``."""
    own, inherited = (inspect.signature(each).parameters for each in (cls, base))
    keywords = (name for name, each in inherited.items() if each.kind is each.KEYWORD_ONLY)
    return {n for n in keywords if n in own and own[n].default == inherited[n].default} - {"loss"}


def _linking_to(base: type, cls: Any, shared: set[str]) -> str:
    """The class's docstring, with one entry in the place of the shared arguments."""
    offered = inspect.signature(base).parameters
    refused = ", ".join(f"`{name}`" for name in cls.unsupported_arguments if name in offered)
    link = f"    **options: The other arguments of [`{base.__name__}`][{_BASES[base]}]"
    link += f", except {refused}." if refused else "."
    prose, _, rest = inspect.cleandoc(cls.__doc__).partition("Args:\n")
    arguments, gap, later = rest.partition("\n\n")
    kept = _ENTRY.sub(lambda entry: "" if entry[1] in shared else entry[0], arguments + "\n")
    return f"{prose}Args:\n{kept}{link}{gap}{later}"
