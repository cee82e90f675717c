from collections.abc import Iterator

import pytest

from thunder_amp._cache import clear_cache, set_cache_limit


@pytest.fixture(autouse=True)
def empty_cache() -> Iterator[None]:
    clear_cache()
    yield
    set_cache_limit(None)
    clear_cache()
