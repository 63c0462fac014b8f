import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.results import workflow_commands
from traingate.reports.text import csv_cell, one_line, plain

PIECES = [
    "::",
    ":",
    "error",
    "#",
    "##[",
    "[",
    "]",
    " ",
    "\t",
    "\n",
    "\r",
    "\x1b[0m",
    "\x1b",
    "\x85",
    "\u2028",
    "\u200d",
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.characters(), max_size=12).map("".join)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(TEXTS)
def test_plain_text_holds_no_command_and_no_control_character(text):
    safe = plain(text)
    assert workflow_commands(safe) == []
    assert {char for char in safe if unicodedata.category(char) in ("Cc", "Cs")} <= {"\n", "\t"}
    assert plain(safe) == safe


@pytest.mark.parametrize(
    "text", ["tests/test_a.py::test_b", "naïve 学習 | `x` <b>\tloss=1\nnext", "## [INFO] می\u200cشود"]
)
def test_harmless_text_is_left_as_it_is(text):
    assert plain(text) == text


def test_colours_are_dropped_and_other_controls_are_spelt_out():
    assert plain("\x1b[31mred\x1b[0m \x07 \x1b]0;title\x07\u202e") == r"red \x07 \u202e"


def test_a_command_that_colours_hide_is_still_defused():
    assert plain("\x1b[0m:\x1b[1m:error::x") == r"\::error::x"


def test_one_line_is_one_bounded_line():
    assert one_line("a\r\nb\rc" + "x" * 100, 10) == "a b cxxx…"


@pytest.mark.parametrize("text", ["=cmd()", "+1+cmd()", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1"])
def test_a_formula_is_text_in_a_csv_cell(text):
    assert csv_cell(text).startswith("'")


@pytest.mark.parametrize("text", ["-1.5", "+2e-3", "llama/fsdp=4", ""])
def test_numbers_and_names_are_unchanged_in_a_csv_cell(text):
    assert csv_cell(text) == text
