"""An ordinary job for Hugging Face's Trainer: `huggingface.py FOLDER STEPS`. It downloads nothing.

It saves every 20 steps, and resumes from its latest checkpoint.
"""

import os
import sys
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

folder, steps = sys.argv[1], int(sys.argv[2])


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        tokens = torch.randint(0, 100, (16,), generator=torch.Generator().manual_seed(index))
        return {"input_ids": tokens, "labels": tokens}


torch.manual_seed(0)
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=100, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
)
model.register_forward_hook(lambda *_: time.sleep(0.1))  # stands in for a larger model
arguments = TrainingArguments(
    folder,
    max_steps=steps,
    save_steps=20,
    per_device_train_batch_size=1,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model=model, args=arguments, train_dataset=Tokens())
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if os.path.isdir(folder) else None)
trainer.save_model(os.path.join(folder, "final"))
