"""`torchtitan_on_cpus.py FOLDER STEPS` runs `torchtitan.train` on a small Llama.

torchtitan needs a GPU. The CPU stands in for that, and torch's plain attention for its kernel. Its
loop, loader, FSDP and checkpoints are as they come.
"""

import json
import os
import random
import runpy
import sys
import time
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule

WORDS = [f"w{number}" for number in range(100)]
folder, steps = sys.argv[1], int(sys.argv[2])

torch._utils._get_available_device_type = lambda: "cpu"
torch.cpu.get_device_name = lambda _: "CPU"
torch.cpu.current_device = lambda: 0
torch.cpu.get_device_properties = lambda _: SimpleNamespace(total_memory=1)
torch.cpu.memory_stats = torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda *_: {}


def attend(self, q_THK, k_THK, v_THV, *, scale=None, **_):
    time.sleep(0.08)  # stands in for a larger model
    by_head = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(*by_head, is_causal=True, scale=scale).transpose(0, 1)


def write_assets(place):
    os.makedirs(place, exist_ok=True)
    vocabulary = {word: number for number, word in enumerate([*WORDS, "<s>", "</s>"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(f"{place}/tokenizer.json")
    with open(f"{place}/tokenizer_config.json", "w") as file:
        json.dump({"bos_token": "<s>", "eos_token": "</s>"}, file)
    with open(f"{place}/text.json", "w") as file:
        for seed in range(2000):
            print(json.dumps({"text": " ".join(random.Random(seed).sample(WORDS, 14))}), file=file)


def job():
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.models.common.attention.attention import VarlenInnerAttention
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    VarlenInnerAttention.forward = attend
    FSDPModule.set_gradient_divide_factor = lambda *_: None  # gloo has no PREMUL_SUM
    config = llama3_debugmodel(seq_len=16)
    config.model.layers = config.model.layers[:1]
    write_assets(assets := f"assets/{os.environ['RANK']}")
    config.hf_assets_path = assets
    config.dataloader.dataset.dataset.source.load_dataset_kwargs |= {
        "data_files": f"{assets}/text.json",
        "cache_dir": assets,
    }
    config.training.steps, config.training.disable_cuda_graphs = steps, True
    config.training.num_tokens_per_microbatch_per_dp_rank = 16
    config.training.mixed_precision_param = "float32"
    config.debug.seed = 0
    config.checkpointer = CheckpointManager.Config(interval=20, async_mode="async")
    return config


os.environ["HF_HUB_OFFLINE"] = "1"
sys.modules["recipe"] = SimpleNamespace(job=job)
sys.argv[1:] = "--module=recipe", "--config=job", f"--output-dir={folder}"
runpy.run_module("torchtitan.train", run_name="__main__")
