"""Operations of mixture-of-experts layers."""
