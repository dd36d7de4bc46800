"""Starts a Ray cluster on this machine alone, and drivers that ask its actors if they are patched.

The cluster starts with none of the drivers' variables, as one on other nodes does.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import ray

HOOK = {"RAY_RUNTIME_ENV_HOOK": "mega_adapt.ray_runtime_env"}
DRIVERS = {
    "unasked": {},
    "ray": {**HOOK, "MEGA_ADAPT_DISABLE": "head"},
    "megatron": {**HOOK, "MEGA_ADAPT_DISABLE": "head"},
    "own_hook": {**HOOK, "MEGA_ADAPT_DISABLE": "head"},
    "verl": {"VERL_USE_EXTERNAL_MODULES": "mega_adapt", "MEGA_ADAPT_DISABLE": "head"},
}


class Worker:
    def report(self):
        ours = sys.modules.get("mega_adapt")
        off = ours and sorted({r.feature for r in ours.status() if r.state == "disabled"} - {"cpu"})
        return {"disabled": off, "own": os.environ.get("OWN")}

    def start_megatron(self, rank, store):
        import torch.distributed as dist
        from megatron.core import parallel_state, tensor_parallel

        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        parallel_state.initialize_model_parallel()
        return tensor_parallel.vocab_parallel_cross_entropy.__globals__["__name__"].split(".")[0]


def drive(kind, address):
    runtime_env, with_megatron = {}, kind == "megatron"
    if kind == "own_hook":
        runtime_env["worker_process_setup_hook"] = lambda: os.environ.update(OWN="hook")
    if kind == "verl":  # as verl.trainer.main_ppo starts Ray
        from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

        runtime_env = get_ppo_ray_runtime_env()
    ray.init(address, runtime_env=runtime_env)
    # Frameworks give each actor variables of its own, and may replace its PYTHONPATH.
    own = {"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"] + os.pathsep + "more"}}
    actor = ray.remote(num_cpus=0, runtime_env=own)(Worker)
    workers = [actor.remote() for _ in range(2 if with_megatron else 1)]
    answer = {"workers": ray.get([worker.report.remote() for worker in workers])}
    if with_megatron:
        store = os.path.abspath(f"{kind}.store")
        started = [each.start_megatron.remote(rank, store) for rank, each in enumerate(workers)]
        answer["losses"] = ray.get(started)
        for _ in range(100):  # Ray has no call that waits for the workers' output
            time.sleep(0.5)
            if "mega_adapt" in Path(f"{kind}.log").read_text():
                break
    ray.shutdown()
    Path(f"{kind}.json").write_text(json.dumps(answer))


def main(folder, *kinds):
    # Even with no dashboard and no statistics, that server asks cloud metadata addresses.
    with mock.patch("ray._private.node.Node.start_api_server"):
        cluster = ray.init(
            "local",
            num_cpus=0,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=80 << 20,
            _temp_dir=folder,
        )
    try:
        address = cluster.address_info["gcs_address"]
        assert address.startswith("127.0.0.1:"), address
        for process in psutil.Process().children(recursive=True):
            for each in process.net_connections():
                assert each.laddr.ip.endswith(("127.0.0.1", "::1")), (process, each)
        for kind in kinds:
            command = sys.executable, __file__, "drive", kind, address
            with open(f"{kind}.log", "w") as log:
                variables = {**os.environ, **DRIVERS[kind]}
                subprocess.run(command, env=variables, stdout=log, stderr=log, timeout=300)
    finally:
        ray.shutdown()


if __name__ == "__main__":
    if sys.argv[1] == "drive":
        drive(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
