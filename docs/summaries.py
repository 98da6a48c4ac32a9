"""An MkDocs hook that opens each page of the API reference with a table of its names."""

import inspect
import pkgutil
import re

_ENTRY = re.compile(r"^::: (\S+)", re.MULTILINE)


def on_page_markdown(markdown: str, **_: object) -> str:
    if not (paths := _ENTRY.findall(markdown)):
        return markdown
    introduction, heading, entries = markdown.partition("\n## ")
    rows = ["| Name | Summary |", "|---|---|", *map(_row, paths)]
    return "\n".join([introduction, *rows, heading + entries])


def _row(path: str) -> str:
    summary = (inspect.getdoc(pkgutil.resolve_name(path)) or "").partition("\n")[0]
    return f"| [`{path.rpartition('.')[2]}`](#{path}) | {summary} |"
