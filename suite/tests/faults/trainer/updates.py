import dataclasses

import numpy as np

from faults.trainer import fault
from mlconform.contracts.trainer import Conventions
from toys.trainer import Toy, bfloat16


def scaled(gradients, factor):
    return {name: factor * each for name, each in gradients.items()}


@fault("TRN-01")
class StopsOneLate(Toy):
    def is_done(self, job, state):
        return state.step > job.steps


@fault("TRN-01", "short-last-loop", "one-short-loop")
class RunsWholeLoopsAndReportsTheTarget(Toy):
    def is_done(self, job, state):
        return state.step >= job.steps and state.step % job.steps_per_loop == 0

    def train(self, job, folder):
        return dataclasses.replace(super().train(job, folder), step=job.steps)


@fault("TRN-01", "whole-loops")
class CountsLoops(Toy):
    def train(self, job, folder):
        return dataclasses.replace(super().train(job, folder), step=job.steps // job.steps_per_loop)


@fault("TRN-02", "sgd", "momentum")
class SumsOverTheBatch(Toy):
    def mean(self, job, parts):
        return scaled(super().mean(job, parts), job.batch_size)


@fault("TRN-02", "momentum")
class UsesNesterov(Toy):
    def direction(self, rule, slots, gradient, step):
        velocity = super().direction(rule, slots, gradient, step)
        return gradient + getattr(rule, "momentum", 0) * velocity


@fault("TRN-02", "adam")
class CorrectsTheBiasOneStepAhead(Toy):
    def direction(self, rule, slots, gradient, step):
        return super().direction(rule, slots, gradient, step + 1)


@fault("TRN-03")
class StepsTheScheduleFirst(Toy):
    def rate(self, job, state):
        return job.rate_at(state.scheduled + 1)


@fault("TRN-03", "loops")
class SetsTheRateOncePerLoop(Toy):
    def rate(self, job, state):
        return job.rate_at(state.scheduled - state.scheduled % job.steps_per_loop)


@fault("TRN-03", "accumulate")
class SchedulesMicroBatches(Toy):
    def rate(self, job, state):
        return job.rate_at(min(state.scheduled * job.accumulate, job.steps))


@fault("TRN-04")
class NeverResetsTheMean(Toy):
    conventions = Conventions(reported_loss="window")

    def reported(self, job, state, losses):
        return np.mean(losses)


@fault("TRN-04", "replicas")
class ReportsTheFirstReplica(Toy):
    def loss(self, job, parts):
        return super().loss(job, parts[:1])


@fault("TRN-04", "interval")
class ReportsOnlyTheEnd(Toy):
    def train(self, job, folder):
        return super().train(dataclasses.replace(job, log_every=job.steps), folder)


@fault("TRN-05")
class PenalisesTheBias(Toy):
    def penalised(self, job, state, gradients):
        return {name: each + job.l2 * state.weights[name] for name, each in gradients.items()}


@fault("TRN-05", "accumulate", "replicas")
class PenalisesEachPart(Toy):
    def penalised(self, job, state, gradients):
        often = dataclasses.replace(job, l2=job.l2 * job.replicas * job.accumulate)
        return super().penalised(often, state, gradients)


@fault("TRN-06")
class ClipsEachTensor(Toy):
    def clipped(self, job, gradients):
        return {n: Toy.clipped(self, job, {n: each})[n] for n, each in gradients.items()}


@fault("TRN-06")
class ScalesSmallGradientsUp(Toy):
    def clipped(self, job, gradients):
        return super().clipped(job, scaled(gradients, 1e3 if job.clip else 1))


@fault("TRN-06", "accumulate", "replicas")
class ClipsEachPart(Toy):
    def mean(self, job, parts):
        own = [self.clipped(job, Toy.mean(self, job, [part])) for part in parts]
        return {name: np.mean([each[name] for each in own], axis=0) for name in job.weights}


@fault("TRN-07", "sgd", "short-window")
class DoesNotDivideTheSum(Toy):
    def mean(self, job, parts):
        return scaled(super().mean(job, parts), job.accumulate)


@fault("TRN-07")
class KeepsOnlyTheLastMicroBatch(Toy):
    def update(self, job, state, window):
        return super().update(job, state, window[-1:])


@fault("TRN-07", "short-window")
class DividesAShortWindowByK(Toy):
    conventions = Conventions(short_window="averaged")

    def mean(self, job, parts):
        return scaled(super().mean(job, parts), len(parts) / job.accumulate)


@fault("TRN-26", "sgd", "accumulate")
class SumsTheReplicasMeans(Toy):
    def mean(self, job, parts):
        return scaled(super().mean(job, parts), job.replicas)


@fault("TRN-26")
class NeverExchangesGradients(Toy):
    def mean(self, job, parts):
        return super().mean(job, parts[:: job.replicas])


@fault("TRN-38", "small-updates")
class CastsTheWeights(Toy):
    def descend(self, job, state, gradients):
        super().descend(job, state, gradients)
        if job.precision == "bfloat16":
            state.weights = {name: bfloat16(each) for name, each in state.weights.items()}


@fault("TRN-38")
class LeavesTheLossScaleIn(Toy):
    def mean(self, job, parts):
        return scaled(super().mean(job, parts), 2 if job.precision == "bfloat16" else 1)


@fault("TRN-39", "new", "resumed")
class TakesAGpuUnasked(Toy):
    def train(self, job, folder):
        return dataclasses.replace(super().train(job, folder), devices={"gpu"})


@fault("TRN-39", "new", "resumed", "evaluation")
class FallsBackToTheCpu(Toy):
    devices = ("gpu",)

    def why_absent(self, device):
        return None


@fault("TRN-40", "accumulate", "replicas")
class AveragesThePartsMeans(Toy):
    def mean(self, job, parts):
        own = [Toy.mean(self, job, [part]) for part in parts]
        return {name: np.mean([each[name] for each in own], axis=0) for name in job.weights}


@fault("TRN-40")
class CountsMaskedTargets(Toy):
    def part(self, job, state, examples, rows):
        part = super().part(job, state, examples, rows)
        return dataclasses.replace(part, targets=part.logits.size)


@fault("TRN-04", "accumulate")
class LogsTheLossThatItDivided(Toy):
    def update(self, job, state, window):
        return super().update(job, state, window) / job.accumulate
