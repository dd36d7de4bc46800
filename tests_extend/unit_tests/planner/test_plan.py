import random
import re
import zlib

import pytest
from mega_adapt.patches.pipeline_layers import plan
from mega_adapt.planner import balance, costs

from tests_extend.harness.processes import python

QWEN = """--num-layers 28 --hidden-size 1536 --ffn-hidden-size 8960 --num-attention-heads 12
    --group-query-attention --num-query-groups 2 --swiglu --seq-length 4096 --vocab-size 151936
    --pipeline-model-parallel-size 4"""
DEEPSEEK = """--num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128
    --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --swiglu --seq-length 4096
    --vocab-size 129280 --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 2048
    --moe-shared-expert-intermediate-size 2048 --moe-layer-freq ([0]*3+[1]*58) --mtp-num-layers 1
    --pipeline-model-parallel-size 8"""


def planned(capsys, flags):
    plan.main(flags.split())
    return capsys.readouterr().out


def test_it_draws_both_splits_and_loads_neither_torch_nor_megatron():
    result = python("-X", "importtime", "-m", "mega_adapt", "plan", *QWEN.split(), "--lr", "1")
    assert not re.search(r"\| +(torch|megatron)\b", result.stderr)
    assert "Ignored: --lr" in result.stderr
    even, best = (float(ms) for ms in re.findall(r"predicted step (\S+) ms", result.stdout))
    assert best < 0.9 * even
    bars = re.findall(r"rank \d +(\d+) +(#*H*)", result.stdout)
    assert [int(count) for count, _ in bars] == [7, 7, 7, 7, 8, 8, 8, 4]
    assert max(len(bar) for _, bar in bars[4:]) < len(bars[3][1])


# A run that resumes with `auto` must get the split that it saved under, so these may not change.
@pytest.mark.parametrize(
    ("flags", "split"),
    [
        (QWEN, "[8,8,8,4]"),
        (f"{QWEN} --mtp-num-layers 1", "[9,9,9,1]"),
        (f"{QWEN} --noop-layers 0,1,2", "[10,7,7,4]"),
        (f"{QWEN} --num-virtual-stages-per-pipeline-rank 2", "[[4,4],[4,4],[4,4],[4,0]]"),
        (f"{QWEN} --num-layers-per-virtual-pipeline-stage 4", "[[4,4],[4,4],[4,4],[4,0]]"),
        (DEEPSEEK, "[8,8,8,8,8,8,8,5]"),
    ],
    ids=lambda value: value[-32:],
)
def test_the_flag_to_paste(capsys, flags, split):
    assert planned(capsys, flags).endswith(f'--pipeline-num-transformer-layers "{split}"\n')


def gibibytes(capsys, flags):
    """Of the even split's ranks."""
    return [
        float(n) for n in re.findall(r"(\S+) GiB$", planned(capsys, flags).split("\n\n")[0], re.M)
    ]


SIZES = "--num-layers {} --hidden-size {} --ffn-hidden-size {} --num-attention-heads {}"
SIZES += " --num-query-groups {} --vocab-size {} --seq-length 4096 --micro-batch-size 4"
SIZES += " --swiglu --group-query-attention --pipeline-model-parallel-size 1"
UNTIED = " --untie-embeddings-and-output-weights"
MOE = SIZES.format(4, 2048, 768, 32, 4, 18992) + UNTIED + " --kv-channels 128 --moe-router-topk 8"


@pytest.mark.parametrize(
    ("flags", "measured_mib"),  # the benchmark's five models, on Transformer Engine and an H100
    [
        (SIZES.format(24, 896, 4864, 14, 2, 151936), 28_919),
        (SIZES.format(16, 2048, 8192, 32, 8, 128256), 45_108),
        (SIZES.format(8, 4096, 14336, 32, 8, 32064) + UNTIED, 54_042),
        (MOE + " --num-experts 16", 16_849),
        (MOE + " --num-experts 128", 53_277),
    ],
    ids=lambda value: str(value)[:20],
)
def test_memory_is_close_to_what_was_measured(capsys, flags, measured_mib):
    assert gibibytes(capsys, flags) == [pytest.approx(measured_mib / 1024, rel=0.03)]


def test_an_earlier_stage_holds_one_more_microbatch(capsys):
    small, large = (gibibytes(capsys, f"{QWEN} --micro-batch-size {n}") for n in (1, 2))
    held = [(b - a) / (large[2] - small[2]) * 2 for a, b in zip(small, large, strict=True)]
    assert held[:3] == pytest.approx([4, 3, 2], abs=0.15)


def test_a_stage_that_cannot_fit_the_card_is_named(capsys):
    assert "not fit" not in planned(capsys, QWEN)
    output = planned(capsys, DEEPSEEK)
    assert re.search(r"rank 7 .* GiB  does not fit\n", output)
    assert "The best split does not fit the card" in output
    shared = "--expert-model-parallel-size 64 --use-distributed-optimizer --data-parallel-size 128"
    recomputed = "--recompute-granularity full --recompute-method uniform"
    assert "not fit" not in planned(capsys, f"{DEEPSEEK} {shared} {recomputed}")


def test_auto_chooses_as_the_first_release_did():
    """The digest is of 0.1.0's splits for the same 60 models."""
    draw, chosen = random.Random(0), []
    for _ in range(60):
        layers, hidden = draw.randint(8, 64), 512 * draw.randint(1, 16)
        shape = costs.Shape(
            *(hidden, 3 * hidden**2, hidden, 3 * hidden, draw.random() < 0.5),
            *(draw.randint(30_000, 260_000), 2 ** draw.randint(10, 15)),
            is_moe=[index >= draw.choice((0, 3, 99)) for index in range(layers)],
            experts=64,
            top_k=draw.randint(1, 8),
            expert_ffn=hidden // 2,
            mtp_layers=draw.randint(0, 1),
            recomputed=draw.random() < 0.3,
        )
        chosen.append(
            balance.best_split(costs.predict(shape), draw.randint(2, 4), draw.randint(1, 2))
        )
    assert zlib.crc32(repr(chosen).encode()) == 3877832051


def test_moe_layers_weigh_by_their_active_experts(capsys):
    flags = f"{QWEN} --num-experts 64 --moe-router-topk 4 --moe-layer-freq [0]*14+14*[1]"
    counts = [int(n) for n in re.findall(r"\d+", planned(capsys, flags).splitlines()[-1])]
    assert counts[0] > 2 * counts[2]


def test_a_split_that_interleaves_better_than_autos_is_offered(capsys):
    flags = f"{QWEN} --num-layers 24 --vocab-size 280000 --num-virtual-stages-per-pipeline-rank 3"
    output = planned(capsys, flags)
    steps = dict(re.findall(r"(\w+) split: predicted step (\S+) ms", output))
    assert float(steps["smoother"]) < float(steps["auto"]) < float(steps["even"])
    pasted = planned(capsys, f"{flags} {output.splitlines()[-1]}")
    assert f"your split: predicted step {steps['smoother']} ms" in pasted


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (f"{QWEN} --swiglu False", QWEN.replace("--swiglu", "")),
        (f"{QWEN} --swiglu 'true', --seq-length \"4096\"", QWEN),
        (f"{QWEN} --mtp-num-layers 0 --num-experts 0", QWEN),
        (f"{QWEN} --global-batch-size 4096", QWEN),
        (
            f"{QWEN} --pipeline-num-transformer-layers auto,vocab_size=500000",
            f"{QWEN} --vocab-size 500000",
        ),
    ],
    ids=lambda value: value[-32:],
)
def test_flags_as_people_paste_them(capsys, typed, meant):
    assert planned(capsys, typed) == planned(capsys, meant)


def test_recomputation_that_is_not_modelled_is_named(capsys):
    plan.main(f"{QWEN} --recompute-granularity selective".split())
    assert "Ignored: recomputation" in capsys.readouterr().err


def test_a_typed_split_is_drawn_too(capsys):
    output = planned(capsys, f"{QWEN} --pipeline-num-transformer-layers [1, 9*3]")
    assert re.search(r"your split: predicted step \S+ ms, 0\.\d+ x as fast\n  rank 0 +1 ", output)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (QWEN.replace("--vocab-size", "--vocab"), "--vocab-size is required"),
        (f"{QWEN} --pipeline-model-parallel-size 99999999999", "at most 256 chunks"),
        (f"{QWEN}9999999999 --pipeline-num-transformer-layers [28]", "1 to 4096 chunks"),
        (f"{QWEN} --hidden-size 0", "not a whole number of 1 or more"),
        (f"{QWEN} --num-layers 99999999999", "at most 1024 layers"),
        (f"{QWEN} --num-experts 8 --moe-layer-freq [1]*27", "for all 28 layers"),
        (f"{QWEN} --num-experts 8 --moe-layer-freq [[1]]*28", "as in [0]*3+[1]*58"),
        (f"{QWEN} --moe-layer-freq [1]*9999999999", "at most 1024 layers"),
        (f"{QWEN} --moe-layer-freq exit(3)", "as in [0]*3+[1]*58"),
        (f"{QWEN} --moe-layer-freq []*99999999999999999999999", "at most 1024 layers"),
        (f"{QWEN} --moe-layer-freq={'-' * 100_000}1", "at most 1024 layers"),
        (f"{QWEN} --hidden-size={'-' * 100_000}", "not a whole number"),
        (f"{QWEN} --recompute-method unifrom", "'unifrom' is none of uniform, block"),
        (f"{QWEN} --swiglu maybe", "'maybe' is none of true"),
        (f"{QWEN} --global-batch-size 7 --micro-batch-size 2", "times a whole number"),
        (f"{QWEN} --global-batch-size 6 --num-virtual-stages-per-pipeline-rank 2", "multiple of 4"),
    ],
    ids=lambda value: value[-32:],
)
def test_bad_flags_name_the_cause(capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        plan.main(flags.split())
    error = capsys.readouterr().err
    assert cause in error
    assert len(error) < 500
