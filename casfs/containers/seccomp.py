"""The default seccomp filter: it allows the system calls that Docker's default profile allows, and no others.

It lists what is allowed, because a runtime passes over names that it does not know. A list of what is refused would
let through every call that is newer than the runtime.
"""

import errno
import os
from collections.abc import Set
from typing import Any

_FILES = """
    open openat openat2 creat close close_range dup dup2 dup3 fcntl flock ioctl lseek name_to_handle_at
    read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2
    sendfile copy_file_range splice vmsplice tee pipe pipe2 truncate ftruncate fallocate
    sync syncfs fsync fdatasync sync_file_range fadvise64 readahead cachestat
    stat lstat fstat newfstatat statx statfs fstatfs statmount listmount access faccessat faccessat2
    getcwd chdir fchdir getdents getdents64 mkdir mkdirat rmdir mknod mknodat
    link linkat symlink symlinkat readlink readlinkat unlink unlinkat rename renameat renameat2
    umask chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat utime utimes utimensat futimesat
    getxattr lgetxattr fgetxattr getxattrat setxattr lsetxattr fsetxattr setxattrat
    listxattr llistxattr flistxattr listxattrat removexattr lremovexattr fremovexattr removexattrat
"""
_EVENTS = """
    select pselect6 poll ppoll epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2 eventfd eventfd2
    inotify_init inotify_init1 inotify_add_watch inotify_rm_watch fanotify_mark
    io_setup io_submit io_cancel io_getevents io_pgetevents io_destroy
"""
_MEMORY = """
    brk mmap mremap munmap mprotect mseal madvise mincore msync remap_file_pages map_shadow_stack membarrier
    mlock mlock2 mlockall munlock munlockall memfd_create memfd_secret pkey_alloc pkey_mprotect pkey_free
"""
_PROCESSES = """
    fork vfork execve execveat exit exit_group wait4 waitid pidfd_open process_mrelease prctl restart_syscall
    getpid getppid gettid getpgid setpgid getpgrp getsid setsid set_tid_address rseq get_robust_list set_robust_list
    futex futex_wait futex_waitv futex_wake futex_requeue ptrace process_vm_readv process_vm_writev uretprobe
    getrlimit setrlimit prlimit64 getrusage getpriority setpriority ioprio_get ioprio_set getcpu sysinfo uname getrandom
    sched_yield sched_getaffinity sched_setaffinity sched_getattr sched_setattr sched_getparam sched_setparam
    sched_getscheduler sched_setscheduler sched_get_priority_min sched_get_priority_max sched_rr_get_interval
"""
_CREDENTIALS = """
    getuid geteuid getresuid setuid setreuid setresuid setfsuid getgid getegid getresgid setgid setregid setresgid
    setfsgid getgroups setgroups capget capset seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self
"""
_SIGNALS = """
    kill tkill tgkill pidfd_send_signal pause sigaltstack signalfd signalfd4 rt_sigaction rt_sigprocmask rt_sigreturn
    rt_sigpending rt_sigsuspend rt_sigtimedwait rt_sigqueueinfo rt_tgsigqueueinfo
"""
_CLOCKS = """
    time times gettimeofday clock_gettime clock_getres adjtimex clock_adjtime nanosleep clock_nanosleep
    alarm getitimer setitimer timer_create timer_settime timer_gettime timer_getoverrun timer_delete
    timerfd_create timerfd_settime timerfd_gettime
"""
_SOCKETS = """
    socketpair bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
    sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg
"""
_IPC = """
    shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
    mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr
"""
_32_BIT = """
    _llseek _newselect mmap2 fcntl64 sendfile64 truncate64 ftruncate64 fadvise64_64 ugetrlimit waitpid ipc
    stat64 lstat64 fstat64 fstatat64 statfs64 fstatfs64 chown32 lchown32 fchown32 sigprocmask sigreturn
    getuid32 geteuid32 getresuid32 setuid32 setreuid32 setresuid32 setfsuid32 getgroups32 setgroups32
    getgid32 getegid32 getresgid32 setgid32 setregid32 setresgid32 setfsgid32 socketcall send recv
    clock_gettime64 clock_getres_time64 clock_adjtime64 clock_nanosleep_time64 timer_gettime64 timer_settime64
    timerfd_gettime64 timerfd_settime64 utimensat_time64 pselect6_time64 ppoll_time64 io_pgetevents_time64 futex_time64
    recvmmsg_time64 mq_timedsend_time64 mq_timedreceive_time64 semtimedop_time64 rt_sigtimedwait_time64
    sched_rr_get_interval_time64
"""
_ALWAYS = _FILES + _EVENTS + _MEMORY + _PROCESSES + _CREDENTIALS + _SIGNALS + _CLOCKS + _SOCKETS + _IPC

# By the kernel's name for the machine: the instruction sets that it runs, and the calls that only it has.
# The runtime compiles the filter once for each set at every start, so x32, which distributions turn off, is left out.
_MACHINES = {
    "x86_64": ("X86_64 X86", "arch_prctl modify_ldt get_thread_area set_thread_area" + _32_BIT),
    "aarch64": (
        "AARCH64 ARM",
        "arm_fadvise64_64 arm_sync_file_range sync_file_range2 breakpoint cacheflush set_tls" + _32_BIT,
    ),
    "ppc64le": ("PPC64LE", "sync_file_range2 swapcontext" + _32_BIT),
    "s390x": ("S390X", "s390_pci_mmio_read s390_pci_mmio_write s390_runtime_instr" + _32_BIT),
    "riscv64": ("RISCV64", "riscv_flush_icache riscv_hwprobe"),
}

_WITH_CAPABILITY = {
    "BPF": "bpf",
    "DAC_READ_SEARCH": "open_by_handle_at",
    "PERFMON": "perf_event_open",
    "SYSLOG": "syslog",
    "SYS_ADMIN": """
        clone clone3 unshare setns sethostname setdomainname mount umount umount2 mount_setattr move_mount open_tree
        fsopen fsconfig fsmount fspick quotactl quotactl_fd fanotify_init bpf perf_event_open lookup_dcookie syslog
        lsm_get_self_attr lsm_set_self_attr lsm_list_modules
    """,
    "SYS_BOOT": "reboot",
    "SYS_CHROOT": "chroot",
    "SYS_MODULE": "init_module finit_module delete_module",
    "SYS_NICE": "mbind get_mempolicy set_mempolicy set_mempolicy_home_node",
    "SYS_PACCT": "acct",
    "SYS_PTRACE": "kcmp pidfd_getfd process_madvise",
    "SYS_RAWIO": "iopl ioperm",
    "SYS_TIME": "settimeofday stime clock_settime clock_settime64",
    "SYS_TTY_CONFIG": "vhangup",
}

_NEW_NAMESPACES = 0x7E020000
"""The CLONE_NEW* flags that `clone` takes."""
_AF_ALG = 38
_LATER_FAMILIES = (39, 41, 42, 43, 44, 45)
"""The socket families after AF_ALG, without AF_VSOCK (40), which reaches the machine's hypervisor."""
_PERSONALITIES = (0, 0x8, 0x20000, 0x20008, 0xFFFFFFFF)
"""Linux and 32-bit Linux, each with and without UNAME26, and the query. None turns address randomisation off."""


def default_filter(capabilities: Set[str], sandboxed: bool) -> dict[str, Any]:
    """Return the `seccomp` of an OCI specification. `capabilities` are the container's, without `CAP_`."""
    machine = os.uname().machine
    _, own_calls = _MACHINES.get(machine, ("", _32_BIT))
    names = " ".join([_ALWAYS, own_calls, *(_WITH_CAPABILITY.get(name, "") for name in capabilities)])
    rules: list[dict[str, Any]] = [
        {"names": sorted(set(names.split())), "action": "SCMP_ACT_ALLOW"},
        _allow_if("socket", "LT", _AF_ALG),
        *(_allow_if("socket", "EQ", family) for family in _LATER_FAMILIES),
        *(_allow_if("personality", "EQ", personality) for personality in _PERSONALITIES),
    ]
    if "SYS_ADMIN" not in capabilities:
        rules.append(_allow_if("clone", "MASKED_EQ", _NEW_NAMESPACES, argument=1 if machine == "s390x" else 0))
        # A filter cannot see clone3's flags, and the C library falls back to clone only after ENOSYS. gVisor answers
        # every ERRNO rule with EPERM, but a TRACE rule with ENOSYS while no tracer asks for it.
        missing = {"action": "SCMP_ACT_TRACE"} if sandboxed else {"action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSYS}
        rules.append({"names": ["clone3"], **missing})
    return {
        "defaultAction": "SCMP_ACT_ERRNO",
        "architectures": architectures(),
        "syscalls": rules,
    }


def architectures() -> list[str]:
    """The instruction sets that this machine runs. A filter kills a program of any that it does not name."""
    return [f"SCMP_ARCH_{name}" for name in _MACHINES.get(os.uname().machine, ("", ""))[0].split()]


def _allow_if(name: str, comparison: str, value: int, argument: int = 0) -> dict[str, Any]:
    """With MASKED_EQ, the call is allowed if its argument has none of the bits of `value`."""
    condition = {"index": argument, "op": f"SCMP_CMP_{comparison}", "value": value}
    return {"names": [name], "action": "SCMP_ACT_ALLOW", "args": [condition]}
