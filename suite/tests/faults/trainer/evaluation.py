import numpy as np

from faults.trainer import fault
from toys.trainer import Toy


@fault("TRN-20", "remainder", "under-one-batch", "iterable")
class FillsTheLastBatchWithRepeats(Toy):
    def validation_batches(self, job):
        return [np.resize(b, job.validation_batch_size) for b in super().validation_batches(job)]


@fault("TRN-20", "whole-batches", "remainder", "long", "during-training")
class StopsOneBatchEarly(Toy):
    def validation_batches(self, job):
        batches = super().validation_batches(job)
        return batches[:-1] or batches


@fault("TRN-20", "long")
class CapsTheStepsByDefault(Toy):
    def validation_batches(self, job):
        return super().validation_batches(job)[:1000]


@fault("TRN-20", "during-training")
class KeepsTheTotals(Toy):
    def new_state(self, job):
        self.seen = []
        return super().new_state(job)

    def validation_loss(self, job, parts):
        self.seen += parts
        return self.loss(job, self.seen)


@fault("TRN-21", "loss")
@fault("TRN-27", "uneven")
@fault("TRN-40", "evaluation")
class TakesAMeanOfMeans(Toy):
    def validation_loss(self, job, parts):
        return np.mean([self.loss(job, [part]) for part in parts])


@fault("TRN-21", "ranking")
class RanksBatchByBatch(Toy):
    def metrics(self, job, state):
        def of(rows):
            part = self.part(job, state, job.validation, rows)
            return self.ranking(part.logits, job.validation.labels[rows] > 0)["gap"]

        gaps = list(map(of, self.validation_batches(job)))
        return super().metrics(job, state) | {"gap": np.mean(gaps)}


@fault("TRN-22")
class KeepsTheSumsAndResetsTheCount(Toy):
    def new_state(self, job):
        self.sums = {}
        return super().new_state(job)

    def metrics(self, job, state):
        self.sums = {k: self.sums.get(k, 0) + v for k, v in super().metrics(job, state).items()}
        return self.sums


@fault("TRN-23", "weights")
class DecaysTheWeightsInEveryPass(Toy):
    def metrics(self, job, state):
        state.weights["kernel"] *= 1 - job.l2 * job.rate
        return super().metrics(job, state)


@fault("TRN-23", "dropout-off")
class StaysInTrainingMode(Toy):
    def switch(self, state, training):
        pass


@fault("TRN-23", "dropout-back-on")
class StaysInInferenceMode(Toy):
    def switch(self, state, training):
        state.training = False


@fault("TRN-24", "none")
class RestoresOrInitialises(Toy):
    def evaluate_checkpoint(self, job, folder):
        return self.metrics(job, self.start(job, folder))


@fault("TRN-25", "map", "gap")
class CountsOnlyRetrievedPositives(Toy):
    def precision(self, scores, hits, positives):
        return super().precision(scores, hits, hits.sum())


@fault("TRN-25", "map")
class LeavesOutEmptyClasses(Toy):
    def ranking(self, scores, truth):
        metrics = super().ranking(scores, truth)
        return metrics | {"map": metrics["map"] / truth.any(axis=0).mean()}


@fault("TRN-25", "perr")
class SeesOnlyTheTwentyBest(Toy):
    def ranking(self, scores, truth):
        places, counts = np.argsort(np.argsort(-scores)), truth.sum(1)
        hits = truth & (places < np.minimum(counts, 20)[:, None])
        return super().ranking(scores, truth) | {"perr": np.mean(hits.sum(1) / counts.clip(1))}


@fault("TRN-25", "hit_at_one")
class ComparesWithTheFirstLabel(Toy):
    def ranking(self, scores, truth):
        accuracy = np.mean(scores.argmax(1) == truth.argmax(1))
        return super().ranking(scores, truth) | {"hit_at_one": accuracy}


@fault("TRN-25", "sparse")
class KeepsClassesInAByte(Toy):
    def ranking(self, scores, truth):
        best = scores.argmax(1).astype(np.uint8)
        accuracy = truth[np.arange(len(truth)), best].mean()
        return super().ranking(scores, truth) | {"hit_at_one": accuracy}


@fault("TRN-27")
class CountsOnlyTheFirstReplica(Toy):
    def validation_shares(self, job):
        return [self.shares(job, batch)[0] for batch in self.validation_batches(job)]


@fault("TRN-27", "uneven", "idle-replica", "ranking")
class PadsToTheReplicas(Toy):
    def shares(self, job, batch):
        return super().shares(job, np.resize(batch, len(batch) + len(batch) % job.replicas))


@fault("TRN-23", "dropout-off-in-training", "dropout-off-in-a-checkpoint")
class SwitchesModeOnlyInEvaluate(Toy):
    is_alone = False

    def switch(self, state, training):
        if self.is_alone:
            super().switch(state, training)

    def evaluate(self, job, times):
        self.is_alone = True
        try:
            return super().evaluate(job, times)
        finally:
            self.is_alone = False


@fault("TRN-46", "evaluation", "evaluation-replicas", "during-training")
class AveragesWithoutTheNans(Toy):
    def validation_loss(self, job, parts):
        return self.loss(job, [part for part in parts if not np.isnan(part.loss)])


@fault("TRN-46", "every-step", "interval")
class LogsTheMeanInPlaceOfANan(Toy):
    def require_finite(self, *arrays):
        pass

    def reported(self, job, state, losses):
        return super().reported(job, state, [loss for loss in losses if np.isfinite(loss)])


@fault("TRN-46", "every-step")
class SkipsANanAndLogsZero(Toy):
    def descend(self, job, state, gradients):
        if np.isfinite(gradients["bias"]).all():
            super().descend(job, state, gradients)

    def update(self, job, state, window):
        return np.nan_to_num(super().update(job, state, window))


@fault("TRN-25", "one-video")
class RanksAllClassesButOne(Toy):
    def ranking(self, scores, truth):
        best = np.argsort(np.argsort(-scores)) < min(20, scores.shape[1] - 1)
        gap = self.precision(scores[best], truth[best], truth.sum())
        return super().ranking(scores, truth) | {"gap": gap}
