"""A loop that the Trainer of transformers runs."""

import sys
from pathlib import Path

import torch
import transformers

transformers.set_seed(0)
sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropout))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (32, 8))]
intervals = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3}
arguments = transformers.TrainingArguments(
    sys.argv[1],
    use_cpu=True,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_train_epochs=4,
    warmup_steps=2,
    **intervals,
)
# The Trainer writes in place, and this file last. get_last_checkpoint would not look for it.
states = Path(sys.argv[1]).glob("checkpoint-*/trainer_state.json")
whole = [path.parent for path in states if path.read_text().endswith("}\n")]
newest = max(whole, key=lambda path: int(path.name.partition("-")[2]), default=None)
trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8])
trainer.train(newest and str(newest))
