import os

import pytest

from oarlock.runtime import cgroups, headroom, tuning


@pytest.fixture
def mount(tmp_path, monkeypatch):
    def mount(groups, files):
        for name, text in (files | {"groups": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_OWN_GROUPS", tmp_path / "groups")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    return mount


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b/c", {"a/cpu.max": "400000 100000", "a/b/c/cpu.max": "max 100000"}, 4),
        ("4:cpu,cpuacct:/kubepods/x\n0::/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpuset:/\n1:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_quotas_are_found_in_both_versions_and_in_the_groups_above(mount, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    mount(groups, files)
    assert tuning.cores() == expected


@pytest.mark.parametrize(
    ("line", "folder", "limit", "use", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        ("4:memory:/docker/abc", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ("4:hugetlb,memory:/a", "memory/a", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_a_containers_limit_counts_and_its_cached_files_do_not(mount, line, folder, limit, use, prefix):
    stats = f"anon 4000\n{prefix}active_file 30\n{prefix}inactive_file 4"
    files = {limit: "9000", use: "8000", "memory.stat": stats, f"step/{limit}": "max"}
    mount(f"1:cpu:/\n{line}", {f"{folder}/{name}": text for name, text in files.items()})
    assert headroom.available() == 1034


def test_a_system_without_control_groups_has_no_limits(mount):
    assert [*cgroups.cores_allowed(), *cgroups.memory_left()] == []
