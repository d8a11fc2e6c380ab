"""Turns jobs into pods, status and Events."""
