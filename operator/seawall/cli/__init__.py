"""The seawall command."""
