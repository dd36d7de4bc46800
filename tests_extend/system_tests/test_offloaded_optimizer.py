"""Megatron's training loop with flags that its checks tie to Transformer Engine."""

import pytest

from tests_extend.system_tests.test_pretrain import HAS_TE, RELEASE, train

PLAIN = "--bf16", "--use-distributed-optimizer", "--num-layers", 2
OFFLOADED = """
--optimizer-cpu-offload --use-precision-aware-optimizer
--cross-entropy-loss-fusion --cross-entropy-fusion-impl te
"""


@pytest.mark.slow
@pytest.mark.skipif(HAS_TE or RELEASE < (0, 21), reason="it is for a pip install of 0.21")
def test_it_follows_the_usual_optimizer_and_resumes(tmp_path):
    expected, _, _ = train(tmp_path, 4, *PLAIN)
    flags = *PLAIN, *OFFLOADED.split()
    found, _, _ = train(tmp_path, 4, *flags, "--save", tmp_path / "saved")
    resumed, _, _ = train(tmp_path, 4, *flags, "--load", tmp_path / "saved", "--ckpt-step", 2)
    assert expected[4][0] < expected[1][0] - 0.3
    for step in 3, 4:
        assert found[step] == pytest.approx(expected[step], rel=5e-3)
        assert resumed[step] == pytest.approx(found[step], rel=1e-3)
