"""The YAML in the manual is what the loader accepts."""

import json
import re
import textwrap

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from tests.support.project import REPO
from tests.support.suites import load
from traingate.model.checks import Checks
from traingate.suite import keys
from traingate.suite.schema import schema_text

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]
VALIDATOR = Draft7Validator(json.loads(schema_text()))


def as_suite(block):
    """A whole suite around an example of one, of a test's keys or of checks. None for YAML of other tools."""
    top = set(re.findall(r"^([\w-]+):", block, re.MULTILINE))
    if top <= set(keys.SuiteKeys.__struct_fields__) and top:
        return block if "tests" in top else f"{block}tests: {{a: {{run: x}}}}\n"
    if top & set(keys.TestKeys.__struct_fields__) and "jobs" not in top and "apiVersion" not in top:
        return f"tests:\n  _base: {{run: x}}\n  a:\n    extends: _base\n{textwrap.indent(block, '    ')}"
    if top & set(Checks.__struct_fields__) and "uses:" not in block:
        return f"tests:\n  a:\n    run: x\n    checks:\n{textwrap.indent(block, '      ')}"
    return None


EXAMPLES = {
    f"{page.name}:{number}": suite
    for page in PAGES
    for number, block in enumerate(re.findall(r"^```ya?ml\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL), 1)
    if (suite := as_suite(block))
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_in_the_manual_loads_and_fits_the_schema(tmp_path, example):
    load(tmp_path, EXAMPLES[example])
    VALIDATOR.validate(YAML(typ="safe", pure=True).load(EXAMPLES[example]))


def test_the_manual_has_every_test_key():
    documented = set(re.findall(r"`(\w+)`", (REPO / "docs/suite.md").read_text()))
    assert set(keys.TestKeys.__struct_fields__) <= documented
