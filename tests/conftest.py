def pytest_configure(config):
    """Running eagerly never counts as compiling. A test that expects it says so, with `pytest.warns` or a filter."""
    config.addinivalue_line("filterwarnings", "error::thunder_amp.FallbackWarning")
