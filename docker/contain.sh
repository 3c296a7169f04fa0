#!/bin/sh
# Usage: contain.sh ROOT UID FILES COMMAND...
# Runs COMMAND as `docker run --read-only --tmpfs /tmp --user UID` would, without a daemon.
# The folder FILES becomes SageMaker's /opt/ml, and FILES/model becomes KServe's /mnt/models.
# The caller provides new mount and PID namespaces, so COMMAND is PID 1 and no mount outlives it.
set -eu
root=$1 user=$2 files=$3
shift 3

mount --bind "$root" "$root"
mkdir -p "$root/opt/ml" "$root/mnt/models"
mount --bind -o ro "$files" "$root/opt/ml"
mount --bind -o ro "$files/model" "$root/mnt/models"
mount -t proc proc "$root/proc"
mount -t sysfs -o ro sysfs "$root/sys"
mount -t tmpfs tmpfs "$root/tmp"
mount -t tmpfs -o mode=755 tmpfs "$root/dev"
mknod -m 666 "$root/dev/null" c 1 3
mknod -m 666 "$root/dev/urandom" c 1 9
mount -o remount,bind,ro "$root"
exec chroot --userspec="$user:$user" "$root" "$@"
