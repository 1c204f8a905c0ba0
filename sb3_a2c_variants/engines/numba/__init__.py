"""The compiled engine, for SB3's MLP policies on the CPU."""
