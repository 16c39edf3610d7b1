"""A root file system with the glibc of Enterprise Linux 8 and GCC 8's libstdc++, and no compiler or Debian package."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import rattler

USER = 1234
# The host's settings for reaching its package registries.
NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/pip.conf", "/etc/ssl/certs/ca-certificates.crt")
NETWORK_VARIABLES = ("PIP_INDEX_URL", "PIP_CERT", "PIP_DEFAULT_TIMEOUT", "SSL_CERT_FILE", "HTTPS_PROXY", "https_proxy")


async def install(specs, folder, prefix):
    virtual = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides(libc=rattler.Override.string("2.28")))
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=virtual)
    await rattler.install(records, folder, alternative_target_prefix=prefix, show_progress=False)


class OtherLinux:
    def __init__(self, root):
        self.root = root
        parts = root / "parts"
        # conda-forge's sysroot holds the files of that distribution's glibc packages.
        asyncio.run(install(["sysroot_linux-64 2.28.*", "libstdcxx-ng 8.*", "libgcc-ng 8.*"], parts, "/"))
        asyncio.run(install(["python 3.12.*", "git", "bash"], root / "opt" / "tools", "/opt/tools"))
        for folder in ("lib64", "bin", "etc", "proc", "dev", "tmp", "home/user"):
            (root / folder).mkdir(parents=True)
        libraries = [
            *parts.glob("*/sysroot/lib64/*.so*"),
            *parts.glob("lib/libstdc++.so*"),
            *parts.glob("lib/libgcc_s*"),
        ]
        for library in filter(Path.exists, libraries):
            shutil.copy(library, root / "lib64")
        shutil.rmtree(parts)
        # PyTorch's libraries need zlib, as manylinux allows.
        shutil.copy(root / "opt/tools/lib/libz.so.1", root / "lib64")
        # Or Python would bring its own, newer ones into the process.
        for newer in [*root.glob("opt/tools/lib/libstdc++.so*"), *root.glob("opt/tools/lib/libgomp.so*")]:
            newer.unlink()
        (root / "bin" / "sh").symlink_to("/opt/tools/bin/bash")
        (root / "etc" / "passwd").write_text(f"user:x:{USER}:{USER}::/home/user:/bin/sh\n")
        for path in filter(Path.exists, map(Path, NETWORK_FILES)):
            self.path(path.parent).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, self.path(path))
        (root / "tmp").chmod(0o1777)
        root.chmod(0o755)
        self.give("/home/user")

    def path(self, inside):
        return self.root / str(inside).lstrip("/")

    def give(self, inside):
        subprocess.run(["chown", "-R", f"{USER}:{USER}", self.path(inside)], check=True)

    def run(self, *command, **variables):
        """As a user without root, in their home folder. Returns what the command prints."""
        mounts = 'mount --rbind /proc "$0/proc" && mount --rbind /dev "$0/dev" && exec "$@"'
        enter = "unshare", f"--root={self.root}", "--wd=/home/user", f"--setuid={USER}", f"--setgid={USER}"
        variables = {name: os.environ[name] for name in NETWORK_VARIABLES if name in os.environ} | variables
        words = "unshare", "--mount", "sh", "-c", mounts, self.root, *enter, *command
        # None of the host's own folders exists inside.
        variables |= {"HOME": "/home/user", "PATH": "/opt/tools/bin:/usr/bin:/usr/sbin"}
        result = subprocess.run(list(map(str, words)), env=variables, capture_output=True, text=True)
        assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
        return result.stdout
