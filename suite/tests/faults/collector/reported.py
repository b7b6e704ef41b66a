"""Faults from public bug reports."""

import multiprocessing
import pickle
import threading
import time

from faults.collector import fault
from toys.collector import Toy


@fault("COL-19", "exception-unrebuildable", hangs=True)
class LosesItsReaderToAnException(Toy):
    """python/cpython#103061: the reader of results dies of an exception that it cannot rebuild."""

    is_reading = True

    def answer(self, item, policy, stats):
        try:
            return pickle.dumps(self.work(item, policy, stats))
        except Exception as error:
            return pickle.dumps(error)

    def receive(self, worker, tally):
        if not self.is_reading:
            time.sleep(0.02)
            return
        try:
            super().receive(worker, tally)
        except Exception:
            self.is_reading = False


@fault("COL-17", "receiving", "sending", hangs=True)
class SharesALockAroundItsPipes(Toy):
    """noxdafox/pebble#163: a worker that dies with the shared lock never frees it."""

    def __init__(self, *arguments):
        self.lock = multiprocessing.get_context("fork").Lock()
        super().__init__(*arguments)

    def exchange(self, connection):
        connection.poll(None)
        with self.lock:
            task = connection.recv()
        answer = self.answer(*task)
        with self.lock:
            connection.send_bytes(answer)


@fault("COL-15", "exits", hangs=True)
class NeverAnswersAJobThatExits(Toy):
    """bonsai-team/matam#92: the worker reports only an `Exception`."""

    def work(self, item, policy, stats):
        try:
            return super().work(item, policy, stats)
        except SystemExit:
            threading.Event().wait()


@fault("COL-20", "both-ways", hangs=True)
class SendsTheNextJobBeforeItReads(Toy):
    """mdavis-xyz/lambda_multiprocessing#17"""

    def collect(self, policy):
        self.policy = policy
        return super().collect(policy)

    def receive(self, worker, tally):
        if not tally.queue:
            super().receive(worker, tally)
            return
        name, item = tally.queue.popleft()
        worker.connection.send((item, self.policy, self.stats_for(name)))
        super().receive(worker, tally)
        worker.item = name
