"""This module writes the files that describe a container under cgroup v1 or v2."""

#: Each layout is the text of /proc/self/cgroup and of /proc/self/mountinfo.
V2 = "0::/pod/box\n", "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
V1_MEMORY = "4:memory:/box\n", "1 0 0:1 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
V1_CPU = (
    "3:cpu,cpuacct:/docker/box\n",
    "1 0 0:1 /docker/box /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n",
)


def container(root, layout, files):
    """Write the layout and the cgroup's files below ``root``, and return ``root``."""
    proc = dict(zip(("proc/self/cgroup", "proc/self/mountinfo"), layout, strict=True))
    for name, text in (proc | {f"sys/fs/cgroup/{n}": t for n, t in files.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root
