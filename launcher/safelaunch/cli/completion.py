"""Shell completion scripts: options by name, and files for everything else."""

from collections.abc import Iterable

from safelaunch_agent.model.launch_error import LaunchError

SCRIPTS = {
    "bash": """\
_safelaunch() {{ [[ $2 == -* ]] && mapfile -t COMPREPLY < <(compgen -W '{flags}' -- "$2"); }}
complete -o default -F _safelaunch safelaunch""",
    "zsh": """\
_safelaunch() {{ if [[ $PREFIX == -* ]]; then compadd -- {flags}; else _files; fi }}
compdef _safelaunch safelaunch""",
    "tcsh": "complete safelaunch 'C/-/({flags})/' 'p/*/f/'",
}


def script_for(shell: str, flags: Iterable[str]) -> str:
    if shell not in SCRIPTS:
        raise LaunchError(f"--print-completion knows no {shell!r}; choose {', '.join(SCRIPTS)}")
    return SCRIPTS[shell].format(flags=" ".join(flags))
