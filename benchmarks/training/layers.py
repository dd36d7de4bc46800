"""A layer and the head, timed and predicted; our split's simulated gain; the planner's time."""

import time
from typing import Any

import mega_adapt  # noqa: F401
import torch
from mega_adapt.patches.pipeline_layers.sizes import shape_of_config
from mega_adapt.planner import balance, costs, splits
from mega_adapt.planner.schedule import step_time

from benchmarks.harness import measure
from examples.train_gpt import build_model, gpt_config, initialize

ROW, ROWS = 4096, 4
TIMED_LAYERS = 2
# layers, hidden, FFN, heads, KV heads, vocabulary. The cost model was fitted to neither.
MODELS = {
    "Llama 3 8B": (32, 4096, 14336, 32, 8, 128256),
    "Qwen2.5 1.5B": (28, 1536, 8960, 12, 2, 151936),
}
PIPELINES = ((4, 1), (8, 1), (4, 2))  # ranks, chunks


def timed(config: Any, vocab: int) -> dict[str, float]:
    """Milliseconds for one microbatch, forward and backward."""
    ddp = build_model(config, vocab, ROW)
    model = next(module for module in ddp.modules() if hasattr(module, "decoder"))
    hidden = torch.randn(ROW, ROWS, config.hidden_size, dtype=config.params_dtype, device="cuda")
    upstream, labels = torch.randn_like(hidden), torch.randint(vocab, (ROWS, ROW), device="cuda")
    positions = model.rotary_pos_emb(ROW)

    def layers() -> None:
        states = hidden.detach().requires_grad_()
        for layer in model.decoder.layers:
            states, _ = layer(states, attention_mask=None, rotary_pos_emb=positions)
        states.backward(upstream)

    def head() -> None:
        states = model.decoder.final_layernorm(hidden.detach().requires_grad_())
        logits, _ = model.output_layer(states, weight=model.shared_embedding_or_output_weight())
        model.compute_language_model_loss(labels, logits).mean().backward()

    with ddp.no_sync():
        results = measure.interleaved({"layers": layers, "head": head}, rounds=10)
    return {"layer": results["layers"]["ms"] / TIMED_LAYERS, "head": results["head"]["ms"]}


def compare(name: str) -> dict[str, Any]:
    layers, hidden, ffn, heads, kv_heads, vocab = MODELS[name]
    config = gpt_config(
        num_layers=TIMED_LAYERS,
        hidden_size=hidden,
        ffn_hidden_size=ffn,
        num_attention_heads=heads,
        num_query_groups=kv_heads,
        gradient_accumulation_fusion=True,
    )
    ms, guess = timed(config, vocab), costs.predict(shape_of_config(config, vocab, ROW))
    predicted_ms = {"layer": guess.layers[0], "head": guess.head}
    predicted_ms = {part: cost * ROW * ROWS / 1e9 for part, cost in predicted_ms.items()}
    ratio, predicted_ratio = (each["head"] / each["layer"] for each in (ms, predicted_ms))
    print(f"{name}: head / layer is {ratio:.2f}, predicted {predicted_ratio:.2f}")

    # The split comes from the prediction, and is judged on the timings.
    predicted = costs.Costs([guess.layers[0]] * layers, guess.head)
    measured = costs.Costs([round(ms["layer"] * 1000)] * layers, round(ms["head"] * 1000))
    simulated = {}
    for ranks, chunks in PIPELINES:
        pair = splits.even(layers, ranks, chunks), balance.best_split(predicted, ranks, chunks)
        even, ours = (step_time(splits.loads(split, measured), 4 * ranks) for split in pair)
        label = f"PP{ranks} x VP{chunks}"
        simulated[label] = {"split": splits.written(pair[1]), "gain": round(even / ours, 3)}
        print(f"  {label}: {splits.written(pair[1])} is {even / ours:.2f} x as fast, simulated")
    return {"ms": ms, "predicted_ms": predicted_ms, "simulated": simulated}


def planner_seconds() -> dict[str, float]:
    """128 layers on PP16 x VP4."""
    models = {
        "alike": [100] * 128,
        "alternating": [171, 100] * 64,
        "3 dense": [60] * 3 + [100] * 125,
    }
    seconds = {}
    for name, layers in models.items():
        started = time.perf_counter()
        balance.best_split(costs.Costs(layers, 310), ranks=16, chunks=4)
        seconds[name] = round(time.perf_counter() - started, 3)
    print(f"planning 128 layers on PP16 x VP4, in seconds: {seconds}")
    return seconds


def main() -> None:
    parser = measure.options_parser(__doc__)
    options = parser.parse_args()
    measure.require_gpu()
    initialize(tp=1, pp=1, seed=0)
    models = {name: compare(name) for name in MODELS}
    measure.require_ran("cross_entropy")
    measure.save(options.out / "layers.json", models=models, planner_seconds=planner_seconds())
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
