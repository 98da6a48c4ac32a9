"""A message names a setting as its reader would write it."""

import ast
import re
from pathlib import Path

import pytest

import metalearn as ml

COLUMNS = "data.root=t.csv data.task_column=shop data.target_column=y"


def test_one_fault_is_worded_for_python_and_for_overrides(command):
    Path("t.csv").write_text("shop,note,y\n" + "".join(f"{n % 9},a{n}b,{n}\n" for n in range(400)))
    assert "columns in data.features, or" in command(f"train experiment=table {COLUMNS}", 1).err
    with pytest.raises(ml.InputError, match="columns in `features`, or"):
        ml.tasks.Table("t.csv", task_column="shop", target_column="y")


def test_the_library_spells_out_no_configuration_key_in_a_message():
    """Those that only a command can reach, or that name the model's attribute, are exempt."""
    key = re.compile(r"\b(data|trainer|execution|optimizer|algorithm)\.\w+\b(?!\()|=true|=false")
    package, found = Path(ml.__file__).parent, []
    for path in package.rglob("*.py"):
        if path.is_relative_to(package / "cli") or path.name == "loading.py":
            continue
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        chosen = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "worded"]
        exempt = {part for node in chosen for part in ast.walk(node)}
        exempt |= {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in exempt]
        found += [text for text in texts if " " in str(text) and key.search(str(text))]
    assert not found
