"""Bytes that compress as a trained model's do."""

import numpy


def weights(size, kind="bf16", seed=0):
    """Return `size` bytes of normal random numbers with a deviation of 0.02."""
    numbers = numpy.random.default_rng(seed).standard_normal(size // 2 + 1, numpy.float32) * 0.02
    top = numbers.view(numpy.uint32) >> 16
    forms = {
        "bf16": lambda: top.astype(numpy.uint16),
        "fp16": lambda: numbers.astype(numpy.float16),
        "fp32": lambda: numbers,
        "bf16 as fp16": lambda: (top << 16).view(numpy.float32).astype(numpy.float16),
        "bf16 as fp32": lambda: top << 16,
        "fp16 as fp32": lambda: numbers.astype(numpy.float16).astype(numpy.float32),
    }
    return forms[kind]().tobytes()[:size]
