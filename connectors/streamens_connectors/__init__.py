"""The built-in connectors. They are loaded through entry points, like third-party ones."""
