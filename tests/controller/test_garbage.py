import asyncio
import gc
import weakref

from seawall.controller import garbage


class Connection:
    def __init__(self):
        self.protocol = self


async def test_an_old_cycle_is_freed_though_nothing_is_allocated(monkeypatch):
    monkeypatch.setattr(garbage, "SHORTEST_GAP_SECONDS", 0)
    connection, freed = Connection(), asyncio.Event()
    weakref.finalize(connection, freed.set)
    gc.collect()  # moves it to the oldest generation
    del connection
    assert not freed.is_set()
    collecting = asyncio.create_task(garbage.collect_regularly())
    await asyncio.wait_for(freed.wait(), 30)
    collecting.cancel()
