"""The error for what torch's `elastic_launch` can do, and ours cannot."""


class Unsupported(TypeError):
    """It is raised before anything has started."""
