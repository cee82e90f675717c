"""Lets `import thunder` come before `import thunder_amp`, although Thunder alone does not import on torch 2.13+.

thunder_amp.pth imports this at every start of Python, so it does nothing until someone imports Thunder. Then it
applies thunder_amp/_patches/importing.py, and nothing else of thunder_amp.
"""

import sys

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ThunderFinder:
    """Finds Thunder as Python would, and has it executed under the repairs."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != "thunder":
            return None
        import os
        from importlib.util import find_spec, module_from_spec, spec_from_file_location

        # Python, too, passes over a finder that has only the older methods.
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        specs = (finder.find_spec(name, path, target) for finder in finders)
        spec: Any = next(filter(None, specs), None)
        ours = find_spec("thunder_amp")
        if spec is None or spec.origin is None or ours is None or ours.origin is None:
            return None
        file = os.path.join(os.path.dirname(ours.origin), "_patches", "importing.py")
        repairs_spec: Any = spec_from_file_location("thunder_amp._patches.importing", file)
        execute = spec.loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            repairs = module_from_spec(repairs_spec)
            repairs_spec.loader.exec_module(repairs)
            with repairs.mended():
                execute(module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, ThunderFinder())
