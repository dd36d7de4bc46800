"""examples/finetune.py starts from the loss that transformers gives, and lowers it."""

import functools
import re

import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from examples import finetune
from tests_extend.commons import initialize_model_parallel, status_of
from tests_extend.harness.launcher import run_on_ranks
from tests_extend.harness.machine import ROOT
from tests_extend.harness.processes import under_torchrun

SMOLLM = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture
def tiny(tmp_path):
    """SmolLM2's architecture, with random weights and a token for each byte."""
    symbols = ["<end>", "<unused>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(tmp_path)
    config = LlamaConfig(
        vocab_size=len(symbols),
        hidden_size=72,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "default", "rope_theta": 300.0},
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=weight.dim() == 1, std=0.2)
    model.save_pretrained(tmp_path)
    return str(tmp_path)


def flags_for(model):
    return ["--model", model, "--fp32", "--row-length", "256", "--steps", "1"]


@torch.no_grad()
def losses_in_transformers(model, flags):
    """Of the first row: with each document alone, and as one text."""
    row = next(finetune.rows(finetune.parse_args(flags), seed=0))
    assert len(row) > 1
    llama = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokens = [torch.tensor([document[:-1]]) for document in row]
    labels = torch.tensor([token for document in row for token in document[1:]])
    packed = torch.cat([llama(each).logits[0] for each in tokens])
    plain = llama(torch.cat(tokens, 1)).logits[0]
    return [torch.nn.functional.cross_entropy(logits, labels).item() for logits in (packed, plain)]


def first_losses(flags):
    initialize_model_parallel(tp := dist.get_world_size())
    losses = []
    for plain in [], ["--plain"]:
        args = finetune.parse_args([*flags, *plain])
        args.tp = tp
        losses += finetune.train(args)
    assert status_of("DotProductAttention.forward").ran
    return losses


@pytest.mark.parametrize("model", ["tiny", pytest.param(SMOLLM, marks=pytest.mark.slow)])
def test_the_first_loss_is_that_of_transformers_at_tp1_and_tp3(model, request, tmp_path):
    model = request.getfixturevalue("tiny") if model == "tiny" else model
    text = tmp_path / "text"  # the example's own changes with Python's version
    text.write_text("\n\n".join(f"We count {list(range(n, 2 * n))} aloud." for n in range(3, 12)))
    flags = [*flags_for(model), "--text", str(text)]
    packed, plain = wanted = losses_in_transformers(model, flags)
    assert abs(packed - plain) > 1e-2
    for tp in 1, 3:
        found = run_on_ranks(functools.partial(first_losses, flags), tp)[0]
        print(f"TP{tp}: {found}, and in transformers {wanted}")
        assert found == pytest.approx(wanted, abs=1e-4, rel=0)


@pytest.mark.slow
def test_it_learns_and_saves_under_torchrun(tiny, tmp_path):
    flags = "--model", tiny, "--row-length", 256, "--steps", 20, "--lr", 1e-2, "--tp", 3
    example = ROOT / "examples" / "finetune.py"
    result, ran = under_torchrun(tmp_path, 3, example, *flags, "--save", tmp_path / "tuned")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)$", result.stdout, re.M)]
    assert len(losses) == 20
    assert losses[-1] < losses[0] - 1
    assert all("attention" in features for features in ran)
    assert list((tmp_path / "tuned").glob("*.distcp"))
