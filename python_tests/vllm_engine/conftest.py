def pytest_configure(config):
    config.addinivalue_line("markers", "deployment: starts several workers or servers")
