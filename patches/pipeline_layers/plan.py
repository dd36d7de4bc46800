"""`python -m mega_adapt plan`. It takes Megatron's flags, and imports neither it nor torch."""

import argparse
import ast
import functools
import re
import reprlib
import sys
from collections.abc import Collection

from ..._engine import settings
from ...planner import balance, costs, drawing, memory, reading, splits
from .arguments import add_flags, chunks_implied, flag, split_of_args
from .sizes import MOST_LAYERS, shape_of_args
from .translation import SPLIT

_MOST_MICROBATCHES = 1024
_REQUIRED = "num_layers hidden_size num_attention_heads seq_length pipeline_model_parallel_size"
_SWITCHES = "swiglu quick_geglu group_query_attention multi_latent_attention"
_SWITCHES += " use_distributed_optimizer untie_embeddings_and_output_weights"
# With Megatron's defaults.
_SIZES = {
    "vocab_size": None,
    "padded_vocab_size": None,
    "ffn_hidden_size": None,
    "kv_channels": None,
    "num_query_groups": 1,
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_head_dim": 128,
    "qk_pos_emb_head_dim": 64,
    "v_head_dim": 128,
    "num_experts": None,
    "moe_router_topk": 2,
    "moe_ffn_hidden_size": None,
    "moe_shared_expert_intermediate_size": None,
    "mtp_num_layers": None,
    "tensor_model_parallel_size": 1,
    "context_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": None,
    "num_virtual_stages_per_pipeline_rank": None,
    "num_layers_per_virtual_pipeline_stage": None,
    "micro_batch_size": 1,
    "global_batch_size": None,
}


_MAY_BE_ZERO = ("num_experts", "mtp_num_layers", "moe_shared_expert_intermediate_size")
_CHOICES = {
    "recompute_granularity": ("full", "selective", "none", "null"),
    "recompute_method": ("uniform", "block", "none", "null"),
}
_SWITCH_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True)
_SWITCH_WORDS |= dict.fromkeys(("false", "no", "off", "0"), False)
_LONGEST_PATTERN = 8 * MOST_LAYERS  # characters


def _word(text: str) -> str:
    return text.strip(" \t\"',").lower()


def _size(text: str, least: int = 1) -> int:
    if not re.fullmatch(r"\d{1,12}", _word(text)) or int(_word(text)) < least:
        shown = reprlib.repr(text)
        raise argparse.ArgumentTypeError(f"{shown} is not a whole number of {least} or more")
    return int(_word(text))


def _one_of(words: Collection[str], text: str) -> str:
    if _word(text) not in words:
        raise argparse.ArgumentTypeError(f"{reprlib.repr(text)} is none of {', '.join(words)}")
    return _word(text)


def _switch(text: str) -> bool:
    """Megatron's switches take no value, but a YAML file turned into flags gives them one."""
    return _SWITCH_WORDS[_one_of(_SWITCH_WORDS, text)]


def _pattern(node: ast.expr) -> int | list[int]:
    """The sums and products of lists that Megatron would hand to `eval`."""
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.List(entries) if all(isinstance(entry, ast.Constant) for entry in entries):
            return ast.literal_eval(node)
        case ast.BinOp(left, operator, right):
            match _pattern(left), operator, _pattern(right):
                case list(first), ast.Add(), list(second):
                    return first + second
                case (list(items), ast.Mult(), int(times)) | (int(times), ast.Mult(), list(items)):
                    if max(len(items), 1) * times <= MOST_LAYERS:
                        return items * times
    raise ValueError


def _moe_layer_freq(text: str) -> int | list[int]:
    try:
        if len(text) > _LONGEST_PATTERN:
            raise ValueError
        return _pattern(ast.parse(text.strip(" \"'"), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise argparse.ArgumentTypeError(
            f"write a number, or at most {MOST_LAYERS} layers as in [0]*3+[1]*58"
        ) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m mega_adapt plan",
        usage="%(prog)s MEGATRON_FLAGS",
        description="Finds the pipeline split with the lightest slowest stage. Flags mean what "
        "they do in Megatron, and others are ignored, so a whole command line can be pasted.",
        allow_abbrev=False,
    )
    needed = parser.add_argument_group("required, with --vocab-size")
    for name in _REQUIRED.split():
        needed.add_argument(flag(name), type=_size, required=True, metavar="N")
    for name, default in _SIZES.items():
        size = functools.partial(_size, least=0) if name in _MAY_BE_ZERO else _size
        parser.add_argument(flag(name), type=size, default=default, metavar="N")
    for name in _SWITCHES.split():
        parser.add_argument(
            flag(name), nargs="?", type=_switch, const=True, default=False, metavar="BOOL"
        )
    parser.add_argument("--moe-layer-freq", type=_moe_layer_freq, default=1, metavar="PATTERN")
    for name, words in _CHOICES.items():
        parser.add_argument(flag(name), type=functools.partial(_one_of, words), metavar="NAME")
    parser.add_argument(
        "--data-parallel-size",
        type=_size,
        metavar="N",
        help="the replicas that share --global-batch-size",
    )
    add_flags(parser)
    parser.set_defaults(pipeline_model_parallel_layout=None)
    return parser


def _microbatches(args: argparse.Namespace) -> int:
    if args.global_batch_size is None:
        return 4 * args.pipeline_model_parallel_size
    share = args.micro_batch_size * (args.data_parallel_size or 1)
    count, left_over = divmod(args.global_batch_size, share)
    if args.data_parallel_size is None and count > _MOST_MICROBATCHES:
        # Megatron has no such flag, so a pasted command line lacks it.
        print("Ignored: --global-batch-size, for want of --data-parallel-size\n", file=sys.stderr)
        return 4 * args.pipeline_model_parallel_size
    if left_over or count > _MOST_MICROBATCHES:
        raise ValueError(
            f"--global-batch-size must be --micro-batch-size x --data-parallel-size ({share}) "
            f"times a whole number, at most {_MOST_MICROBATCHES}"
        )
    return count


def _sharing(args: argparse.Namespace) -> memory.Sharing:
    tensor, context = args.tensor_model_parallel_size, args.context_parallel_size
    experts = args.expert_model_parallel_size * (args.expert_tensor_parallel_size or tensor)
    stage = max(tensor * context * (args.data_parallel_size or 1), experts)
    sharing = memory.Sharing(tensor, experts, tokens=tensor * context)
    if not args.use_distributed_optimizer:
        return sharing
    return sharing._replace(adam=stage // tensor, experts_adam=stage // experts)


def _report(args: argparse.Namespace) -> str:
    if not (args.vocab_size or args.padded_vocab_size):
        raise ValueError("--vocab-size is required: the output head's cost depends on it")
    ranks, typed = args.pipeline_model_parallel_size, {}
    chunks = args.num_virtual_stages_per_pipeline_rank or chunks_implied(args)
    sizes = reading.read_auto(getattr(args, SPLIT))
    shape = shape_of_args(args, **sizes or {})
    predicted = costs.predict(shape)
    if args.recompute_granularity in ("full", "selective") and not shape.recomputed:
        print("Ignored: recomputation, which is not both full and uniform\n", file=sys.stderr)
    if getattr(args, SPLIT) is not None and sizes is None:
        typed["your split"] = split_of_args(args)
        chunks = len(typed["your split"][0])
    best = balance.best_split(predicted, ranks, chunks)
    if fault := splits.fault(best, args.num_layers, ranks):
        raise ValueError(f"no split fits: {fault}")
    named = {"even split": splits.even(args.num_layers, ranks, chunks), **typed, "auto split": best}
    sharing, tokens = _sharing(args), args.micro_batch_size * args.seq_length
    microbatches = _microbatches(args)
    if smoother := balance.smoother_split(best, predicted, microbatches):
        named["smoother split"] = smoother
    peaks = functools.partial(
        memory.peaks,
        shape=shape,
        sharing=sharing,
        tokens=tokens,
        microbatches=microbatches,
        tied=not args.untie_embeddings_and_output_weights,
        most_logit_bytes=settings.current.head_memory_mib * 2**20,
    )
    picture = drawing.comparison(named, predicted, tokens / sharing.tokens, microbatches, peaks)
    if max(peaks(smoother or best)) > memory.CARD_BYTES:
        picture += (
            "\nThe best split does not fit the card. Try more tensor, expert or pipeline"
            "\nparallelism, recomputation, or --use-distributed-optimizer with more replicas."
        )
    if smoother:
        picture += (
            "\nThe smoother split stalls less between chunks, so here it is the one to paste."
        )
    return f'{picture}\n\n{flag(SPLIT)} "{splits.written(smoother or best)}"'


def main(arguments: list[str]) -> None:
    parser = _parser()
    args, others = parser.parse_known_args(arguments)
    if ignored := [word for word in others if word.startswith("--")]:
        print(f"Ignored: {' '.join(ignored)}\n", file=sys.stderr)
    try:
        print(_report(args))
    except ValueError as error:
        parser.error(str(error))
