"""Faults that show only where two features meet."""

import dataclasses

import numpy as np

from faults.trainer import fault
from mlconform.contracts.trainer import Conventions
from toys.trainer import Toy


@fault("TRN-42")
class ForgetsTheClipOnAShortWindow(Toy):
    conventions = Conventions(short_window="averaged")

    def update(self, job, state, window):
        is_short = len(window) < job.accumulate
        return super().update(
            dataclasses.replace(job, clip=None) if is_short else job, state, window
        )


@fault("TRN-42")
class CountsTheSaveIntervalInBatches(Toy):
    def is_saved(self, job, state):
        return state.step % (job.save_every * job.accumulate) == 0 or state.step == job.steps


@fault("TRN-43", "scenarios")
class SavesTheScheduleAsCountedSinceTheResume(Toy):
    def start(self, job, folder):
        state = super().start(job, folder)
        self.first = state.step
        return state

    def encoded(self, state):
        return super().encoded(dataclasses.replace(state, scheduled=state.step - self.first))


@fault("TRN-43", "scenarios")
class DividesTheLossByAllSteps(Toy):
    conventions = Conventions(reported_loss="running")

    def reported(self, job, state, losses):
        return np.sum(losses) / state.step


@fault("TRN-43", "scenarios")
class SavesAnEmptyOptimiserWhenIdle(Toy):
    def start(self, job, folder):
        state = super().start(job, folder)
        if job.save_every and state.step == job.steps:
            self.save(job, dataclasses.replace(state, slots={}), folder)
        return state


@fault("TRN-15", "scenarios")
@fault("TRN-44", "scenarios")
class SavesThePositionAsCountedSinceTheResume(SavesTheScheduleAsCountedSinceTheResume):
    def encoded(self, state):
        return Toy.encoded(self, dataclasses.replace(state, position=state.step - self.first))
