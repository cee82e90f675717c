"""Torch's private names, under names that say what they do.

Any new torch may change them, so no other package uses one.
"""
