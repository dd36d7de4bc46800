"""Fine-tunes a Hugging Face model on conversations with Megatron-Bridge, and exports it.

torchrun --nproc-per-node 2 examples/bridge_finetune.py Qwen/Qwen3-0.6B --data FOLDER --lora
"""

import argparse
from pathlib import Path

import mega_adapt  # noqa: F401
from megatron.bridge import AutoBridge
from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetConfig
from megatron.bridge.recipes import common
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.finetune import finetune
from megatron.bridge.training.gpt_step import forward_step


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("--data", required=True, help='a folder with training.jsonl of "messages"')
    parser.add_argument("--out", type=Path, default=Path("tuned"), help="a run resumes from it")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--lr", type=float, default=1e-5)
    sizes = {"tp": 1, "ep": 1, "steps": 100, "save-interval": 50, "batch": 8, "seq-length": 2048}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


class Export(Callback):
    def on_train_end(self, context) -> None:
        bridge.save_hf_pretrained(context.model, options.out / "hf")


if __name__ == "__main__":
    options = parse_options()
    bridge = AutoBridge.from_hf_pretrained(options.model)
    config = common._peft_common() if options.lora else common._sft_common()
    config.model = model = bridge.to_megatron_provider(load_weights=False)
    model.tensor_model_parallel_size, model.sequence_parallel = options.tp, options.tp > 1
    model.expert_model_parallel_size, model.seq_length = options.ep, options.seq_length
    config.tokenizer.tokenizer_model = config.checkpoint.pretrained_checkpoint = options.model
    config.dataset = GPTSFTDatasetConfig(
        seq_length=options.seq_length,
        dataset_root=options.data,
        dataset_kwargs={"chat": True, "use_hf_tokenizer_chat_template": True},
        do_validation=False,
        do_test=False,
        num_workers=0,
    )
    config.train.train_iters, config.train.global_batch_size = options.steps, options.batch
    config.optimizer.lr, config.scheduler.lr_warmup_iters = options.lr, 0
    config.validation.eval_iters, config.logger.tensorboard_dir = 0, None
    config.checkpoint.save = config.checkpoint.load = str(options.out)
    config.checkpoint.save_interval = options.save_interval
    finetune(config, forward_step, callbacks=[Export()])
