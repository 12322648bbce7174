"""The one error that reaches the user as a line, and not as a traceback."""

from safelaunch_agent.model.incidents import EXIT_BAD_INPUT


class LaunchError(Exception):
    """The job cannot start. The text is one line that names the cause and the mend."""

    def __init__(self, text: str, exit_code: int = EXIT_BAD_INPUT) -> None:
        super().__init__(text)
        self.exit_code = exit_code
