"""The window of unacknowledged deliveries, against a plain dictionary."""

from random import Random

import pytest

from leveret.broker.amqp.unacked import Unacked
from leveret.broker.core.message import Message
from leveret.broker.lanes.entry import Entry


@pytest.mark.parametrize("seed", range(20))
def test_it_behaves_as_a_dictionary(seed):
    random = Random(seed)
    unacked, model, claimed = Unacked(), {}, []
    tag = 0
    for _ in range(4000):
        action = random.choices(["add", "take", "before", "restore"], [100, 95, seed % 3, 1])[0]
        some = random.choice([*list(model)[-20:], *list(model)[:1], random.randint(0, tag + 2)])
        if action == "add":
            entry = Entry(Message(b"", b"", b"", 0), 0, 0, 0)
            entry.tag = tag = tag + random.choices([1, 3, 1000], [200, 10, 1])[0]
            unacked.add(entry)
            model[tag] = entry
        elif action == "take":
            assert unacked.take(some) is model.get(some)
            claimed += [model.pop(some)] if some in model else []
        elif action == "before":
            expected = [model.pop(each) for each in list(model) if each < some]
            assert unacked.take_before(some) == expected
            claimed += expected
        else:
            unacked.restore(claimed[-5:])
            model = dict(sorted((model | {entry.tag: entry for entry in claimed[-5:]}).items()))
            claimed = []
        assert len(unacked) == len(model)
    assert unacked.entries() == list(model.values())
