"""Spectrograms and their cepstra."""

from support.generators import Sketch, generator, pick


@generator("AudioSpectrogram")
def spectrogram(op, rng):
    window, stride = pick(rng, 2, 3, 16, 30, 480), int(pick(rng, 1, 7, 160, 600))
    samples, channels = window + int(rng.integers(0, 700)), int(rng.integers(1, 4))
    options = {"window_size": window, "stride": stride, "magnitude_squared": pick(rng, False, True)}
    g = Sketch(rng)
    g.custom(op, [g.feed([samples, channels])], [g.output([-1, -1, -1])], options)
    return g.case(note=str(options))


@generator("Mfcc")
def mfcc(op, rng):
    g, bands = Sketch(rng), pick(rng, 1, 13, 40)
    shape = [*rng.integers(1, 5, 2).tolist(), pick(rng, 2, 17, 257, 513)]
    options = {
        "lower_frequency_limit": pick(rng, 0, 20, 125.7),
        "upper_frequency_limit": pick(rng, 3800.5, 4000, 7600),
        "filterbank_channel_count": bands,
        "dct_coefficient_count": int(rng.integers(1, bands + 1)),
    }
    power = rng.normal(size=shape) ** 2 * (rng.random(shape) < pick(rng, 0.1, 1))
    rate = pick(rng, 8000, 16000, 44100)
    source = pick(rng, lambda: g.constant([rate]), lambda: g.feed([1], "int32", values=rate))
    g.custom(op, [g.feed(shape, values=power), source()], [g.output([-1, -1, -1])], options)
    return g.case(note=f"{options} {rate}")
