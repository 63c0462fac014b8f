import io
import os
import subprocess
import tarfile

import pytest

from traingate.backends.tree import pack_tree, unpack_output
from traingate.model.errors import InfrastructureError


def write(root, *names, text="x"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def git(root, *args):
    subprocess.run(["git", "-C", root, *args], check=True, capture_output=True)


def shipped(root):
    archive = root.parent / "tree.tgz"
    pack_tree(root, archive)
    with tarfile.open(archive) as tar:
        return set(tar.getnames())


def test_tracked_and_untracked_files_travel_but_ignored_ones_do_not(tmp_path):
    root = tmp_path / "repo"
    write(root, "a.py", "gone.py", "forced.bin", "big.bin", "new 'one'\n.py", ".traingate/runs/x", "nested/b.py")
    write(root, "gha-creds-1f2e.json")
    write(root, ".gitignore", text="*.bin\n")
    git(root, "init")
    git(root, "add", "-f", "a.py", "gone.py", "forced.bin")
    git(root / "nested", "init")
    (root / "gone.py").unlink()
    (root / "link").symlink_to("nested")
    assert shipped(root) == {".gitignore", "a.py", "forced.bin", "new 'one'\n.py", "nested/b.py", "link"}


def test_a_suite_in_a_folder_that_its_repository_ignores_still_travels(tmp_path):
    write(tmp_path, ".gitignore", text="build/\n")
    write(tmp_path, "build/demo/train.py")
    git(tmp_path, "init")
    assert shipped(tmp_path / "build/demo") == {"train.py"}


def test_gitignore_counts_outside_a_repository(tmp_path):
    write(tmp_path / "plain", "a.py", ".env", "venv/pyvenv.cfg", "venv/lib/x.py")
    write(tmp_path / "plain", ".gitignore", text=".env\n")
    assert shipped(tmp_path / "plain") == {".gitignore", "a.py"}


def test_a_tree_is_packed_without_git(tmp_path, monkeypatch):
    write(tmp_path / "plain", "src/a.py", ".traingate/x", "venv/pyvenv.cfg")
    monkeypatch.setenv("PATH", "/nowhere")
    assert shipped(tmp_path / "plain") == {"src/a.py"}


def archive_of(path, *members):
    with tarfile.open(path, "w") as tar:
        for name, kind, text in members:
            member = tarfile.TarInfo(name)
            member.type = kind
            if kind == tarfile.REGTYPE:
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))
            else:
                member.linkname = text
                tar.addfile(member)
    return path


def test_output_keeps_its_files_and_inner_links(tmp_path):
    members = [("./a/f", tarfile.REGTYPE, "hi"), ("b/soft", tarfile.SYMTYPE, "../a/f"), ("h", tarfile.LNKTYPE, "./a/f")]
    unpack_output(archive_of(tmp_path / "o.tar", *members), tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text() for name in ("a/f", "b/soft", "h")] == ["hi"] * 3


def test_output_cannot_reach_outside_its_folder(tmp_path):
    write(tmp_path, "private")
    members = [
        ("../escaped", tarfile.REGTYPE, "x"),
        (str(tmp_path / "absolute"), tarfile.REGTYPE, "x"),
        ("up", tarfile.SYMTYPE, ".."),
        ("late", tarfile.SYMTYPE, "dot/../private"),
        ("dot", tarfile.SYMTYPE, "."),
        ("hard", tarfile.LNKTYPE, "../private"),
        ("pipe", tarfile.FIFOTYPE, ""),
    ]
    unpack_output(archive_of(tmp_path / "o.tar", *members), tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["o.tar", "out", "private"]
    assert os.listdir(tmp_path / "out") == ["dot"]


def test_a_cut_archive_is_a_clear_error(tmp_path):
    archive = archive_of(tmp_path / "o.tar", ("f", tarfile.REGTYPE, "x" * 5000))
    archive.write_bytes(archive.read_bytes()[:2000])
    with pytest.raises(InfrastructureError, match="could not be unpacked"):
        unpack_output(archive, tmp_path / "out")
