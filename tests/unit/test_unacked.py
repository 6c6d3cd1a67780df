"""The window and the blocks of unacknowledged deliveries, against a plain dictionary."""

from random import Random

import pytest

from leveret.broker.core.message import Message
from leveret.broker.core.settings import Settings
from leveret.broker.lanes.entry import entry_for
from leveret.broker.sessions.blocks import pack_rows, unpack_row
from leveret.broker.sessions.unacked import Unacked
from leveret.storage.memory_disk import MemoryDisk
from leveret.storage.records import NEVER
from tests.crash.machine import Machine

FIELDS = "tag order size stored_at deadline ack_by level durable redelivered consumer"


def fields(entry):
    return entry and [getattr(entry, name) for name in FIELDS.split()]


def some_entry(random, tag):
    message = Message(b"", b"", bytes(random.randrange(9)), random.randrange(1 << 51))
    message.deadline = random.choice([NEVER, 5])
    entry = entry_for(message, 0, random.randrange(1 << 41), random.random() < 0.5)
    entry.tag, entry.ack_by, entry.level = tag, random.randrange(99), random.randrange(256)
    entry.consumer, entry.redelivered = random.choice("abc"), random.random() < 0.5
    return entry


@pytest.mark.parametrize("seed", range(20))
def test_it_behaves_as_a_dictionary(seed):
    random = Random(seed)
    with Machine(Settings(), MemoryDisk(), pytest.fail) as machine:
        context = machine.node.context
        unacked, model = Unacked(context), {}
        tag = 0
        for _ in range(4000):
            weights = [100, 95, seed % 3, seed % 4, 1]
            action = random.choices(["add", "take", "through", "evict", "look"], weights)[0]
            some = random.choice([*list(model)[-20:], *list(model)[:1], random.randint(0, tag + 2)])
            if action == "add":
                tag += random.choices([1, 3, 1000], [200, 10, 1])[0]
                unacked.add(entry := some_entry(random, tag))
                model[tag] = fields(entry)
            elif action == "take":
                assert fields(unacked.take(some)) == model.pop(some, None)
            elif action == "through":
                taken = []
                while more := unacked.take_through(some):
                    taken += map(fields, more)
                assert taken == [model.pop(each) for each in list(model) if each <= some]
            elif action == "evict":
                unacked.evict()
            else:
                assert unacked.count_through(some) == sum(each <= some for each in model)
                following = [entry.tag for entry in unacked.following(some)]
                later = [each for each in model if each > some]
                assert following == later[: max(len(following), 1)]
            assert unacked.count == len(model)
        while unacked.take_through(tag):
            pass
        assert context.memory.used == 0


@pytest.mark.parametrize("seed", range(5))
def test_packed_rows_come_back_whole(seed):
    random = Random(seed)
    edges = [0, 1, 63, 64, 127, 128, NEVER, NEVER - 1]
    numbers = [random.choice([*edges, random.randrange(NEVER)]) for _ in range(300)]
    packed = pack_rows(numbers, 3)
    assert [number for row in range(100) for number in unpack_row(packed, 3, row)] == numbers


def test_answers_in_random_order_unpack_few_deliveries():
    random, total = Random(0), 5000
    with Machine(Settings(), MemoryDisk(), pytest.fail) as machine:
        context = machine.node.context
        unacked = Unacked(context)
        for tag in range(1, total + 1):
            unacked.add(some_entry(random, tag))
        while unacked.evict():
            pass
        unpacked = 0
        for tag in random.sample(range(1, total + 1), total):
            before = context.turns.spent
            assert unacked.take(tag).tag == tag
            unpacked += (context.turns.spent - before) // 2
            while unacked.evict():  # As when memory is short.
                pass
        assert 0 < unpacked < total // 4
        assert context.memory.used == context.memory.packed == 0
