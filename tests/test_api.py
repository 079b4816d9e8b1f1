"""docs/api.md lists exactly the public names."""

import re
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest

import mentored
from mentored.gpu_impl.request.settings import KNOWN

PAGE = (Path(__file__).parent.parent / "docs" / "api.md").read_text("utf-8")
LISTED = {
    module: re.findall(r"`(\w+)`", names)
    for module, names in re.findall(r"^\| `(mentored[\w.]*)` \| (.*?) \|", PAGE, re.MULTILINE)
}


def first_column(heading):
    rows = PAGE.partition(f"| {heading} |")[2].partition("\n\n")[0].splitlines()[2:]
    return {name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[1])}


@pytest.mark.parametrize("name", ["mentored", *sorted(LISTED.keys() - {"mentored"})])
def test_a_modules_public_names_are_those_on_the_page(name):
    module = import_module(name)
    assert sorted(module.__all__) == sorted(LISTED[name])
    assert all(hasattr(module, each) for each in module.__all__)


def test_every_setting_and_field_is_on_the_page():
    positional = {"max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop"}
    assert first_column("`settings`") == set(KNOWN) - positional
    assert first_column("field of a `Result`") == {f.name for f in fields(mentored.Result)}
    assert first_column("field of `Stats`") == {f.name for f in fields(mentored.Stats)}
