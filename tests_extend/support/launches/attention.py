from unittest import mock

import torch
from mega_adapt.kernels.attention import in_triton


def launch():
    query, key = (torch.empty(256, 2, heads, 128, dtype=torch.bfloat16) for heads in (16, 4))
    hidden = torch.empty(2, 256, 256, dtype=torch.bool)
    given = query, key, key, in_triton.spans_of(hidden), hidden
    output, lse = in_triton.forward(*given, 0.1)
    in_triton.backward(*given, output, lse, output, 0.1)
    given = *given[:-1], None
    with mock.patch.object(in_triton, "is_hopper", return_value=True):
        in_triton.backward(*given, *in_triton.forward(*given, 0.1), output, 0.1)
