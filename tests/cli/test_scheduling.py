"""The commands for retries, groups and pauses."""

import json

import pika


def test_retries_and_groups_are_listed_and_steered(ctl, channel):
    channel.queue_declare("q", durable=True)
    settings = {"retry-delays": [3_600_000], "group-by": "type"}
    assert ctl("-q", "set_policy", "p", "^q$", json.dumps(settings)).lines == []
    for body in ("a1", "b1", "c1", "c2"):
        channel.basic_publish("", "q", body, pika.BasicProperties(type=body[0]))
    tags = [channel.basic_get("q")[0].delivery_tag for _ in "abc"]
    channel.basic_nack(tags[1], multiple=True)
    channel.queue_declare("q", passive=True)

    _, *retries = ctl("-q", "list_retries", "q", "id", "failures", "payload").rows
    assert [row[1:] for row in retries] == [["1", "a1"], ["1", "b1"]]
    _, deepest, *others = ctl("-q", "list_groups", "q").rows
    assert deepest[:2] == ["c", "2"] and deepest[3].startswith("basic.get on 127.0.0.1:")
    assert all("to be retried at 2" in row[3] for row in others) and len(others) == 2
    oldest = ctl("list_groups", "q", "--oldest", "--count", 1, "--formatter", "json").json
    assert [group["key"] for group in oldest] == ["c"]

    def state():
        return ctl("-q", "list_queues", "state", "messages_retrying", "groups").rows[1]

    assert ctl("-q", "pause_queue", "q").lines == []
    assert state() == ["paused", "2", "3"]
    assert ctl("-q", "release_retries", "q", "--", retries[0][0]).lines == ["Released 1 messages"]
    assert ctl("-q", "purge_retries", "q", "--all").lines == ["Purged 1 messages"]
    assert ctl("-q", "resume_queue", "q").lines == []
    assert state() == ["running", "0", "2"]
    assert channel.basic_get("q")[2] == b"a1"
