"""The packed map against a dict."""

from random import Random

import pytest

from leveret.broker.core.clock import Clock
from leveret.broker.core.settings import Settings
from leveret.broker.lanes.packed_map import PackedMap
from leveret.broker.state.node import Node
from leveret.storage.memory_disk import MemoryDisk
from tests.crash.loop import VirtualLoop


@pytest.mark.parametrize("seed", range(5))
def test_it_holds_what_a_dict_would_and_counts_its_memory(seed):
    node = Node(Settings(), VirtualLoop(), Clock(), MemoryDisk(), 1 << 40, pytest.fail)
    random, memory = Random(seed), node.context.memory
    packed, model = PackedMap(memory, 10, 10), {}
    for chance_to_add in (0.9, 0.1, 0.6):
        for _ in range(3000):
            # With only two kinds of byte, a key is often found in a value or across two rows.
            key, value = (bytes(random.choices(b"ab", k=10)) for _ in range(2))
            assert packed.get(key) == model.get(key)
            assert packed.pop(key) == model.pop(key, None)
            if random.random() < chance_to_add:
                packed.add(key, value)
                model[key] = value
        assert memory.budget == Settings.message_memory_bytes * 3 // 4 - memory.pinned
        assert 20 * len(model) <= memory.pinned <= 30 * len(model)
    while model:
        key = packed.any_key()
        assert packed.pop(key) == model.pop(key)
    assert packed.count == memory.pinned == 0
    node.release()
