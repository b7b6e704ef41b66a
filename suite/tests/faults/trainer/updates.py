import dataclasses

import numpy as np

from faults.trainer import fault
from mlconform.contracts.trainer import Conventions
from toys.trainer import Toy, bfloat16


def scaled(gradients, factor):
    return {name: factor * each for name, each in gradients.items()}


@fault("TRN-01", "single-steps", "whole-loops", "short-last-loop", "one-short-loop")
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


@fault("TRN-06", "one-batch", "accumulate", "replicas")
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


@fault("TRN-38", "small-updates", "large-updates")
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


@fault("TRN-40", "accumulate", "replicas", "tokens")
class AveragesThePartsMeans(Toy):
    def mean(self, job, parts):
        own = [Toy.mean(self, job, [part]) for part in parts]
        return {name: np.mean([each[name] for each in own], axis=0) for name in own[0]}


@fault("TRN-40")
class CountsMaskedTargets(Toy):
    def part(self, job, state, examples, rows):
        part = super().part(job, state, examples, rows)
        return dataclasses.replace(part, targets=part.logits.size)


@fault("TRN-04", "accumulate")
class LogsTheLossThatItDivided(Toy):
    def update(self, job, state, window):
        return super().update(job, state, window) / job.accumulate


@fault("TRN-01", "epochs", "epochs-accumulate")
class RoundsTheEpochDown(Toy):
    def last_step(self, job):
        per_epoch = len(job.train) // (job.batch_size * job.accumulate)
        return job.epochs * per_epoch if job.epochs else job.steps


@fault("TRN-38", "saved")
class SavesTheLowPrecisionCopy(Toy):
    def encoded(self, state):
        weights = {name: bfloat16(each) for name, each in state.weights.items()}
        return super().encoded(dataclasses.replace(state, weights=weights))


@fault("TRN-50")
class DecaysTheBias(Toy):
    def decay(self, job, state, name):
        return super().decay(job, state, "kernel")


@fault("TRN-50", "schedule")
class DecaysAtTheFirstRate(Toy):
    def decay(self, job, state, name):
        return super().decay(job, dataclasses.replace(state, scheduled=0), name)


@fault("TRN-51")
class WarmsUpToItsOwnDefault(Toy):
    def rate(self, job, state):
        return super().rate(dataclasses.replace(job, rate=1e-3) if job.warmup else job, state)


@fault("TRN-52", "sgd", "adamw")
class UpdatesOnlyTheOutputLayer(Toy):
    def tied(self, as_input, as_output):
        return {"embedding": as_output}


@fault("TRN-52", "adamw")
class HandsTheBufferToTheOptimiser(Toy):
    def tied(self, as_input, as_output):
        return super().tied(as_input, as_output) | {"positions": 0.0}


@fault("TRN-52", "resumed", "evaluated")
class SavesNoBuffer(Toy):
    def restored(self, job, saved):
        buffers = {name: job.weights[name] for name in job.weights.keys() & {"positions"}}
        return dataclasses.replace(saved, weights=saved.weights | buffers)


@fault("TRN-52", "resumed")
class UntiesWhenItLoads(Toy):
    def restored(self, job, saved):
        saved.output = saved.weights.get("embedding")
        return saved

    def output_layer(self, state):
        return getattr(state, "output", state.weights["embedding"])


@fault("TRN-53", "exact", "clip")
class UnscalesTwice(Toy):
    def unscaled(self, job, state, gradients):
        return scaled(super().unscaled(job, state, gradients), 1 / state.scale)


@fault("TRN-53", "clip")
class ClipsBeforeItUnscales(Toy):
    """rwth-i6/returnn#1595"""

    def clipped(self, job, gradients):
        scale = job.loss_scale or 1
        return scaled(super().clipped(job, scaled(gradients, scale)), 1 / scale)


@fault("TRN-53", "overflow")
class LetsAdamCountASkippedUpdate(Toy):
    def skip(self, job, state):
        state.scale /= 2


@fault("TRN-53", "overflow", "overflow-accumulate")
class NeverLowersTheScale(Toy):
    def skip(self, job, state):
        state.skipped += 1


@fault("TRN-53", "resumed")
class StartsTheScaleAgain(Toy):
    def restored(self, job, saved):
        return dataclasses.replace(saved, scale=job.loss_scale)


@fault("TRN-03", "groups")
@fault("TRN-51", "plateau-groups")
class SchedulesEveryGroupLikeTheFirst(Toy):
    """deepspeedai/DeepSpeed#8171"""

    def group_factor(self, job, name):
        return 1 if job.warmup or job.schedule else super().group_factor(job, name)


@fault("TRN-53", "static")
class KeepsTheFixedScaleInTheGradient(Toy):
    def mean(self, job, parts):
        return scaled(super().mean(job, parts), job.static_loss_scale or 1)


@fault("TRN-53", "static-and-dynamic")
class RemovesAFixedScaleThatItNeverApplied(Toy):
    """keras-team/keras#21233"""

    def unscaled(self, job, state, gradients):
        return scaled(super().unscaled(job, state, gradients), 1 / (job.static_loss_scale or 1))
