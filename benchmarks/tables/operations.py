"""Single layers and operations."""

from typing import Any

from benchmarks.tables.results import Results, Table
from benchmarks.tables.steps import ROWS

_ROUTINGS = {
    f"MoE-{experts}, {routing}": f"{experts} experts, {routing}"
    for experts in (16, 128)
    for routing in ("even", "skewed")
}
_FLOOR = "six dense GEMMs"
_EXPERTS = {
    "six grouped GEMMs": "the same in torch's `grouped_mm`",
    "mega_adapt": "**mega_adapt**, into an fp32 `main_grad`",
    "mega_adapt, bf16 gradients": "**mega_adapt**, with bf16 gradients as the next two have",
    "torch, with grouped GEMMs": "plain torch around `grouped_mm`",
    "Liger": "Liger 0.8.7",
}
_HEADS = {
    "within the budget": "logits within the budget",
    "weights known": 'chunked, `reduction="mean"`',
    "weights known, half masked": "with half the labels ignored",
    "weights known, half the budget": "with half the budget",
    "any upstream": "chunked, any upstream gradient",
    "any upstream, half masked": "with half the labels ignored",
    "any upstream, half the budget": "with half the budget",
    "any upstream, with entropy": "with entropy",
    "Liger": "Liger 0.8.7, mean only",
    "cut-cross-entropy": "cut-cross-entropy 25.1.1, dropping no gradient",
    "scoring": "scoring, against the first GEMM alone",
    "scoring, with entropy": "with entropy",
}
_ATTENTION = {
    "0.5B": "causal, 14 heads on 2, of 64, rows of 2048",
    "1.2B": "causal, 32 heads on 8, of 64, rows of 2048",
    "8B": "causal",
    "dropout": "dropout of 0.1",
    "latent": "latent, 16 heads of 192 and 128",
    **{
        f"{name}-{size}": f"one packed row of {documents} documents, heads of {size}"
        for size in (64, 128)
        for name, documents in {"short": "64 short", "mixed": "11 mixed", "long": "3 long"}.items()
    },
    "window": "a window of 1024",
    "sinks": "sinks and a window of 128, 64 heads on 8, of 64",
    "mask": "a causal mask tensor, which we obey and TE does not read",
}


def _moe_layer(report: Any) -> Table:
    yield ["", *_ROUTINGS.values(), "MiB kept for backward", "peak MiB"]
    pairs = [[report["layers"][f"{case}, {n} calls"] for n in (4, 40)] for case in _ROUTINGS]
    yield [
        f"the {_FLOOR}, ms",
        *(f"{a[_FLOOR]['ms']:.2f} ({b[_FLOOR]['ms']:.2f})" for a, b in pairs),
        "",
        "",
    ]
    for name, title in (ROWS | {"pip+us+graphs": "**pip with us**, from a CUDA graph"}).items():
        if row := pairs[2][0].get(name):
            cells = (
                f"{a[name]['over_floor']:.2f} × ({b[name]['over_floor']:.2f})" for a, b in pairs
            )
            yield [title, *cells, f"{row['kept_mib']:.0f}", f"{row['peak_mib']:.0f}"]


def moe_layer(results: Results) -> Table:
    return _moe_layer(results["moe_layer"])


def moe_layer_on_h200(results: Results) -> Table:
    return _moe_layer(results["h200/moe_layer"])


def experts(results: Results) -> Table:
    yield ["", *_ROUTINGS.values(), "peak MiB"]
    cases = [results["moe"]["layers"][case]["rivals"] for case in _ROUTINGS]
    yield [f"the {_FLOOR}, ms", *(f"{case[_FLOOR]['ms']:.2f}" for case in cases), ""]
    for name, title in _EXPERTS.items():
        ratios = (f"{case[name]['over_floor']:.2f} ×" for case in cases)
        yield [title, *ratios, f"{cases[2][name]['mib']:.0f}"]


def router(results: Results) -> Table:
    yield ["router", "stock without TE", "TE, fused", "mega_adapt"]
    for name, rivals in results["router"]["routers"].items():
        rows = (rivals[each] for each in ("pip stack", "TE stack", "mega_adapt"))
        yield [name, *(f"{row['gpu_ms']:.2f}, {row['ms']:.2f}" for row in rows)]


def layer_kernels(results: Results) -> Table:
    yield ["operation", "model", "mega_adapt", "TE", "Liger", "torch, or Megatron's SwiGLU"]
    for operation, models in results["layer_kernels"]["operations"].items():
        for model, rivals in models.items():
            cells = [
                ", ".join(f"{each['of_copy_bandwidth']:.0%}" for each in passes.values())
                for passes in rivals.values()
            ]
            yield [operation, model, f"**{cells[0]}**", *(*cells, "")[1:4]]


def loss(results: Results) -> Table:
    shapes = results["loss"]["shapes"]
    yield ["", *(f"{each['tokens']} × {each['vocabulary']}" for each in shapes), "extra memory"]
    for key, title in ("floor_ms", "floor"), ("autograd_ms", "autograd alone"):
        yield [title, *(f"{each[key]:.2f} ({each['alone'][key]:.2f})" for each in shapes), ""]
    first = shapes[0]["rivals"]
    for name in sorted(first, key=lambda name: first[name]["ms"]):
        pairs = [(each["rivals"][name], each["alone"]["rivals"][name]) for each in shapes]
        memory = f"{first[name]['mib'] / shapes[0]['logits_mib']:.0%}"
        yield [name, *(f"{a['ms']:.2f} ({b['ms']:.2f})" for a, b in pairs), memory]


def entropy(results: Results) -> Table:
    yield ["", "ms", "× the floor"]
    report = results["entropy"]
    for name, title in (
        ("mega_adapt, both", "`ops.log_probs_and_entropy`"),
        ("mega_adapt, entropy", "`ops.entropy`"),
        ("verl, entropy", "verl 0.9.1's `vocab_parallel_entropy`"),
    ):
        ms = report["rivals"][name]["ms"]
        yield [title, f"{ms:.2f}", f"{ms / report['floor_ms']:.2f}"]


def head(results: Results) -> Table:
    shapes = results["head"]["shapes"]
    yield ["tokens, hidden, vocabulary", *(", ".join(map(str, each["shape"])) for each in shapes)]
    cases = [each["rivals"] for each in shapes]
    floors = (f"{c['GEMMs']['ms']:.1f} ms; {c['one GEMM']['ms']:.1f} ms" for c in cases)
    yield ["the three GEMMs; the first alone", *floors]
    for name, title in _HEADS.items():
        floor = "one GEMM" if name.startswith("scoring") else "GEMMs"
        yield [
            title,
            *(f"{c[name]['ms'] / c[floor]['ms']:.2f} ×, {c[name]['mib']:.0f}" for c in cases),
        ]


def head_growth(results: Results) -> Table:
    growth, lengths = results["head"]["growth"], (8192, 32768, 131072)
    yield ["tokens", *(f"{tokens:,}" for tokens in lengths)]
    for name, title in ("weights known", '`"mean"`'), ("any upstream", "any upstream"):
        rows = {tokens: growth[f"{name}, {tokens}"] for tokens in lengths}
        cells = (f"{1000 * row['ms'] / n:.2f}, {row['mib']:.0f}" for n, row in rows.items())
        yield [f"{title}: µs a token, MiB", *cells]


def attention(results: Results) -> Table:
    yield [
        *("call", "stock local, ms", "TE, ms", "mega_adapt, ms", "speed against TE"),
        *("the same, in a model of one layer", "peak MiB: TE, ours"),
    ]
    for name, title in _ATTENTION.items():
        case = results["attention"]["cases"][name]
        te, ours = case["te"], case["ours"]
        yield [
            *(title, f"{case['stock']['ms']:.1f}" if "stock" in case else ""),
            *(f"{te['ms']:.2f}", f"{ours['ms']:.2f}", f"{te['ms'] / ours['ms']:.2f} ×"),
            f"{te['ms'] / case['unshared']['ms']:.2f} ×" if "unshared" in case else "",
            f"{te['mib']:.0f}, {ours['mib']:.0f}",
        ]


def buckets(results: Results) -> Table:
    yield ["elements", "check", "check and scale", "sum of 8 shards in fp32"]
    for name, rows in results["buckets"]["buckets"].items():
        count, _, dtype = name.partition(" x torch.")
        shares = {job: f"{row['of_copy_bandwidth']:.0%}" for job, row in rows.items()}
        jobs = "check", "check and scale", "fp32 sum"
        cells = (f"{shares[job]} ({shares[job + ', stock']})" for job in jobs)
        yield [f"{int(count) / 1e6:.0f}M {dtype}", *cells]
