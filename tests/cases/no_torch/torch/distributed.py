"""All that the store's process needs in order to run."""


class TCPStore:
    """Serves nobody."""

    def __init__(self, *arguments, **options):
        pass
