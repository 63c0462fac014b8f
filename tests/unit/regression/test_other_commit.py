import pytest

from tests.support.repository import commit, fingerprint, git
from traingate.model.errors import UsageError
from traingate.runner.other_commit import checkout


@pytest.fixture
def repository(tmp_path):
    root = tmp_path / "my repo"
    commit(root, {"suite/train.py": "old", "lib.py": "old"})
    commit(root, {"suite/train.py": "new"})
    return root


def test_the_other_commit_is_checked_out_and_the_users_repository_is_untouched(repository, monkeypatch):
    (repository / "lib.py").write_text("staged")
    git(repository, "add", "lib.py")
    (repository / "lib.py").write_text("edited")
    before = fingerprint(repository)
    monkeypatch.setenv("GIT_INDEX_FILE", str(repository / ".git/index"))  # as inside a hook
    with checkout("HEAD~1", repository / "suite") as tree:
        assert (tree / "train.py").read_text() == (tree.parent / "lib.py").read_text() == "old"
    assert not tree.exists()
    assert fingerprint(repository) == before


def test_a_shallow_clone_and_a_worktree_work(repository, tmp_path):
    git(tmp_path, "clone", "--depth=1", repository.as_uri(), "shallow")
    git(repository, "worktree", "add", "--detach", tmp_path / "linked")
    for root, ref in ((tmp_path / "shallow", "origin/HEAD"), (tmp_path / "linked", "HEAD")):
        with checkout(ref, root) as tree:
            assert (tree / "suite/train.py").read_text() == "new"
            assert git(tree, "log", "--format=%H").split()[0] == git(repository, "rev-parse", "HEAD")


def test_a_submodule_is_at_the_commit_that_the_ref_names(repository, tmp_path):
    commit(tmp_path / "part", {"kernel.py": "old"})
    git(repository, "-c", "protocol.file.allow=always", "submodule", "add", tmp_path / "part", "part")
    commit(repository, {})
    commit(repository / "part", {"kernel.py": "new"})
    with checkout("HEAD", repository) as tree:
        assert (tree / "part/kernel.py").read_text() == "old"


@pytest.mark.parametrize("ref", ["mian", "--help", "HEAD:lib.py"])
def test_an_unknown_ref_says_to_fetch_it(repository, ref):
    with pytest.raises(UsageError, match=r"has no commit .* Fetch it"), checkout(ref, repository):
        pass


def test_a_folder_outside_git_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    with pytest.raises(UsageError, match="needs a git repository"), checkout("main", tmp_path):
        pass
