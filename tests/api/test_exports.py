"""What `import farm` offers to programs, editors and type checkers."""

import ast
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import farm
from tests.support.toolchains import ROOT

FUNCTIONS = [name for name in farm.__all__ if inspect.isfunction(getattr(farm, name))]
PROGRAM = """\
import farm
from farm import Event, PullResult, pull

def listen(event: Event) -> None:
    reveal_type(event.done)  # int

result: PullResult = pull("m", precision=["fp16"], progress=listen)
reveal_type(result.pulled[0].path)  # pathlib.Path
reveal_type(result.pulled[0].engine)  # farm.records.Entry
reveal_type(farm.load("m"))  # farm.runtime.engine.Engine
reveal_type(farm.submit("all", rebuild=True).builds[0])  # farm.driver.results.BuildReport
reveal_type(farm.promote("latest", "prod").moved)  # bool
farm.submit("all", rebuidl=True)  # Unexpected keyword argument "rebuidl"
farm.plan("all", concurrency="4")  # Argument "concurrency" to "plan" has incompatible type
farm.pull("m", ofline=True)  # Unexpected keyword argument "ofline"
farm.pull("m", batch_size="8")  # Argument "batch_size" to "pull" has incompatible type
farm.ls().engine  # "LsResult" has no attribute "engine"
farm.sumbit()  # Module has no attribute "sumbit"
"""


def test_type_checkers_are_shown_the_names_that_are_exported():
    block = next(node for node in ast.parse(Path(farm.__file__).read_text()).body if isinstance(node, ast.If))
    shown = {alias.asname: node.module for node in block.body for alias in node.names}
    assert shown == farm._MODULE_OF


def test_the_package_loads_with_the_standard_library_alone():
    code = "import sys, farm; print([name for name in sys.modules if name.startswith('farm')])"
    assert subprocess.check_output([sys.executable, "-S", "-c", code], cwd=ROOT, text=True) == "['farm']\n"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_hints_that_resolve_and_its_result_is_exported(name):
    function = getattr(farm, name)
    hints = typing.get_type_hints(function)
    assert hints.keys() == {*inspect.signature(function).parameters, "return"}
    for kind in typing.get_args(hints["return"]) or [hints["return"]]:
        if kind.__module__.startswith("farm."):
            assert getattr(farm, kind.__name__) is kind


def test_the_classes_have_hints_that_resolve():
    for kind in filter(inspect.isclass, (getattr(farm, name) for name in farm.__all__)):
        typing.get_type_hints(kind)
        for name, member in vars(kind).items():
            method = member.fget if isinstance(member, property) else member
            if inspect.isfunction(method) and not re.match("_[a-z]", name):
                typing.get_type_hints(method)


def test_mypy_sees_real_types_in_a_users_program(monkeypatch):
    Path("program.py").write_text(PROGRAM)
    # Reading these would take most of the time, and no export mentions them.
    skipped = "ray onnx onnx_ir numpy ml_dtypes huggingface_hub cryptography rich typer yaml filelock urllib3"
    sections = ",".join(f"{name}.*" for name in skipped.split())
    Path("mypy.ini").write_text(
        f"[mypy]\nstrict = True\nfollow_imports = silent\n[mypy-{sections}]\n"
        "follow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    run = subprocess.run([sys.executable, "-m", "mypy", "program.py"], capture_output=True, text=True)
    said = dict(re.findall(r"^program.py:(\d+): (?:error:|note: Revealed type is) (.*)", run.stdout, re.M))
    lines = enumerate(PROGRAM.splitlines(), 1)
    expected = {str(number): line.partition("  # ")[2] for number, line in lines if "  # " in line}
    assert said.keys() == expected.keys(), run.stdout + run.stderr
    assert [said[number] for number in said if expected[number] not in said[number]] == []
