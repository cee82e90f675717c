"""Passes from trace to trace. Each says what it needs and what it leaves."""
