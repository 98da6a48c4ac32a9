"""Makes the API reference show the constructors' arguments as ``help`` does."""

import inspect
import re
from typing import Any

import griffe


class WholeSignatures(griffe.Extension):
    """Griffe misses the arguments that a class hands on to its base, or inherits from torch."""

    def on_class_members(self, *, node: Any, cls: griffe.Class, **_: Any) -> None:
        signature = inspect.signature(node.obj.__init__)
        documented = re.findall(r"^ +(\w+):", node.obj.__doc__ or "", re.MULTILINE)
        parameters = [
            griffe.Parameter(
                each.name,
                kind=griffe.ParameterKind[each.kind.name.lower()],
                default=None if each.default is inspect.Parameter.empty else repr(each.default),
            )
            for each in signature.parameters.values()
            if each.name in ("self", *documented)
        ]
        constructor = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        cls.set_member("__init__", constructor)
