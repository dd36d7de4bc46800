"""The installed megatron-core."""

from megatron.core import package_info

RELEASE = package_info.MAJOR, package_info.MINOR
