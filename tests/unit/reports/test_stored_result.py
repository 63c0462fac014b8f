import json

import msgspec

from tests.support.project import REPO
from traingate.model.curves import Curves
from traingate.model.result import Result
from traingate.reports import render_reports

FROZEN = (REPO / "tests/frozen/result-1.json").read_bytes()


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {(path, value)}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf for key, child in children for leaf in leaves(child, (*path, key))}


def test_a_result_of_version_1_keeps_every_field():
    again = msgspec.json.encode(msgspec.json.decode(FROZEN, type=Result))
    assert leaves(json.loads(FROZEN)) - leaves(json.loads(again)) == set()


def test_a_result_of_version_1_is_reported_without_its_curves():
    files = render_reports(msgspec.json.decode(FROZEN, type=Result), lambda _: Curves())
    assert json.loads(files["badge.json"])["message"] == "3/4 passed"
    assert "4.8 → NaN" in files["report.html"].decode()
