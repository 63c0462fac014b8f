"""The manual's commands are real ones, and its links lead somewhere."""

import os
import re
import shlex
import subprocess

import click
import pytest

from tests.support.manual import PAGES, scripts
from tests.support.project import REPO
from traingate.cli.main import traingate

pages = pytest.mark.parametrize("page", PAGES)


def commands_in(block):
    for line in re.findall(r"^(?:\w+=\S+ )*traingate (.*)", block.replace("\\\n", " "), re.MULTILINE):
        words = shlex.split(line, comments=True)
        yield words[: min((words.index(end) for end in (">", "|", "&&", "||") if end in words), default=None)]


def test_the_readmes_first_steps_work(project):
    (steps,) = (block for block in scripts("README.md") if "traingate init" in block)
    done = subprocess.run(["bash", "-ec", steps], cwd=project.root, env=os.environ, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("PASSED")) == (0, 3), done.stdout + done.stderr


@pages
def test_every_command_has_only_flags_that_exist(page):
    for words in (words for block in scripts(page) for words in commands_in(block)):
        command = traingate
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        flags = {word.partition("=")[0] for word in words[: (*words, "--").index("--")] if re.match(r"--?[a-z]", word)}
        assert flags <= {name for parameter in command.params for name in parameter.opts} | {"--help"}, words


@pages
def test_every_link_leads_to_a_file(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", (REPO / page).read_text())
    assert [link for link in links if not (REPO / page).parent.joinpath(link).exists()] == []
