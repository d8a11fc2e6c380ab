"""Turns heartbeats, notices and reports into rosters and verdicts."""
