"""Calls work where no thread can be started, and after the main thread has ended."""

import os
import subprocess
import sys
import threading

import pytest

from tensorops.threads import Team

WORK = """
import atexit, threading, numpy as np, tensorops as to
def work():
    if threading.current_thread() is not threading.main_thread():
        threading.main_thread().join()
    x = np.ones((1500, 1500))
    print(to.plan("ij->ji", x, device="cpu")(x).sum())
    print(to.plan("ij,j->", x[:99, :99], x[0, :99], tune=True, device="cpu")(x[:99, :99], x[0, :99]))
    ring = [item for n in range(12) for item in (x[:40, :40], [n, (n + 1) % 12])]
    print(to.plan(*ring, [], device="cpu")(*ring[::2]) == 40.0**12)
"""


@pytest.mark.parametrize("start", ["threading.Thread(target=work).start()", "atexit.register(work)"])
def test_calls_after_the_main_thread_has_ended(start, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSOROPS_CACHE_DIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", WORK + start], capture_output=True, text=True, timeout=120)
    assert (done.stdout.split(), done.stderr) == (["2250000.0", "9801.0", "True"], "")


def test_the_caller_does_it_all_where_threads_are_refused(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with Team(4) as team:
        assert team.map(lambda n: (n, threading.get_ident()), range(9)) == [
            (n, threading.get_ident()) for n in range(9)
        ]


def test_helpers_share_the_work_and_are_gone_afterwards():
    before, meeting, prepared = threading.active_count(), threading.Barrier(3, timeout=60), []
    with Team(3, lambda: prepared.append(1)) as team:
        for _ in range(2):
            assert sorted(team.map(lambda _: meeting.wait(), range(3))) == [0, 1, 2]
    assert prepared == [1, 1] and threading.active_count() <= before


def test_an_error_on_any_thread_reaches_the_caller():
    with Team(3) as team, pytest.raises(ZeroDivisionError):
        team.map(lambda n: 1 / (n - 20), range(40))


FORK = """
import os, signal, threading, time, numpy as np, tensorops as to
from tensorops.calls import cache, tiers
inside = threading.Event()
class Slow:
    def retire(self):
        inside.set()
        time.sleep(0.5)
cache.bindings.keep("slow", Slow)
tiers._reviewing.acquire()
threading.Thread(target=to.cache_clear).start()
inside.wait()
if not os.fork():
    signal.alarm(20)
    print(to.contract("i,i->", np.ones(3), np.ones(3), device="cpu"), tiers._reviewing.locked(), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_holds_our_locks():
    done = subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["3.0", "False"], done.stderr


PLANNING = """
import os, signal, threading, time, numpy as np, tensorops as to
from tensorops.core.problem import Problem
inside = threading.Event()
class Slow:
    @property
    def output(self):
        inside.set()
        time.sleep(60)
threading.Thread(target=Problem.kept.__get__, args=[Slow()], daemon=True).start()
inside.wait()
if not os.fork():
    signal.alarm(20)
    print(to.plan("i,i->", x := np.ones(3), x, device="cpu")(x, x), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_plans():
    done = subprocess.run([sys.executable, "-c", PLANNING], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["3.0"], done.stderr
