"""Gathers ops into regions and runs them, with whichever backends are registered."""
