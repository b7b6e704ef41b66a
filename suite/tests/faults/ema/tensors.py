import itertools

import torch

from faults.ema import ONE_SCHEDULE, PerTensor, fault
from mlconform.contracts.ema import Conventions
from mlconform_reference.ema import ModelEma


@fault("EMA-07", "many")
class LosesTheTensorsPastOneLaunch(PerTensor):
    def pairs(self, tensors):
        return super().pairs(tensors)[:110]


@fault("EMA-07", "odd-shapes")
class SkipsScalars(PerTensor):
    def pairs(self, tensors):
        return [pair for pair in super().pairs(tensors) if pair[0].dim()]


@fault("EMA-07", "large")
class LosesTheLastChunksRemainder(PerTensor):
    def blend_floats(self, average, live, decay):
        whole = slice(len(average) // 65536 * 65536 or None)
        super().blend_floats(average[whole], live[whole], decay)


@fault("EMA-36", "frozen", **ONE_SCHEDULE)
@fault("EMA-07", "frozen")
class PairsAllAveragesWithTrainableWeights(PerTensor):
    def pairs(self, tensors):
        trainable = [tensor for tensor in tensors if tensor.requires_grad]
        return list(zip(self._average.values(), trainable, strict=False))


@fault("EMA-07", "similar-names", **ONE_SCHEDULE)
class RemovesTheDotsFromNames(PerTensor):
    def pairs(self, tensors):
        short = (name.replace(".", "") for name in self._average)
        return dict(zip(short, super().pairs(tensors), strict=True)).values()


@fault(
    "EMA-36",
    "unfrozen",
    **ONE_SCHEDULE,
    conventions=Conventions(frozen="kept", float_buffers="averaged"),
)
class ListsTheTrainableParametersOnce(PerTensor):
    def pairs(self, tensors):
        trainable = vars(self).setdefault("trainable", [each.requires_grad for each in tensors])
        return itertools.compress(super().pairs(tensors), trainable)


@fault("EMA-08")
class WalksTheStateDict(PerTensor):
    def pairs(self, tensors):
        return list(zip(self.average().values(), tensors, strict=True))


@fault("EMA-08")
class StopsAtASecondName(PerTensor):
    def pairs(self, tensors):
        names = self._tensors.names
        stop = min(map(names.index, self._first_names), default=len(names))
        return super().pairs(tensors)[:stop]


@fault("EMA-08", "buffer")
class DeduplicatesOnlyParameters(PerTensor):
    def pairs(self, tensors):
        average, aliases = self.average(), self._first_names.keys() & self._tensors.buffer_names
        live = self._model.state_dict()
        return super().pairs(tensors) + [(average[name], live[name]) for name in aliases]


@fault("EMA-09")
class WalksOnlyParameters(PerTensor):
    def pairs(self, tensors):
        return [pair for pair in super().pairs(tensors) if isinstance(pair[1], torch.nn.Parameter)]


@fault("EMA-36", "replaced", **ONE_SCHEDULE)
@fault("EMA-09", "rebound")
class CachesTheLiveTensors(PerTensor):
    def pairs(self, tensors):
        return vars(self).setdefault("cached", super().pairs(tensors))


@fault("EMA-09", "large")
class TakesALargeBufferForACache(PerTensor):
    def pairs(self, tensors):
        return [
            (average, live)
            for average, live in super().pairs(tensors)
            if isinstance(live, torch.nn.Parameter) or live.numel() < 2**20
        ]


BLENDS_INTEGERS = Conventions(float_buffers="averaged", other_buffers="averaged")


@fault("EMA-10", "values-held", conventions=BLENDS_INTEGERS)
class BlendsIntegersAndSaysSo(PerTensor):
    def blend_others(self, average, live, decay):
        average.copy_(decay * average + (1 - decay) * live)


@fault("EMA-10", "values-held")
class PassesIntegersThroughFloat32(PerTensor):
    def blend_others(self, average, live, decay):
        average.copy_(live.float())


@fault("EMA-10", "policy")
class LeavesIntegersAlone(PerTensor):
    def blend_others(self, average, live, decay):
        pass


@fault("EMA-40", **ONE_SCHEDULE)
@fault("EMA-11")
class LerpsEverything(PerTensor):
    def blend_floats(self, average, live, decay):
        average.lerp_(live, 1 - decay)


@fault("EMA-12")
class TakesComplexForIntegers(PerTensor):
    def is_float(self, tensor):
        return tensor.is_floating_point()


@fault("EMA-12")
class DropsTheImaginaryPart(PerTensor):
    def blend_floats(self, average, live, decay):
        average.copy_(average.real.lerp(live.real, 1 - decay))


@fault("EMA-13", "transposed", "channels_last")
class UpdatesAReshapedCopy(PerTensor):
    def blend_floats(self, average, live, decay):
        average.reshape(-1).lerp_(live.reshape(-1), 1 - decay)


@fault("EMA-13", "strided")
class ReadsTheStorageAsIfDense(PerTensor):
    def blend_floats(self, average, live, decay):
        average.lerp_(live.as_strided(average.shape, average.stride()), 1 - decay)


@fault("EMA-13", "float64", "bfloat16", "float16")
class UpdatesOnlyTheFirstDtypesGroup(PerTensor):
    def pairs(self, tensors):
        return [pair for pair in super().pairs(tensors) if pair[1].dtype == tensors[0].dtype]


@fault("EMA-14")
class AveragesInTheWeightsDtype(ModelEma):
    """d8ahazard/sd_dreambooth_extension#1417"""

    def update(self):
        super().update()
        for name, live in self._model.named_parameters():
            self._average[name].copy_(self._average[name].to(live.dtype))


@fault("EMA-14", "float16")
class RoundsEachProductToHalf(PerTensor):
    """Its errors happen to cancel in the mean on the way up from 1."""

    def blend(self, tensors, decay):
        for average, live in self.pairs(tensors):
            average.copy_(decay * average.to(live.dtype) + (1 - decay) * live)
