"""TRL's preparation and packing of chats, which `SFTTrainer` does as it is built. The model is tiny and never runs."""

import os
import sys
import time

from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer


def main(chats: str, tokenizer_name: str, out: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape))
    cores = len(os.sched_getaffinity(0))
    config = SFTConfig(out, packing=True, max_length=2048, dataset_num_proc=cores, use_cpu=True, report_to="none")
    started = time.perf_counter()
    SFTTrainer(model, config, train_dataset=Dataset.from_json(chats, cache_dir=out), processing_class=tokenizer)
    print(f"\nwork_seconds {time.perf_counter() - started}")


if __name__ == "__main__":
    main(*sys.argv[1:])
