"""Sweeps. A sweep has arms; an arm has cells, each one training run at one rate and seed."""
