"""Plan.save changes a file's content and nothing else about it."""

import json
import os
import stat

import numpy as np
import pytest

import tensorops as to

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs pipes, links and modes")


@pytest.fixture
def plan():
    return to.plan("ij->ji", np.ones((2, 3)), device="cpu")


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").write_text("x" * 10_000)
    return tmp_path / "old"


def test_a_pipe_receives_the_plan(plan, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        plan.save(pipe)
        assert json.load(reader)["format"] == "tensorops plan" and pipe.is_fifo()


def test_the_mode_stays_and_a_reader_keeps_the_old_content(plan, old):
    old.chmod(0o640)
    with open(old) as reader:
        plan.save(old)
        assert set(reader.read()) == {"x"}
    assert stat.S_IMODE(old.stat().st_mode) == 0o640 and to.load_plan(old).shape == (3, 2)
    assert list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_every_name_of_the_file_sees_the_plan(link, plan, old):
    link(old, other := old.with_name("other"))
    plan.save(other)
    assert other.samefile(old) and to.load_plan(old).shape == (3, 2)


def test_the_owner_stays_or_a_protected_file_is_refused(plan, old):
    if os.geteuid() == 0:
        os.chown(old, 1234, 4321)
        plan.save(old)
        assert (old.stat().st_uid, old.stat().st_gid) == (1234, 4321) and to.load_plan(old).shape == (3, 2)
    else:
        old.chmod(0o444)
        with pytest.raises(PermissionError):
            plan.save(old)
        assert set(old.read_text()) == {"x"}
