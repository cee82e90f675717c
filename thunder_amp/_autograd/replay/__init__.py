"""Rebuilds eager's autograd graph of a call that has run, for derivatives that a compiled backward cannot give."""

from thunder_amp._autograd.replay.graph import Replay
from thunder_amp._autograd.replay.meetings import Meetings
from thunder_amp._autograd.replay.sources import Held, Sources

__all__ = ["Held", "Meetings", "Replay", "Sources"]
