import json
import os
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from traingate.model.result import TestResult
from traingate.model.verdict import Status
from traingate.runner.masking import Masker


def streamed(masker, chunks):
    masked, held = b"", b""
    for chunk in chunks:
        part, held = masker.split(held + chunk)
        masked += part
    return masked + masker.text(held.decode()).encode()


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.text("ab", min_size=4, max_size=7), min_size=1, max_size=3), st.lists(st.text("ab\n", max_size=6)))
def test_any_split_of_a_stream_is_masked_alike(secrets, chunks):
    masker = Masker(secrets)
    masked = streamed(masker, [chunk.encode() for chunk in chunks]).decode()
    assert masked == masker.text("".join(chunks))
    assert not any(secret in masked for secret in secrets)


def test_a_line_that_cannot_begin_a_secret_is_not_held_back():
    assert Masker(["hunter2"]).split(b"loss nan\nhun") == (b"loss nan\n", b"hun")


@pytest.mark.parametrize("spell", [json.dumps, repr, quote, lambda secret: secret.splitlines()[1]])
def test_a_secret_is_masked_as_programs_quote_it(spell):
    secret = 'first "line"\nsecond & last'
    assert "second" not in Masker([secret]).text(spell(secret))


def test_a_result_stays_valid_when_a_secret_is_spelled_like_a_status():
    result = Masker(["passed"]).struct(TestResult(name="t", status=Status.PASSED, reason="token passed"))
    assert (result.status, result.reason) == (Status.PASSED, "token ***")


def test_scrubbing_output_leaves_the_users_own_files(tmp_path):
    mine = tmp_path / "credentials"
    mine.write_text("key=hunter2;")
    output = tmp_path / "output"
    output.mkdir()
    os.link(mine, output / "hard")
    (output / "soft").symlink_to(mine)
    (output / "empty").touch()
    Masker(["hunter2"]).scrub(output)
    assert ((output / "hard").read_text(), mine.read_text()) == ("key=*******;", "key=hunter2;")
