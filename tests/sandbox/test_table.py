from pathlib import Path

from samerun._agent.sandbox.kernel.mounts import Mount, has_automounts, overlay_roots


def table(root, **kinds):
    """Everything above `root` is on a file system that takes no overlay. Underscores stand for slashes."""
    points = {Path("/"): "lustre", **{root / name.replace("_", "/"): kind for name, kind in kinds.items()}}
    for point in points:
        point.mkdir(parents=True, exist_ok=True)
    return {point: Mount(point, frozenset({"ro" if kind == "xfs" else "rw"}), kind) for point, kind in points.items()}


def test_an_overlay_covers_no_mount_and_only_the_wanted_part_of_a_network_disk(tmp_path):
    mounts = table(tmp_path, disk="ext4", disk_a_cloud="fuse", other="ext4", home="nfs4", fast="gpfs", frozen="xfs")
    wanted = [tmp_path / name for name in ("disk/a", "disk/b/project", "home/me", "fast/me", "frozen/me")]
    for folder in wanted:
        folder.mkdir(parents=True, exist_ok=True)
    assert overlay_roots(mounts, wanted, []) == [tmp_path / name for name in ("disk/b", "home/me", "other")]


def test_only_the_wanted_part_of_a_folder_that_is_written_directly(tmp_path):
    (tmp_path / "shm/data").mkdir(parents=True)
    assert overlay_roots(table(tmp_path, shm="tmpfs"), [tmp_path / "shm/data"], [tmp_path / "shm"]) == [
        tmp_path / "shm/data"
    ]


def test_the_systems_own_automounts_do_not_count():
    def automounted(point):
        return has_automounts({Path(point): Mount(Path(point), frozenset(), "autofs")})

    assert automounted("/home")
    assert not automounted("/proc/sys/fs/binfmt_misc")
