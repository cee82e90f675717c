"""Everything that patches Thunder or branches on a version. Importing this package imports Thunder, mended."""

from thunder_amp._patches import importing, versions

versions.warn_if_untested()

with importing.mended():
    import thunder  # noqa: F401
