"""Running code as it is, while a Policy still holds in it and the modules that it calls can be compiled."""

from thunder_amp._eager.detours import is_detour
from thunder_amp._eager.overriding import call_overridden, modules_in
from thunder_amp._eager.stretch import Stretch

__all__ = ["Stretch", "call_overridden", "is_detour", "modules_in"]
