"""Pretrains Hugging Face's BERT under its Trainer.

gradsum run --workers 2 --servers 1 -- python examples/bert_trainer.py
"""

import tempfile

import torch
import torch.distributed as dist
from bert_data import Passages, tiny_bert
from transformers import Trainer, TrainingArguments

import gradsum.torch  # noqa: F401 (it registers the backend)


def main() -> None:
    # Before TrainingArguments, which would otherwise make a group of its own choice.
    dist.init_process_group("gradsum")
    with tempfile.TemporaryDirectory() as output:
        arguments = TrainingArguments(
            output,
            max_steps=40,
            learning_rate=3e-3,
            per_device_train_batch_size=16,
            logging_steps=10,
            logging_first_step=True,
            save_strategy="no",
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
            # This model's loss is already a mean, which Trainer would multiply by the ranks.
            average_tokens_across_devices=False,
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = Trainer(tiny_bert(), arguments, train_dataset=Passages())
        trainer.train()
    if dist.get_rank() == 0:
        print(f"{type(trainer.model_wrapped).__name__} trained on {arguments.world_size} ranks")
        for entry in trainer.state.log_history[:-1]:
            print(f"step {entry['step']}: loss {entry['loss']:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
