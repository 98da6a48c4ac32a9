"""Makes the API reference show each class as ``help`` does."""

import inspect
import re
from typing import Any

import griffe


class ClassesAsBuilt(griffe.Extension):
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
        # A plain attribute would be shown with the docstring of its type, such as tuple's.
        for name, member in list(cls.members.items()):
            if not member.is_alias and member.is_attribute and "property" not in member.labels:
                cls.del_member(name)
