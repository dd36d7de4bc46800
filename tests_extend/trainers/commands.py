"""How each trainer is started, where it exports to, and how it resumes."""

import shutil
from typing import NamedTuple

from tests_extend.harness.machine import ROOT
from tests_extend.harness.processes import TORCHRUN

STEPS, SAVED = 4, 2


class Job(NamedTuple):
    moe: bool  # at EP2, and a dense model at TP2
    lora: bool
    optimizer: dict = {}  # noqa: RUF012

    @property
    def tp(self):
        return 1 if self.moe else 2

    @property
    def ep(self):
        return 2 if self.moe else 1


class Swift:
    name, module = "ms-swift", "swift.cli._megatron.sft"

    def flags(self, job, out):
        """Merging at each save would round the frozen weights, which a resumed run reads afresh."""
        return f"""
            --model model --model_type {"qwen3_moe" if job.moe else "qwen3"} --template qwen3
            --check_model false --dataset training.jsonl --output_dir {out} --add_version false
            --train_iters {STEPS} --save_steps {SAVED} --micro_batch_size 1 --global_batch_size 4
            --max_length 128 --lr 1e-3 --dataloader_num_workers 0 --packing true
            --merge_lora false --lora_dropout 0
            --tensor_model_parallel_size {job.tp} --sequence_parallel {job.tp > 1}
            --expert_model_parallel_size {job.ep} --tuner_type {"lora" if job.lora else "full"}
            --recompute_granularity full --recompute_method uniform --recompute_num_layers 1
            {" ".join(f"--{name} {value}" for name, value in job.optimizer.items())}
        """.split()

    def as_a_user(self):
        return ["-m", "mega_adapt", "run", "megatron", "sft"], {"NPROC_PER_NODE": "2"}

    def resuming(self, job, first, second):
        kind = "adapter" if job.lora else "model"
        return [f"--mcore_{kind}", first / f"checkpoint-{SAVED}", "--finetune", "false"]

    def export(self, job, out):
        return out / f"checkpoint-{STEPS}"


class Bridge:
    name, module = "bridge", "examples.bridge_finetune"

    def flags(self, job, out):
        return f"""
            model --data . --out {out} --steps {STEPS} --save-interval {SAVED} --batch 4
            --seq-length 128 --lr 1e-3 --tp {job.tp} --ep {job.ep} {"--lora" * job.lora}
        """.split()

    def as_a_user(self):
        return [*TORCHRUN, 2, ROOT / "examples" / "bridge_finetune.py"], {}

    def resuming(self, job, first, second):
        shutil.copytree(first / f"iter_{SAVED:07}", second / f"iter_{SAVED:07}")
        (second / "latest_checkpointed_iteration.txt").write_text(str(SAVED))
        return []

    def export(self, job, out):
        return out / "hf"


class Verl:
    name, module = "verl", "verl.trainer.sft_trainer"

    def flags(self, job, out):
        """It has keys of its own for the types, and moves an optimizer's state between steps."""
        own = "optimizer_cpu_offload" not in job.optimizer
        prefix = "optim." if own else "+optim.override_optimizer_config."
        return f"""
            {" ".join(f"{prefix}{name}={value}" for name, value in job.optimizer.items())}
            engine.optimizer_offload={bool(job.optimizer)}
            engine=megatron optim=megatron optim.lr=1e-3 model.path=model
            model.lora.rank={8 * job.lora}
            data.train_files=training.parquet data.train_batch_size=4 data.num_workers=0
            data.max_length=128 data.max_token_len_per_gpu=256
            engine.tensor_model_parallel_size={job.tp} engine.expert_model_parallel_size={job.ep}
            trainer.logger=[console] trainer.total_training_steps={STEPS} trainer.save_freq={SAVED}
            trainer.default_local_dir={out}
        """.split()

    def as_a_user(self):
        return [*TORCHRUN, 2, "-m", self.module], {"VERL_USE_EXTERNAL_MODULES": "mega_adapt"}

    def resuming(self, job, first, second):
        path = first / f"global_step_{SAVED}"
        return ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={path}"]

    def export(self, job, out):
        return out / f"global_step_{STEPS}" / "model" / "huggingface" / ("adapter" * job.lora)
