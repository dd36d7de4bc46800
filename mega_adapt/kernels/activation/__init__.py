"""The activation between an MLP's two GEMMs."""
