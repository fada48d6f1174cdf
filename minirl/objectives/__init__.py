"""Advantages and losses: pure maths."""
