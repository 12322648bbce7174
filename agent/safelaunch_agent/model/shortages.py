"""What a node has been found to lack, when its attempt failed."""

import enum

from msgspec import Struct

SHARED_MEMORY = "/dev/shm"


class Resource(enum.Enum):
    SPACE = "space"
    INODES = "inodes"
    QUOTA = "quota"
    FILE_SIZE = "file size"
    DESCRIPTORS = "descriptors"
    USERS_PROCESSES = "the user's processes"
    CGROUPS_PROCESSES = "the cgroup's processes"


class Shortage(Struct, frozen=True):
    resource: Resource
    limit: int = 0  # in bytes, or a count
    rank: int | None = None  # the one at whose failure it was found; None for the store's
    mount: str = ""
    free: int = 0  # there may be some again, once a write that did not fit has been undone
    file: str = ""  # that the rank was writing there
    is_left: bool = False  # that file exists
    in_child: bool = False
    explains: bool = True  # if not, nothing ties it to the failure
