"""The plugin itself comes from parcheck's entry point. Its tests run pytest inside pytest."""

pytest_plugins = ["pytester"]
