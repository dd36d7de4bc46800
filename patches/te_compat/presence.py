"""Whether Megatron found Transformer Engine."""

from ..._engine import Record


def has_te() -> bool:
    """An install that cannot be imported counts as none."""
    from megatron.core.extensions.transformer_engine import HAVE_TE

    return bool(HAVE_TE)


def stands_in(record: Record) -> bool:
    """Whether a patch acts on this call."""
    return not has_te() and record.takes()
