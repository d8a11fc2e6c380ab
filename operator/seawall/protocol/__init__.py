"""Messages between coordinator, agent and trainer. Standard library only."""
