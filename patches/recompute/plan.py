"""Which parts each layer of a block should keep, in one forward pass."""

import dataclasses
import math
import weakref
from typing import Any

from torch import Tensor

from ..._engine import settings
from .._megatron.head_loan import LOANS, Loan
from .._megatron.options import why_other_base
from .._megatron.tape import Part
from . import room
from .room import Block, Room
from .sizes import sizes_of

_ADAPTERS = 1 / 8  # of a layer's input: the most that their narrow products take


@dataclasses.dataclass
class Plan:
    wanted: dict[int, set[Part]]  # by the layer's id
    allowed: float  # bytes
    free: float  # of those, what the head need not lend
    hidden: int
    tables: float  # what a layer may keep whatever the room
    loan: Loan
    start: int  # of its latest checkpoint
    longest: int
    spent: int = 0
    met_other_code: bool = False

    def spend(self, amount: int, layers: int, is_least: bool) -> bool:
        """Whether a checkpoint may keep so much."""
        if is_least and amount <= layers * self.tables:
            self.allowed, self.free = self.allowed + amount, self.free + amount
        if self.spent + amount > self.allowed:
            return False
        self.spent += amount
        if self.spent > self.free:
            self.loan.amount = int(self.spent - self.free)
        return True


_plans = weakref.WeakKeyDictionary[Any, Plan]()


def plan_for(
    module: Any, layers: Any, start: int, hidden_states: Tensor, packing: Any, kept: int
) -> Plan:
    """For the checkpoint that begins at `layers[start]`. `module` is their block."""
    last = _plans.get(module)
    if last is not None and start > last.start and hidden_states.nbytes == last.hidden:
        last.start = start
        return last
    block, loan = _block(module, list(layers), hidden_states), LOANS.setdefault(module, Loan())
    longest = max(block.tokens, last.longest if last else 0)
    loan.amount, loan.is_asked = 0, False
    if settings.current.activation_memory_mib is not None:
        space = room.from_setting(block, loan, kept, longest)
    else:
        space = room.below_stocks_peak(block, loan)
        loan.is_asked = _is_worth_a_loan(block, loan, packing)
        if last is not None and last.met_other_code:  # which may keep all that stock does
            space = Room(0, 0)
        elif not (loan.is_asked and loan.was_fused):
            space = space._replace(on_loan=0)
    wanted, planned = _fill(block, space, loan.is_frozen)
    by_id = {id(layer): parts for layer, parts in zip(layers, wanted, strict=False)}
    allowed = max(planned * 1.02, min(space.in_layers, space.in_all))
    free = space.in_all if space.on_loan else math.inf
    tables = max(each.parts[Part.OUTPUT] + _ADAPTERS * each.hidden for each in block.sizes)
    _plans[module] = Plan(by_id, allowed, free, hidden_states.nbytes, tables, loan, start, longest)
    return _plans[module]


def _block(module: Any, layers: list[Any], hidden_states: Tensor) -> Block:
    config, given = module.config, (hidden_states.nbytes, hidden_states.itemsize)
    kinds = [bool(getattr(each, "is_moe_layer", False)) for each in layers]
    by_kind = {kind: sizes_of(config, kind, *given) for kind in set(kinds)}
    is_whole = config.recompute_method != "block"
    recomputed = len(layers) if is_whole else min(config.recompute_num_layers, len(layers))
    tokens = hidden_states.numel() // config.hidden_size
    tokens *= config.tensor_model_parallel_size if config.sequence_parallel else 1
    attentions = (getattr(each, "self_attention", None) for each in layers)
    is_plain = not any(why_other_base(each, ("SelfAttention",)) for each in attentions)
    return Block(module, list(map(by_kind.__getitem__, kinds)), recomputed, tokens, is_plain)


def _is_worth_a_loan(block: Block, loan: Loan, packing: Any) -> bool:
    """A byte of logits takes the head as long to make again as a byte of any GEMM's output does.

    A byte of attention's takes longer, if the documents are longer than the model is wide. All
    that is asked here is the same on every tensor-parallel rank.
    """
    logits, config = loan.bytes_a_token * block.tokens, block.module.config
    if not (block.is_plain and loan.has_labels and logits > max(s.most for s in block.sizes)):
        return False
    document = getattr(packing, "max_seqlen_q", None)
    if document is None or (isinstance(document, Tensor) and document.is_cuda):
        document = block.tokens
    return loan.is_frozen or int(document) >= config.hidden_size


def _fill(block: Block, space: Room, loan_is_free: bool) -> tuple[list[set[Part]], int]:
    """The best parts first, and the last layers first. Gives their bytes too."""
    config, count = block.module.config, block.recomputed
    span = config.recompute_num_layers if config.recompute_method == "uniform" else 1
    wanted: list[set[Part]] = [set() for _ in range(count)]
    in_all = in_layers = 0
    for part in Part:
        lent = space.on_loan * (loan_is_free or part <= Part.ATTENTION)
        for index in reversed(range(count)):
            sizes, is_last = block.sizes[index], index == len(block.sizes) - 1
            cost = sizes.parts[part]
            if part is Part.OUTPUT and (is_last or (index + 1) % span == 0):
                wanted[index].add(part)  # nothing but its tables
                continue
            cost += sizes.hidden * (part is Part.OUTPUT)
            below = cost * (not is_last or space.in_layers == space.in_all)
            if in_all + cost <= space.in_all + lent and in_layers + below <= space.in_layers:
                wanted[index].add(part)
                in_all, in_layers = in_all + cost, in_layers + below
    return wanted, in_all
