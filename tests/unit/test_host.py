"""A container's limits, in both versions of cgroups."""

import pytest

from leveret.broker.runtime.host import total_memory, usable_cores

V1 = "5:memory:/a/b\n4:cpu,cpuacct:/a/b\n3:cpuset:/other\n"
V2 = "0::/a/b\n"


@pytest.mark.parametrize(
    ("own", "files", "limited"),
    [
        (V2, {"a/b/memory.max": "max", "a/memory.max": "1000", "a/cpu.max": "50000 100000"}, True),
        (V2, {"memory.max": "1000", "cpu.max": "50000 100000"}, True),
        ("0::/", {"memory.max": "1000", "cpu.max": "50000 100000"}, True),
        (V2, {"a/b/memory.max": "max", "a/b/cpu.max": "max 100000"}, False),
        (
            V1,
            {
                "memory/a/b/memory.limit_in_bytes": "1000",
                "cpu/a/cpu.cfs_quota_us": "50000",
                "cpu/a/cpu.cfs_period_us": "100000",
            },
            True,
        ),
        (V1, {"cpu/a/b/cpu.cfs_quota_us": "-1", "cpu/a/b/cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_the_lowest_limit_on_the_way_up_counts(tmp_path, own, files, limited):
    for name, text in (files | {"own": own.strip()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")

    def limits(own):
        return total_memory(tmp_path, tmp_path / own), usable_cores(tmp_path, tmp_path / own)

    assert limits("own") == ((1000, 0.5) if limited else limits("no such file"))
