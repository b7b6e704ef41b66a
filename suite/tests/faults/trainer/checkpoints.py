import contextlib
import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from faults.trainer import fault
from toys.trainer import Toy


@fault("TRN-12", "off-the-interval", "before-the-interval")
class SavesOnlyAtTheInterval(Toy):
    def is_saved(self, job, state):
        return state.step % job.save_every == 0


@fault("TRN-12")
class SavesTheWeightsFromBeforeTheUpdate(Toy):
    def update(self, job, state, window):
        self.before = copy.deepcopy(state.weights)
        return super().update(job, state, window)

    def encoded(self, state):
        return super().encoded(dataclasses.replace(state, weights=self.before))


@fault("TRN-13")
class RestartsTheCount(Toy):
    def restored(self, job, saved):
        return dataclasses.replace(saved, step=0)


@fault("TRN-13", "continued")
@fault("TRN-16", "rotation", "rotation-after-resume")
@fault("TRN-24", "newest")
class SortsAsText(Toy):
    def files(self, folder):
        return sorted(folder.glob("*.ckpt"))


@fault("TRN-13", "finished")
class RestoresThroughHalfPrecision(Toy):
    def restored(self, job, saved):
        weights = {name: np.float32(np.float16(each)) for name, each in saved.weights.items()}
        return dataclasses.replace(saved, weights=weights)


@fault("TRN-14", "momentum", "adam")
class ForgetsTheSlots(Toy):
    def restored(self, job, saved):
        return dataclasses.replace(saved, slots={})


@fault("TRN-14", "schedule")
class RestartsTheSchedule(Toy):
    def restored(self, job, saved):
        return dataclasses.replace(saved, scheduled=0)


@fault("TRN-15", "position", "shuffle", "shuffle-at-epoch-end")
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
class TakesTheStepFromTheNameAndGoesOn(Toy):
    def start(self, job, folder):
        try:
            return super().start(job, folder)
        except ValueError:
            return dataclasses.replace(self.new_state(job), step=int(self.files(folder)[-1].stem))


@fault("TRN-18", "other-shape", "broadcast")
class LoadsWhatFits(Toy):
    def restored(self, job, saved):
        weights = copy.deepcopy(job.weights)
        for name, values in saved.weights.items():
            with contextlib.suppress(ValueError):
                weights[name][...] = values
        return dataclasses.replace(saved, weights=weights, slots={})


@fault("TRN-19")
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


@fault("TRN-41")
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
