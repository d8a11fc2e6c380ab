"""`seawall demo`: the digits example, trained in a sandbox through four faults."""
