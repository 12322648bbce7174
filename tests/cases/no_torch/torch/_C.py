"""All that the store's process needs in order to run."""


def _c10d_init():
    pass


class _distributed_c10d:
    class TCPStore:
        """Serves nobody."""

        def __init__(self, *arguments, **options):
            pass
