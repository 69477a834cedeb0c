"""Faster forms of plain formulas. Each is tested against the formula that it stands for."""
