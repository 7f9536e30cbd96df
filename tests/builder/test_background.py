"""The background process as a guest in other people's programs."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.processes import printed

START = """
import os, sys, threading, time, numpy as np, psutil, tensorops as to
from support.tiers import hurry, is_planned, settle, tiered_bindings
from tensorops.builder import background
from tensorops.calls import trial
hurry()
trial.Trial._judge = lambda self, timed: setattr(self, "ratio", 0.5)

def specialises(length=70_000):
    a = np.arange(2.0 * length).reshape(length, 2)
    for n in range(40):
        assert (to.contract("ij->ji", a) == a.T).all()
        settle()
    return is_planned(tiered_bindings()[-1])

def occupy():
    from functools import partial
    background.submit(lambda ask: ask(partial(time.sleep, 600)))
    while not psutil.Process().children():
        time.sleep(0.01)
    return psutil.Process().children()[0]
"""


@pytest.fixture
def run(tmp_path):
    def run(script, **variables):
        file = tmp_path / "script.py"
        file.write_text(START + script)
        search_path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        environment = os.environ | {
            "PYTHONPATH": search_path,
            "TENSOROPS_CACHE_DIR": str(tmp_path),
            "TENSOROPS_DEVICE": "cpu",
        }
        command = [sys.executable, "-W", "ignore:This process:DeprecationWarning", file]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment | variables)
        assert done.stderr == ""
        return done.stdout.split()

    return run


def is_gone(pid):
    for _ in range(3000):
        try:
            if psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def test_a_script_with_no_main_guard_runs_once_and_the_process_is_nice(run):
    script = "print('once', specialises(), {child.nice() for child in psutil.Process().children()})"
    assert run(script) == ["once", "True", "{19}"]


def test_it_needs_no_folder_to_write_in(run):
    nowhere = "/dev/null/nothing"
    assert run("print(specialises())", HOME=nowhere, TENSOROPS_CACHE_DIR=nowhere) == ["True"]


def test_it_can_be_switched_off(run):
    assert run("print(specialises(), psutil.Process().children())", TENSOROPS_BACKGROUND="0") == ["False", "[]"]


def test_calls_go_on_if_it_cannot_start(run):
    assert run("sys.executable = '/dev/null/python'; print(specialises(), specialises(70_001))") == ["False"] * 2


def test_calls_go_on_if_it_is_killed_and_later_ones_get_a_new_one(run):
    assert run("occupy().kill(); settle(); print(specialises())") == ["True"]


@pytest.mark.parametrize("end", ["", "os.kill(os.getpid(), 9)"])
def test_it_goes_when_its_parent_goes_in_the_middle_of_a_job(run, end):
    (pid,) = run(f"print(occupy().pid, flush=True); {end}")
    assert is_gone(pid)


def test_a_forked_child_gets_its_own_and_leaves_its_parents_alone(run):
    script = """
busy = occupy()
threading.Thread(target=time.sleep, args=[600], daemon=True).start()  # A program with none would end the job first.
if not os.fork():
    print(specialises(), flush=True)
    sys.exit()
os.wait()
print(busy.is_running() and busy.status() != "zombie", busy.pid, flush=True)
"""
    *answers, pid = run(script)
    assert answers == ["True", "True"] and is_gone(pid)


def test_ctrl_c_is_not_meant_for_it(run):
    assert run("busy = occupy(); print(os.getpgid(busy.pid) != os.getpgid(0))") == ["True"]


def test_programs_on_one_host_share_the_seats(tmp_path, monkeypatch):
    from tensorops.builder import worker

    monkeypatch.setattr(worker.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(worker, "usable_cores", lambda: 7)
    first, second, third = (worker.take_seat() for _ in range(3))
    assert first and second and third is None
    first.close()
    with worker.take_seat(), second:
        assert worker.take_seat() is None


def test_it_runs_no_file_that_the_program_has_not_imported(run, tmp_path):
    for folder, name in ("later", "numpy"), ("later", "sitecustomize"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{name}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    script = f"""
import importlib.util, functools
os.chdir({str(tmp_path / "later")!r})
sys.path[:0] = "", os.getcwd()
os.environ["PYTHONPATH"] = os.getcwd()
found = []
background.submit(lambda ask: found.append(ask(functools.partial(eval, "__import__('sys').path"))))
print(specialises(), any(folder.startswith({str(tmp_path)!r}) for folder in found[0]))
"""
    assert run(script) == ["True", "False"] and not (tmp_path / "ran").exists()


def test_it_is_as_isolated_as_the_program():
    script = """
import functools
background.submit(lambda ask: print(ask(functools.partial(eval, "__import__('sys').flags.isolated"))))
settle()
"""
    assert printed(START + script, "-I") == ["1"]


def test_its_death_does_not_end_a_program_that_heeds_sigpipe(run):
    script = """
import signal
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
specialises()
(child,) = psutil.Process().children()
child.kill()
while child.status() != "zombie":
    time.sleep(0.01)
print(specialises(70_001))
"""
    assert run(script) == ["True"]


def test_plans_still_come_after_an_interrupt_anywhere_in_asking_for_one(run):
    script = """
from tensorops.calls import tiers
from tensorops.builder import ahead
ahead.challenger = lambda *arguments: None

def interrupt(frame, event, argument):
    global left
    is_waiting = frame.f_code.co_name in ("wait", "_release_save", "_acquire_restore")  # That is CPython's to mind.
    if event in ("c_return", "return") and tiers._reviewing.locked() and not is_waiting and (left := left - 1) < 0:
        raise KeyboardInterrupt

for steps in range(60):
    to.cache_clear()
    a, left = np.ones((70_000, 2)), steps
    try:
        for _ in range(5):
            sys.setprofile(interrupt)
            to.contract("ij->ji", a)
    except KeyboardInterrupt:
        pass
    sys.setprofile(None)
    settle(20)
print(tiers._reviewing.locked(), background._crew.lock._is_owned())
"""
    assert run(script) == ["False", "False"]
