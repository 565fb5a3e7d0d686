"""What the steps take from a queue, a pipe or the like is lost if something else feeds that."""

import collections
import contextlib
import functools
import itertools
import multiprocessing
import os
import queue
import socket
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pytest
import torch

from runmgr.objects import changes
from tests.stops import assert_exact, attempt, attempts, resumed


def fill(put, count=99):
    threading.Thread(target=lambda: [*map(put, range(count))], daemon=True).start()


def filled(waiting):
    fill(waiting.put)
    return waiting


class Prefetcher(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.waiting = queue.Queue(2)
        self.start()

    def run(self):
        for each in range(99):
            self.waiting.put(each)

    def take(self):
        return self.waiting.get()


def from_a_queue(waiting):
    while True:
        yield waiting.get()


def from_a_socket(stack):
    own, other = map(stack.enter_context, socket.socketpair())
    other.send(b"123456789")
    return functools.partial(own.recv, 1)


def counting(stack):
    return stack.enter_context(subprocess.Popen(["seq", "9"], stdout=-1))


def from_a_process(stack):
    process = counting(stack)
    return lambda: process.stdout.readline()


def from_a_folder(stack):
    for name in "abcdef":
        Path(name).touch()
    return stack.enter_context(os.scandir()).__next__


def table(stack):
    database = stack.enter_context(contextlib.closing(sqlite3.connect(":memory:")))
    database.execute("create table t(key integer primary key)")
    return database.executemany("insert into t values (?)", zip(range(9)))


FED = {
    "a queue": lambda stack: filled(queue.Queue(2)).get,
    "by priority": lambda stack: filled(queue.PriorityQueue(2)).get,
    "in a generator": lambda stack: from_a_queue(filled(queue.Queue(2))).__next__,
    "one written in C": lambda stack: filled(queue.SimpleQueue()).get,
    "one between processes": lambda stack: filled(multiprocessing.SimpleQueue()).get,
    "one in a thread": lambda stack: Prefetcher().take,
    "a pool": lambda stack: stack.enter_context(ThreadPool(1)).imap(abs, range(9)).__next__,
    "a process": from_a_process,
    "its pipe": lambda stack: counting(stack).stdout.readline,
    "a socket": from_a_socket,
    "a folder": from_a_folder,
    "a cursor": lambda stack: table(stack).execute("select key from t").fetchone,
}


def taking(make):
    def training(run, tick):
        with contextlib.ExitStack() as stack:
            take, seen = make(stack), []
            for _ in run.steps(until=4):
                seen.append(repr(take()))
                tick()
        return seen

    return training


@pytest.mark.parametrize("make", FED.values(), ids=FED)
def test_it_is_named_at_once_and_a_resume_is_not_exact(make):
    assert "cannot look into" in attempt(taking(make), stop_at=2).said
    attempt(taking(make))
    assert (attempts()[-1].verdict, attempts()[-1].ending) == ("unchecked", "finished")


def as_a_buffer(stack):
    waiting = queue.Queue()
    return lambda: (waiting.put(waiting.qsize()), waiting.put(9), waiting.get())


def to_a_thread(stack):
    waiting = queue.Queue()
    threading.Thread(target=lambda: [*iter(waiting.get, None)], daemon=True).start()
    return lambda: waiting.put(1)


def by_key(stack):
    cursor = table(stack)
    return lambda: cursor.execute("select key from t where key = 3").fetchone()


class Validation:
    """Each pass has a queue and a thread of its own."""

    def __call__(self):
        self.waiting = queue.Queue(1)
        (thread := threading.Thread(target=lambda: [*map(self.waiting.put, [1, 2, 0])])).start()
        return sum(iter(self.waiting.get, 0)), thread.join()


def listed(stack):
    Path("data").mkdir(exist_ok=True), Path("data/a").touch()
    entries = list(os.scandir("data"))
    return lambda: entries[0].name


def never_read(stack):
    process = stack.enter_context(subprocess.Popen(["cat"], stdin=-1, stdout=-1))
    return lambda: process.poll()


@pytest.mark.parametrize(
    "make", [as_a_buffer, to_a_thread, by_key, lambda stack: Validation(), never_read, listed]
)
def test_one_that_holds_no_place_gives_no_alarm(make):
    assert_exact(taking(make), places=2)


def test_a_resume_does_not_wait_for_a_thread_that_waits_for_room():
    def training(run, tick):
        waiting, is_late = queue.Queue(1), threading.Event()
        is_resumed = run.step > 0
        fill(lambda each: (each < 2 or is_resumed or is_late.wait(), waiting.put(each)))
        while is_resumed and not waiting.not_full._waiters:
            time.sleep(0.01)
        for _ in run.steps(until=4):
            waiting.get(timeout=20)
            tick()

    assert isinstance(resumed(training, 2).result, tuple)
    assert attempts()[-1].verdict == "unchecked"


def test_nor_for_one_that_is_gone():
    def training(run, tick):
        waiting = None
        for _ in run.steps(until=9):
            waiting = waiting or filled(queue.Queue(1))
            waiting.get(timeout=20)
            tick()

    assert isinstance(resumed(training, 2).result, tuple)
    assert attempts()[-1].verdict == "unchecked"


def test_nor_for_a_task_that_a_thread_had_in_hand():
    def training(run, tick):
        tasks, has_one, may_go_on = queue.Queue(), threading.Event(), threading.Event()

        def work():
            for _ in iter(tasks.get, None):
                has_one.set(), may_go_on.wait(), tasks.task_done()

        (thread := threading.Thread(target=work, daemon=True)).start()
        for step in run.steps(until=4):
            tasks.put(step), has_one.wait(), tick()
        tasks.put(None), may_go_on.set(), thread.join()
        return tasks.unfinished_tasks  # `join` waits for these.

    assert_exact(training, places=2)


@pytest.mark.parametrize(("goes_on", "verdict"), [(False, "exact"), (True, "unchecked")])
def test_results_that_wait_in_a_queue_come_back_once_their_thread_has_ended(goes_on, verdict):
    def training(run, tick):
        results = queue.Queue()
        with ThreadPoolExecutor(1) as lasting:
            for step in run.steps(until=4):
                with ThreadPoolExecutor(1) as brief:
                    (lasting if goes_on else brief).submit(results.put, step).result()
                tick()
        found.append(results.qsize())

    found = []
    resumed(training, 2)
    assert (attempts()[-1].verdict, found == [4]) == (verdict, not goes_on)


TASKS = {
    "a thread": lambda is_due: started(threading.Thread(target=is_due.wait)),
    "a process": lambda is_due: started(multiprocessing.Process(target=is_due.wait)),
    "a program": lambda is_due: subprocess.Popen(["echo", "0.5"], stdout=-1),
}


def started(task):
    task.start()
    return task


@pytest.mark.parametrize("start", TASKS.values(), ids=TASKS)
@pytest.mark.parametrize(("stop_at", "verdict"), [(1, "unchecked"), (2, "exact")])
def test_a_task_that_training_has_started_counts_until_it_is_over(start, stop_at, verdict):
    def training(run, tick):
        task, is_due = None, multiprocessing.Event()
        try:
            for step in run.steps(until=3):
                if step == 1:
                    task = start(is_due)
                elif task:
                    is_due.set(), task.join() if hasattr(task, "join") else task.communicate()
                    task = None
                tick()
        finally:
            is_due.set()

    resumed(training, stop_at)
    assert attempts()[-1].verdict == verdict


def test_a_result_that_a_pool_has_ready_comes_back():
    def training(run, tick):
        with ThreadPool(1) as pool:
            ahead, seen = pool.apply_async(abs, [0]), []
            for step in run.steps(until=4):
                seen.append(ahead.get())
                (ahead := pool.map_async(abs, [step])).wait()
                tick()
        return seen

    assert_exact(training, places=2)


def test_a_thread_may_change_containers_while_they_are_saved():
    def churn(by_key, latest, is_over):
        for count in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            by_key[count] = torch.ones(9)
            by_key.pop(count - 30, None), latest.append(torch.ones(9)), time.sleep(0)

    def training(run, tick):
        held = {"first": 1}, collections.deque(maxlen=30), threading.Event()
        thread = threading.Thread(target=churn, args=held)
        for step in run.steps(until=20):
            step > 1 or thread.start()
            run.save()
        held[2].set(), thread.join()

    assert attempt(training).said == ""


def test_a_save_that_trips_once_is_taken_again(monkeypatch):
    def tripping(*arguments, trips=[None], deltas=changes.deltas):  # noqa: B006
        if trips:
            raise RuntimeError(trips.pop())
        return deltas(*arguments)

    monkeypatch.setattr(changes, "deltas", tripping)
    assert resumed(taking(as_a_buffer), 2).said == ""
    assert attempts()[-1].verdict == "exact"
