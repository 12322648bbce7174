"""The only code inside the user's process. It never imports torch first.

Python runs `site/sitecustomize.py`, which calls `startup`. All that we replace in a rank is in
`hooks.py`, and torch's other private parts are in `torch_private.py`. It imports only `model`,
but for `sitecustomize.py`, which under `--preload` also starts the guard.
"""
