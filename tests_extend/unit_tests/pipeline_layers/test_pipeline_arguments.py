"""Our two flags, through Megatron's own parse_args and validate_args."""

import functools
import inspect
import os
import re
import sys
from types import SimpleNamespace
from unittest import mock

import mega_adapt
import pytest
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

from tests_extend.commons import as_arrays, initialize_model_parallel, status_of
from tests_extend.harness.launcher import run_on_ranks
from tests_extend.support.pipelines import Pipeline, assert_same_steps, small_config
from tests_extend.unit_tests.common import DistributedTest

arguments = pytest.importorskip("megatron.training.arguments")

SPLIT = "--pipeline-num-transformer-layers"
MATRIX = [[0, 1], [1, 1], [1, 1], [3, 0]]
MODEL = """--num-layers 8 --hidden-size 16 --num-attention-heads 2 --seq-length 8
    --max-position-embeddings 8 --micro-batch-size 2 --position-embedding-type rope
    --hidden-dropout 0 --attention-dropout 0 --transformer-impl local --no-persist-layer-norm
    --no-masked-softmax-fusion --no-rope-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion
    --no-gradient-accumulation-fusion --tokenizer-type NullTokenizer --vocab-size 95
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 4"""


# Megatron reads its configs' source for the help texts at each parse, which is most of the time.
source_of = functools.cache(inspect.getsource)


def parsed(flags=""):
    words = ["train.py", *MODEL.split(), *flags.split()]
    with mock.patch.object(sys, "argv", words), mock.patch("inspect.getsource", source_of):
        args = arguments.parse_args()
    args.world_size = 8
    return args


def validated(args, **keywords):
    with mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1"):
        assert arguments.validate_args(args, **keywords) is args
    return args


def test_they_have_their_own_heading_in_help(capsys):
    # No text is expanded, as a bare % in one of Megatron's makes 0.19's --help raise.
    verbatim = mock.patch("argparse.HelpFormatter._expand_help", lambda _, action: action.help)
    with verbatim, pytest.raises(SystemExit):
        parsed("--help")
    section = capsys.readouterr().out.partition("\nmega_adapt:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^  (--\S+)", section, re.M) == [SPLIT, "--noop-layers"]
    assert "%" not in section


def test_without_them_the_arguments_are_stocks():
    flags = "--num-layers-per-virtual-pipeline-stage 1"
    stock = parsed(flags)
    with mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1"):
        inspect.unwrap(arguments.validate_args)(stock)
    assert vars(validated(parsed(flags))) == vars(stock)
    assert list(inspect.signature(arguments.validate_args).parameters) == ["args", "defaults"]


@pytest.mark.parametrize("given_as", ["flags", "attributes", "defaults"])
def test_they_become_megatrons_layout(given_as, recwarn):
    ours = {"pipeline_num_transformer_layers": "[[0,1], [1,1]*2, [3,0]]", "noop_layers": "0, 7"}
    flags = "--num-layers-per-virtual-pipeline-stage 1"
    if given_as == "flags":
        flags += "".join(f" --{name.replace('_', '-')} {text}" for name, text in ours.items())
    args = parsed(flags)
    if given_as == "attributes":
        vars(args).update(ours)
    validated(args, defaults=ours if given_as == "defaults" else {})
    assert args.pipeline_num_transformer_layers == MATRIX
    assert args.pipeline_model_parallel_layout == "E|t|t|ttt|t|t|t|L"
    assert args.virtual_pipeline_model_parallel_size == 2
    assert args.num_layers_per_virtual_pipeline_stage == 1
    assert not [each for each in recwarn if SPLIT in str(each.message)]
    config = arguments.core_transformer_config_from_args(args)
    assert (config.pipeline_num_transformer_layers, config.noop_layers) == (MATRIX, {0, 7})


def test_the_matrix_decides_the_chunks_and_warns():
    with pytest.warns(UserWarning, match="would give each rank 2 chunks.* gives it 1"):
        args = validated(parsed(f"{SPLIT} [1,2,2,3] --num-layers-per-virtual-pipeline-stage 1"))
    assert args.virtual_pipeline_model_parallel_size is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{SPLIT} [8,8,7,6] --num-layers 30", "adds up to 29 layers"),
        (f"{SPLIT} [8,8,7,6] --num-layers 30", "[8,8,7,7] would work"),
        (
            f"{SPLIT} [2*4] --decoder-last-pipeline-num-layers 2",
            "--decoder-last-pipeline-num-layers",
        ),
        (f"{SPLIT} [2*4] --account-for-embedding-in-pipeline-split", "--account-for-embedding"),
        (f"{SPLIT} [2*4] --pipeline-model-parallel-layout Et|t|t|t*5L", "parallel-layout (Et|"),
        (f"{SPLIT} [2*4] --num-virtual-stages-per-pipeline-rank 2", "pipeline-rank is 2"),
        (f"{SPLIT} [2*4] --hybrid-layer-pattern M*M*M*M*", "hybrid model"),
        ("--noop-layers 0,8", "the 8 layers are 0 to 7"),
    ],
)
def test_bad_ones_fail_in_validation_and_change_nothing(flags, cause):
    args = parsed(flags)
    before = dict(vars(args))
    with pytest.raises(ValueError, match=re.escape(cause)):
        validated(args)
    assert vars(args) == before


def test_auto_takes_the_sizes_and_the_chunks(capsys):
    args = validated(parsed(f"{SPLIT} AUTO --vocab-size 9999 --num-layers 9"))
    assert args.pipeline_num_transformer_layers == [[2], [3], [4], [0]]
    assert f"mega_adapt chose {SPLIT} [2,3,4,0]" in capsys.readouterr().err
    args = validated(parsed(f"{SPLIT} auto --num-virtual-stages-per-pipeline-rank 2"))
    assert args.virtual_pipeline_model_parallel_size == 2


def test_auto_asks_the_tokenizer_for_an_unstated_vocabulary():
    args = parsed(f"{SPLIT} auto --num-layers 9")
    args.vocab_size = None
    builder = "megatron.core.tokenizers.utils.build_tokenizer.build_tokenizer"
    with mock.patch(builder, side_effect=OSError), pytest.raises(ValueError, match="vocab_size="):
        validated(args)
    with mock.patch(builder, return_value=SimpleNamespace(vocab_size=9999)):
        assert validated(args).pipeline_num_transformer_layers == [[2], [3], [4], [0]]


def test_checkpoint_arguments_bring_their_noop_layers():
    from megatron.training import checkpointing

    saved = {"args": validated(parsed("--noop-layers 3")), "iteration": 1}
    args = parsed("--load somewhere")
    with mock.patch.object(checkpointing, "_load_base_checkpoint", return_value=(saved, "", 0, 0)):
        checkpointing.load_args_from_checkpoint(args)
    assert args.noop_layers == {3}


@pytest.mark.slow
def test_tp2_pp4_trains_as_one_stage_does():
    def trained(flags):
        args = validated(parsed(f"--sequence-parallel {flags}"))
        pipeline = Pipeline(arguments.core_transformer_config_from_args(args), tied=True)
        return pipeline.layer_numbers(), as_arrays([pipeline.step(seed) for seed in range(3)])

    def with_the_split():
        numbers, found = trained(f"{SPLIT} {MATRIX} --num-layers-per-virtual-pipeline-stage 1")
        assert numbers == [[[], [6]], [[1], [7]], [[2], [8]], [[3, 4, 5], []]]
        assert status_of("validate_args", "pipeline_layers").ran
        return found

    def on_one_stage():
        with mega_adapt.stock():
            return trained("--pipeline-model-parallel-size 1")[1]

    expected = run_on_ranks(on_one_stage, 2)  # more ranks would only repeat it
    for rank, found in enumerate(run_on_ranks(with_the_split, 8)):
        assert_same_steps(found, expected[rank % 2])


class TestBuilder(DistributedTest):
    def test_mtp_after_an_empty_chunk_is_built_like_the_last_layer(self):
        builder = pytest.importorskip("megatron.training.models.gpt")
        initialize_model_parallel(1, 2)
        options = {"num_moe_experts": 2, "moe_layer_freq": 2, "mtp_num_layers": 1}
        config = small_config(
            2, pp=2, pipeline_num_transformer_layers=[2, 0], transformer_impl="local", **options
        )
        model = builder.GPTModelConfig(transformer=config, vocab_size=96)
        mtp = builder.mtp_block_spec(model, get_gpt_decoder_block_spec(config, False))
        if parallel_state.is_pipeline_last_stage():
            assert "TransformerLayer" in repr(mtp)
            assert "MoELayer" not in repr(mtp)
