"""Callbacks that make a trainer save at a stop request, and then end the script.

They end it, and not only the training: what follows, such as an upload of the final model, must not
run at a pause. Each class is made on demand, since its base lives in the framework.
"""

import os
import sys
from typing import Any, NoReturn

from safelaunch import stop_requested
from safelaunch_agent.rank import progress


def _pause() -> NoReturn:
    progress.has_work_left = True
    sys.exit(0)


def for_transformers() -> Any:
    from transformers import TrainerCallback

    class PauseCallback(TrainerCallback):  # type: ignore[misc]
        _is_pausing = False

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self._is_pausing = stop_requested() and not control.should_training_stop
            control.should_save |= self._is_pausing

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if self._is_pausing and not control.should_training_stop:
                _pause()

    return PauseCallback()


def for_lightning(path: str | os.PathLike[str] | None) -> Any:
    if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
        from pytorch_lightning import Callback
    else:
        from lightning.pytorch import Callback  # type: ignore[no-redef,unused-ignore]

    class PauseCallback(Callback):  # type: ignore[misc]
        def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
            self._step = trainer.global_step

        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            has_stepped = trainer.global_step > self._step  # accumulated gradients are not saved
            is_last = trainer.should_stop or trainer.global_step == trainer.max_steps
            if has_stepped and stop_requested() and not is_last:
                folder = getattr(trainer.checkpoint_callback, "dirpath", trainer.default_root_dir)
                trainer.save_checkpoint(path or os.path.join(folder, "last.ckpt"))
                _pause()

    return PauseCallback()
