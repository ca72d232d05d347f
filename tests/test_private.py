"""What adamite assumes of torch's private Python API."""

import torch

from adamite.torch.compat import internals


def test_only_plain_memory_is_addressable():
    plain = torch.ones(2, dtype=torch.complex64)
    assert all(map(internals.is_addressable, (plain, torch.nn.Parameter(plain))))
    others = [plain.conj(), plain.conj().imag, plain.to("meta"), plain.to_sparse()]
    others += [torch._efficientzerotensor(2), plain.as_subclass(type("Sub", (torch.Tensor,), {}))]
    assert not any(map(internals.is_addressable, others))
    seen = []
    torch.vmap(lambda x: seen.append(internals.is_addressable(x)) or x)(plain)
    assert seen == [False]
