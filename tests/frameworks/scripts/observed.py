"""`observed.py EXAMPLE ...` runs an example unchanged, prints its steps, and plants a kill.

With the file `kill`, rank 0 dies in its next save. With CALLBACK=1, the trainer gets our callback.
"""

import os
import runpy
import sys

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

is_first = os.environ["RANK"] == "0"


def die_if_asked(file=None):
    if is_first and os.path.exists("kill"):
        os.remove("kill")
        if file:
            os.truncate(file, os.path.getsize(file) // 2)
        os.kill(os.getpid(), 9)


def save(state, file, *args, original=torch.save, **kwargs):
    original(state, file, *args, **kwargs)
    if isinstance(file, str | os.PathLike):
        die_if_asked(file)


def die_in_copy(source, target, *args, **kwargs):
    """Lightning writes to the temporary folder, and a move to another file system is a copy."""
    copy(source, target, *args, **kwargs)
    if str(target).endswith(".ckpt"):
        die_if_asked(target)


def say_adams_step(optimizer, *_):
    if isinstance(optimizer, torch.optim.Adam):
        say(int(next(iter(optimizer.state.values()))["step"]))


def say(step):
    if is_first:
        print(f"made step {step}.", flush=True)


def add_callbacks(trainer, steps, ours):
    def initialise(self, *args, callbacks=(), original=trainer.__init__, **kwargs):
        added = [getattr(__import__("safelaunch"), ours)()] if os.environ.get("CALLBACK") else []
        original(self, *args, callbacks=[steps, *callbacks, *added], **kwargs)

    trainer.__init__ = initialise


if "huggingface" in sys.argv[1]:
    import transformers

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            say(state.global_step)

    torch.save = save
    add_callbacks(transformers.Trainer, Steps(), "trainer_callback")
elif "accelerate" in sys.argv[1]:
    torch.save = save
    register_optimizer_step_post_hook(say_adams_step)
elif "deepspeed" in sys.argv[1]:
    import deepspeed.comm.torch

    # Only CPUs need it, and it takes a minute to compile. Without it they use gloo.
    deepspeed.comm.torch.build_shm_op = lambda: None
    torch.save = save
    register_optimizer_step_post_hook(say_adams_step)
elif "torchtitan" in sys.argv[1]:
    from torch.distributed.checkpoint import FileSystemWriter

    finish = FileSystemWriter.finish
    FileSystemWriter.finish = lambda *args, **kwargs: die_if_asked() or finish(*args, **kwargs)
    register_optimizer_step_post_hook(say_adams_step)
else:
    import shutil

    import lightning

    class Steps(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            say(trainer.global_step)

    copy, shutil.copyfile = shutil.copyfile, die_in_copy
    add_callbacks(lightning.Trainer, Steps(), "lightning_callback")

del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
