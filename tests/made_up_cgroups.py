"""Linux's files under a limit of three and a half cores, and of just under 2 GiB."""

LIMIT = str(2**31 - 1)
CGROUPS = {
    "container": {
        "proc/self/cgroup": "0::/\n",
        "sys/fs/cgroup/cpu.max": "350000 100000\n",
        "sys/fs/cgroup/memory.max": LIMIT,
    },
    "systemd": {
        "proc/self/cgroup": "0::/user.slice/run.scope\n",
        "sys/fs/cgroup/user.slice/cpu.max": "350000 100000\n",
        "sys/fs/cgroup/user.slice/memory.max": str(2**40),
        "sys/fs/cgroup/user.slice/run.scope/cpu.max": "max 100000\n",
        "sys/fs/cgroup/user.slice/run.scope/memory.max": LIMIT,
        "sys/fs/cgroup/other.slice/memory.max": "1",
    },
    "Slurm, version 1": {
        "proc/self/cgroup": "5:cpuset:/x\n4:cpu,cpuacct:/job/step\n3:memory:/job/step\n0::/\n",
        "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "350000\n",
        "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpu/job/step/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu/job/step/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": LIMIT,
        "sys/fs/cgroup/memory/job/step/memory.limit_in_bytes": "9223372036854771712\n",
    },
    "Docker, version 1": {  # the group's path is the host's, and the mount is the group
        "proc/self/cgroup": "4:cpu,cpuacct:/docker/1f\n3:memory:/docker/1f\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "350000\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": LIMIT,
    },
}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
