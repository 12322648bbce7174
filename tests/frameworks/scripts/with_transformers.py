import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

config = GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (32, 16))]
arguments = TrainingArguments("output", use_cpu=True, ddp_backend="gloo", max_steps=4, report_to=[])
Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows).train()
print("trained on", arguments.world_size)
