pytest_plugins = [
    "tests.support.sandbox",
    "tests.support.crew",
    "tests.support.alone",
    "tests.frameworks.runs",
]
