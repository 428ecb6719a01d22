"""Softmax over each pixel's channels, as a tile leaves the cache."""

import math

from patchsweep.kernels.activations import exp, log
from patchsweep.kernels.codelet import codelet
from patchsweep.kernels.moves import load_parameters
from patchsweep.kernels.vector import VECTOR_BYTES, Emitter, Int, Variable, Vector


@codelet
def softmax(
    emit: Emitter, tile: Int, count: Int, parameters: Int, target: Int, points: Int, *, vectors: int, activation: str
) -> None:
    """As `scatter`, for "softmax" and "log_softmax". The first parameter is 1 in the lanes that hold a channel."""
    pitch = vectors * VECTOR_BYTES
    with emit.loop(count) as point, emit.when(points.entry(point) > -1):
        pixel, to = tile + point * pitch, target + points.entry(point)
        largest, total = Variable(emit.vector(-math.inf)), Variable(emit.vector(0.0))

        def logits(channel: Int) -> Vector:
            scale, shift, is_channel, _ = load_parameters(parameters, channel)
            return (is_channel > 0).choose((pixel + channel).load().fma(scale, shift), -math.inf)

        with emit.loop(pitch, VECTOR_BYTES) as channel:
            largest.value = largest.value.at_least(logits(channel))
        peak = largest.value.total(Vector.at_least)
        with emit.loop(pitch, VECTOR_BYTES) as channel:
            total.value += exp(logits(channel) - peak)
        whole = total.value.total()
        with emit.loop(pitch, VECTOR_BYTES) as channel:
            shifted = logits(channel) - peak
            result = exp(shifted) / whole if activation == "softmax" else shifted - log(whole)
            (to + channel).store((load_parameters(parameters, channel)[2] > 0).choose(result, 0.0))
