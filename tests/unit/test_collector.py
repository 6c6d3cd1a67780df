"""The collector changes the whole process, so each case runs in a process of its own."""

import subprocess
import sys
import textwrap

PROGRAM = """
import asyncio, gc, weakref
from leveret.broker.runtime.collector import Collector

async def main():
    things = [[] for _ in range(50_000)]
    collector = Collector(lambda: None)
{}

asyncio.run(main())
"""


def run(body):
    program = PROGRAM.format(textwrap.indent(textwrap.dedent(body), "    "))
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_young_objects_are_collected_though_their_number_does_not_grow():
    run("""
        for at in range(len(things)):
            things[at] = []
        while len(gc.get_objects(0)) > 5000:
            await asyncio.sleep(0.01)
    """)


def test_frozen_cycles_are_freed_once_there_are_too_many():
    run("""
        gc.disable()
        cycles = [[] for _ in range(600_000)]
        for cycle in cycles:
            cycle.append(cycle)
        gc.collect(1)
        collector._collect()
        assert gc.get_freeze_count() > len(cycles)
        del cycles, cycle
        collector._check()
        assert gc.get_freeze_count() < 300_000
    """)


def test_a_replaced_state_is_freed_though_it_is_frozen():
    run("""
        def state(): ...
        state.cycle = state
        watched = weakref.ref(state)
        gc.freeze()
        del state
        collector._check()
        assert watched()
        collector.thaw_soon()
        collector._check()
        assert not watched()
    """)


def test_it_holds_no_tuple_that_another_thread_is_building():
    run("""
        import sys
        sys.setswitchinterval(0.00001)
        build = lambda: [len(tuple(n for n in range(300))) for _ in range(20_000)]
        building = asyncio.get_running_loop().run_in_executor(None, build)
        while not building.done():
            collector._seconds = 1
            collector._collect()
            await asyncio.sleep(0)
        assert set(await building) == {300}
    """)
