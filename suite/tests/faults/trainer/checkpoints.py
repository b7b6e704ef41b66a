import contextlib
import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from faults.trainer import fault
from toys.trainer import Toy


@fault("TRN-12", "off-the-interval", "before-the-interval")
class SavesOnlyAtTheInterval(Toy):
    def is_saved(self, job, state):
        return state.step % job.save_every == 0


@fault("TRN-12", "on-the-interval", "off-the-interval", "before-the-interval")
class SavesTheWeightsFromBeforeTheUpdate(Toy):
    def update(self, job, state, window):
        self.before = copy.deepcopy(state.weights)
        return super().update(job, state, window)

    def encoded(self, state):
        return super().encoded(dataclasses.replace(state, weights=self.before))


@fault("TRN-13")
@fault("TRN-43")
class RestartsTheCount(Toy):
    def restored(self, job, saved):
        return dataclasses.replace(saved, step=0)


@fault("TRN-13", "continued")
@fault("TRN-49")
@fault("TRN-16", "rotation", "rotation-after-resume")
@fault("TRN-24", "newest")
class SortsAsText(Toy):
    """instructlab/training#238"""

    def files(self, folder):
        return sorted(folder.glob("*.ckpt"))


@fault("TRN-13", "finished")
class RestoresThroughHalfPrecision(Toy):
    def restored(self, job, saved):
        weights = {name: np.float32(np.float16(each)) for name, each in saved.weights.items()}
        return dataclasses.replace(saved, weights=weights)


@fault("TRN-14", "momentum", "adam")
class ForgetsTheSlots(Toy):
    """KempnerInstitute/KempnerForge#115"""

    def restored(self, job, saved):
        return dataclasses.replace(saved, slots={})


@fault("TRN-14", "schedule")
class RestartsTheSchedule(Toy):
    def restored(self, job, saved):
        return dataclasses.replace(saved, scheduled=0)


@fault("TRN-15", "position", "shuffle", "shuffle-at-epoch-end", "scenarios")
@fault("TRN-44")
class RestartsTheData(Toy):
    def restored(self, job, saved):
        return dataclasses.replace(saved, position=0)


@fault("TRN-15", "accumulate")
class SkipsOneBatchPerStep(Toy):
    def restored(self, job, saved):
        return dataclasses.replace(saved, position=saved.step // job.accumulate)


@fault("TRN-15", "dropout")
class SeedsAgain(Toy):
    def restored(self, job, saved):
        return dataclasses.replace(saved, random=np.random.default_rng(job.seed))


@fault("TRN-16", "interval")
class SavesOnlyBetweenEpochs(Toy):
    def is_saved(self, job, state):
        return state.step % 4 == 0 or state.step == job.steps


@fault("TRN-16", "interval")
class KeepsOneAndSavesOnlyAtTheEnd(Toy):
    capabilities = ("checkpoint",)

    def is_saved(self, job, state):
        return state.step == job.steps


@fault("TRN-16", "rotation-after-resume")
class RotatesOnlyItsOwnFiles(Toy):
    """verl-project/verl#7395"""

    def start(self, job, folder):
        self.found = set(self.files(folder))
        return super().start(job, folder)

    def rotate(self, job, folder):
        for path in set(self.files(folder)[: -(job.keep or 0)]) - self.found:
            path.unlink()


@fault("TRN-17", "every-moment", "killed-writing", raises="is damaged")
class WritesInPlace(Toy):
    def write(self, path, content):
        with path.open("wb", buffering=0) as file:
            file.write(content[:100_000])
            file.write(content[100_000:])


@fault("TRN-17")
@fault("TRN-19", "keeps-the-last")
class MakesRoomFirst(Toy):
    def save(self, job, state, folder):
        for path in self.files(folder):
            path.unlink()
        super().save(job, state, folder)


@fault("TRN-17", "every-moment", "killed-replacing")
class KeepsTheStepInASecondFile(Toy):
    """Each file is replaced atomically, and the pair is not."""

    def save(self, job, state, folder):
        self.write(folder / "0.ckpt", self.encoded(state))
        self.write(folder / "step", str(state.step).encode())

    def newest(self, folder):
        if not (folder / "step").exists():
            return None
        return dataclasses.replace(super().newest(folder), step=int((folder / "step").read_text()))


@fault("TRN-18", "overwritten")
class SkipsTheChecksum(Toy):
    def read(self, path):
        return pickle.loads(path.read_bytes())


@fault("TRN-18", "truncated", "overwritten")
@fault("TRN-48", "truncated")
class TakesTheStepFromTheNameAndGoesOn(Toy):
    def start(self, job, folder):
        try:
            return super().start(job, folder)
        except ValueError:
            return dataclasses.replace(self.new_state(job), step=int(self.files(folder)[-1].stem))


@fault("TRN-18", "other-shape", "broadcast")
@fault("TRN-48", "other-shape", "broadcast")
class LoadsWhatFits(Toy):
    def restored(self, job, saved):
        weights = copy.deepcopy(job.weights)
        for name, values in saved.weights.items():
            with contextlib.suppress(ValueError):
                weights[name][...] = values
        return dataclasses.replace(saved, weights=weights, slots={})


@fault("TRN-19", "blocked", "full", "full-at-the-last-save", "full-async")
class SwallowsAFailedSave(Toy):
    def save(self, job, state, folder):
        with contextlib.suppress(OSError):
            super().save(job, state, folder)


@fault("TRN-19", "full-at-the-last-save")
class LearnsOfAFailedSaveAtTheNext(Toy):
    def train(self, job, folder):
        self.pending = None
        with ThreadPoolExecutor(1) as self.background:
            return super().train(job, folder)

    def save(self, job, state, folder):
        if self.pending:
            self.pending.result()
        self.pending = self.background.submit(super().save, job, copy.deepcopy(state), folder)


@fault("TRN-28")
class NeverLooksForNan(Toy):
    def require_finite(self, *arrays):
        pass


@fault("TRN-28", "saved-overflow")
class LooksOnlyAtTheLoss(Toy):
    def require_finite(self, *arrays):
        super().require_finite(*(array for array in arrays if not np.ndim(array)))


@fault("TRN-41", "resumed-after-the-best")
class ForgetsTheBestScore(Toy):
    def restored(self, job, saved):
        return dataclasses.replace(saved, best=np.inf)


@fault("TRN-41", "one-run", "keep-one", "resumed-before-the-best")
class NeverRaisesTheBar(Toy):
    def save_if_best(self, state, folder, loss):
        super().save_if_best(copy.copy(state), folder, loss)


@fault("TRN-41", "one-run")
class SavesOnlyImprovements(Toy):
    def save_if_best(self, state, folder, loss):
        self.has_improved = loss < state.best
        super().save_if_best(state, folder, loss)

    def is_saved(self, job, state):
        return self.has_improved if job.keep_best else super().is_saved(job, state)


@fault("TRN-41", "resumed-at-the-best")
class SavesBeforeItValidates(Toy):
    def save_if_best(self, state, folder, loss):
        self.score_before = state.best
        super().save_if_best(state, folder, loss)

    def save(self, job, state, folder):
        super().save(job, dataclasses.replace(state, best=self.score_before), folder)


@fault("TRN-12", "after-a-resume")
class CountsToTheEndFromTheResume(Toy):
    def start(self, job, folder):
        state = super().start(job, folder)
        self.first = state.step
        return state

    def is_saved(self, job, state):
        return state.step % job.save_every == 0 or state.step - self.first == job.steps


@fault("TRN-13", "past-the-end")
class StopsOnlyAfterAnUpdate(Toy):
    def start(self, job, folder):
        state = super().start(job, folder)
        self.first = state.step
        return state

    def is_done(self, job, state):
        return state.step == job.steps or state.step > max(job.steps, self.first)


@fault("TRN-13", "moved")
class IndexesAbsolutePaths(Toy):
    def save(self, job, state, folder):
        super().save(job, state, folder)
        self.write(folder / "latest", bytes(self.files(folder)[-1]))

    def newest(self, folder):
        with contextlib.suppress(FileNotFoundError):
            return self.read(Path((folder / "latest").read_text()))


@fault("TRN-14", "killed")
class SavesOnTheWayBeforeTheScheduleMoves(Toy):
    def save(self, job, state, folder):
        scheduled = state.scheduled - (state.step < job.steps)
        super().save(job, dataclasses.replace(state, scheduled=scheduled), folder)


@fault("TRN-17", "every-moment")
class TakesAPartialFileForASaveUnderWay(Toy):
    def save(self, job, state, folder):
        if not any(folder.glob("*.partial")):
            super().save(job, state, folder)


@fault("TRN-19", "full-async")
class NeverAsksTheWriter(Toy):
    def wait_for(self, saves):
        pass


@fault("TRN-45", "async")
class HandsTheWriterTheLiveWeights(Toy):
    def snapshot(self, state):
        return dataclasses.replace(copy.deepcopy(state), weights=state.weights)


@fault("TRN-45", "default")
class AlwaysSavesLiveWeightsInTheBackground(HandsTheWriterTheLiveWeights):
    capabilities = ("checkpoint",)

    def train(self, job, folder):
        return super().train(dataclasses.replace(job, async_save=True), folder)


@fault("TRN-45", "async-optimiser")
class HandsTheWriterTheLiveSlots(Toy):
    def snapshot(self, state):
        return dataclasses.replace(copy.deepcopy(state), slots=state.slots)


@fault("TRN-41", "zero-score")
class TakesAScoreOfZeroForNone(Toy):
    def save_if_best(self, state, folder, loss):
        state.best = state.best or np.inf
        super().save_if_best(state, folder, loss)


@fault("TRN-41", "best-at-the-end")
class CreditsTheScoreToTheLastCheckpoint(Toy):
    def save_if_best(self, state, folder, loss):
        if loss < state.best and (saved := self.newest(folder)):
            state.best = loss
            self.write(folder / "best", self.encoded(saved))


@fault("TRN-47", "later", "overflow")
class KeepsWhatIsNotWorse(Toy):
    def save_if_best(self, state, folder, loss):
        if not loss >= state.best:
            state.best = loss
            self.write(folder / "best", self.encoded(state))


@fault("TRN-13", "copied")
class SortsByTime(Toy):
    def files(self, folder):
        return sorted(super().files(folder), key=lambda path: path.stat().st_mtime_ns)


@fault("TRN-16", "under-the-limit")
class SlicesByANegativeExcess(Toy):
    def rotate(self, job, folder):
        files = self.files(folder)
        for path in files[: len(files) - (job.keep or len(files))]:
            path.unlink()
