import pytest

from a2c.runtime import process

V2, V1 = "0::/job/step\n", "4:cpu,cpuacct:/job\n3:memory:/job\n"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {"job/step/cpu.max": "max 100000"}, 6),
        (V2, {"job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"}, 3),
        (V2, {"cpu.max": "50000 100000"}, 1),
        (V2, {"cpu.max": "6400000 100000"}, 6),
        (V1, {"cpu/job/cpu.cfs_quota_us": "200000", "cpu/job/cpu.cfs_period_us": "100000"}, 2),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_cores_are_the_least_of_affinity_and_quotas(container, membership, files, cores):
    container(membership, files)
    assert process.usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "file"), [(V2, "job/memory.max"), (V1, "memory/job/memory.limit_in_bytes")]
)
def test_memory_follows_the_containers_limit(container, membership, file):
    container(membership, {file: "123456"})
    assert process.usable_memory() == 123456


@pytest.fixture
def container(tmp_path, monkeypatch):
    def enter(membership, files):
        for name, content in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        monkeypatch.setattr(process, "CGROUPS", tmp_path)
        monkeypatch.setattr(process, "MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(process.os, "sched_getaffinity", lambda _: range(6), raising=False)

    return enter
