pytest_plugins = ["tests.support.sandbox", "tests.support.crew", "tests.frameworks.runs"]
