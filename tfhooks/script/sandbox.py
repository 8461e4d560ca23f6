"""Has Linux keep this process, and all that it starts, from changing the machine's files.

These functions act on the calling thread and on what it starts later, and cannot be undone. Call
them before there are other threads. Each raises `OSError` where the system does not allow it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import struct
import sys
from pathlib import Path
from typing import Any, Collection, Iterator

_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
_AT_FDCWD, _AT_RECURSIVE, _MS_PRIVATE, _MOUNT_ATTR_RDONLY, _MNT_DETACH = -100, 0x8000, 0x40000, 1, 2
_MOUNT_SETATTR, _CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 442, 444, 445, 446  # System calls.
_PR_SET_NO_NEW_PRIVS, _RULE_PATH_BENEATH, _CONNECT_TCP = 38, 1, 2
# Landlock's rights to write, remove a folder, remove a file, create, link, move and truncate.
_CHANGES = sum(1 << bit for bit in (1, 4, 5, 8, 12, 13, 14))
_KERNEL_FOLDERS = re.compile(r"/(proc|sys|dev(?!/shm))(/|$)")
_LAYERS = "/sys"  # This folder is covered for a moment, as a place to mount the changes at.


def enter_private_view(likely_paths: Collection[str]) -> None:
    """From now on, a change to a file is made to a copy in memory that no other program sees.

    `likely_paths` are made writable even if they lie inside another user's folder.

    A folder that has a mount somewhere below it is read-only, though its other subfolders are not.
    A rename between two of those fails as it does between disks. An ordinary user cannot rename a
    folder that was there before, and needs Linux 6.6 to delete one and make it again.
    """
    _libc("unshare", 0)  # This changes nothing, but fails where there are no namespaces.
    # A failure half way would leave the process crippled, so a child tries first.
    child = os.fork()
    if child == 0:
        try:
            _mount_private_view(likely_paths)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        raise OSError("This system does not allow a private view of its files.")
    _mount_private_view(likely_paths)


def forbid_changes(except_in: Collection[str]) -> None:
    """From now on, Landlock refuses to write or remove any file outside these folders."""
    ruleset = _libc("syscall", _CREATE_RULESET, struct.pack("Q", _CHANGES), 8, 0)
    for folder in except_in:
        descriptor = os.open(folder, os.O_RDONLY)
        rule = struct.pack("=Qi", _CHANGES, descriptor)
        _libc("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
        os.close(descriptor)
    _restrict_to(ruleset)


def leave_the_network() -> None:
    try:
        _libc("unshare", _CLONE_NEWNET)
    except OSError:
        _restrict_to(_libc("syscall", _CREATE_RULESET, struct.pack("QQ", 0, _CONNECT_TCP), 16, 0))


def _mount_private_view(likely_paths: Collection[str]) -> None:
    working_folder = os.getcwd()
    option = _enter_mount_namespace()
    folders = list(_folders_without_mounts("/", _mount_points()))
    # Whatever gets no overlay stays read-only. Private mounts do not show outside this namespace.
    _set_mount_attributes("/", add=_MOUNT_ATTR_RDONLY)
    with contextlib.suppress(OSError):
        _set_mount_attributes("/proc", remove=_MOUNT_ATTR_RDONLY)  # CUDA writes there.
    _libc("mount", "tmpfs", _LAYERS, "tmpfs", 0, None)
    # An overlay cannot copy a folder that belongs to another user, so these are copied here.
    for path in map(os.path.realpath, [working_folder, *likely_paths]):
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        os.makedirs(f"{_LAYERS}/changes{path}", exist_ok=True)
    if not sum(_overlay(folder, option) for folder in folders):
        raise OSError("This system does not allow overlays.")
    _libc("umount2", _LAYERS, _MNT_DETACH)
    os.chdir(working_folder)


def _enter_mount_namespace() -> str:
    """Returns the option that an overlay needs there to replace a folder."""
    with contextlib.suppress(OSError):
        _libc("unshare", _CLONE_NEWNS)
        return "redirect_dir=on"
    user, group = os.geteuid(), os.getegid()
    _libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return "userxattr"


def _mount_points() -> list[str]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    names = [line.split()[4].decode("unicode_escape") for line in lines]  # A space is "\040".
    return [os.fsdecode(name.encode("latin1")) for name in names]


def _folders_without_mounts(folder: str, mount_points: list[str]) -> Iterator[str]:
    """The largest writable folders that have no mount inside, which an overlay would hide."""
    if _KERNEL_FOLDERS.match(folder) and folder != "/dev":
        return
    with contextlib.suppress(OSError):
        if any(each.startswith(os.path.join(folder, "")) for each in mount_points):
            for entry in list(os.scandir(folder)):
                if entry.is_dir(follow_symlinks=False):
                    yield from _folders_without_mounts(entry.path, mount_points)
        elif folder != "/dev" and not os.statvfs(folder).f_flag & os.ST_RDONLY:
            yield folder


def _overlay(folder: str, option: str) -> bool:
    upper, work = (f"{_LAYERS}/{layer}{folder}" for layer in ("changes", "work"))
    try:
        os.makedirs(upper, exist_ok=True)
        os.makedirs(work)
        os.chdir(folder)
        options = f"lowerdir=.,upperdir={upper},workdir={work},{option}"
        _libc("mount", "overlay", folder, "overlay", 0, options)
    except OSError:
        return False
    return True


def _set_mount_attributes(path: str, *, add: int = 0, remove: int = 0) -> None:
    attributes = struct.pack("QQQQ", add, remove, _MS_PRIVATE, 0)
    _libc("syscall", _MOUNT_SETATTR, _AT_FDCWD, path, _AT_RECURSIVE, attributes, len(attributes))


def _restrict_to(ruleset: int) -> None:
    _libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _libc("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _libc(name: str, *arguments: Any) -> int:
    if sys.platform != "linux":
        raise OSError("This system is not Linux.")
    texts = [os.fsencode(each) if isinstance(each, str) else each for each in arguments]
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in texts]
    result = getattr(ctypes.CDLL(None, use_errno=True), name)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
