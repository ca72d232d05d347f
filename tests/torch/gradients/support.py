"""Ways to give a parameter an 8-bit gradient, and to read its bytes by the manual's description."""

import torch
from torch import nn

from adamite.torch import AdamW

SHAPE = (130, 64)


def random(seed, shape=SHAPE, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def deliver(param, gradient):
    param.backward(gradient.clone())


def narrowed(*gradients, **options):
    """A parameter that has been given these gradients, and its optimizer."""
    param = nn.Parameter(random(99, gradients[0].shape, gradients[0].dtype))
    optimizer = AdamW([param], grad_bits=8, **options)
    for gradient in gradients:
        deliver(param, gradient)
    return param, optimizer


def is_narrow(gradient):
    return hasattr(gradient, "stored")


def exact(gradient):
    """Each code times its block's scale, which a float32 holds exactly. All must be finite."""
    codes, scales = gradient.stored
    assert (codes.dtype, scales.dtype) == (torch.int8, torch.bfloat16)
    assert -126 <= codes.min() <= codes.max() <= 126
    return codes.float() * scales.float().repeat_interleave(32, -1)


def gap(values):
    """The most that one rounding can move each value: 1/125 of its block's largest."""
    largest = values.double().abs().unflatten(-1, (-1, 32)).amax(-1)
    return largest.repeat_interleave(32, -1) / 125


def assert_near(gradient, expected, roundings=1):
    error = (exact(gradient).double() - expected.double()).abs()
    assert (error <= roundings * gap(expected)).all()


def language_model(dtype=torch.float32):
    """Its embedding is tied to its last layer."""
    torch.manual_seed(0)
    layers = nn.Embedding(70, 64), nn.Linear(64, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, 64)
    model = nn.Sequential(*layers, nn.Linear(64, 70))
    nn.init.normal_(model[0].weight, std=0.1)
    model[-1].weight = model[0].weight
    return model.to(dtype)


def loss_of(model, seed):
    tokens = torch.randint(70, (48,), generator=torch.Generator().manual_seed(seed))
    return nn.functional.cross_entropy(model(tokens).float(), (3 * tokens + 1) % 70)
