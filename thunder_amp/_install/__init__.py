"""`install()`: Thunder's own ways in lead to us, unless a call needs what only stock Thunder has."""

from thunder_amp._install.routes import install, uninstall

__all__ = ["install", "uninstall"]
