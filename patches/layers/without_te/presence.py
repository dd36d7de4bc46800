"""Whether Megatron found Transformer Engine."""

from ...._engine import Record


def stands_in(record: Record) -> bool:
    """Whether a patch acts. An install that cannot be imported counts as none."""
    from megatron.core.extensions.transformer_engine import HAVE_TE

    if HAVE_TE:
        record.note("not needed: Transformer Engine is installed", warn=False)
    return not HAVE_TE and record.takes()
